import subprocess
import sys

import pytest

import nnlayers as nn


def test_importing_nnlayers_asks_for_no_pytorch():
    # With None in its place, any import of torch raises, whether or not it is installed.
    code = "import sys; sys.modules['torch'] = None; import nnlayers; print('imported'); "
    run = subprocess.run(
        [sys.executable, "-c", code + "nnlayers.to_torch(abs)"], capture_output=True, text=True
    )
    assert run.stdout == "imported\n"
    assert "ModuleNotFoundError: import of torch" in run.stderr


def test_a_layer_must_be_callable():
    with pytest.raises(TypeError, match="expected a function of Variables, got str"):
        nn.to_torch("y[i] = x[i]")
