import zipfile
from pathlib import Path

import numpy as np
import pytest
from nnabla.config import nnabla_config
from nnabla.utils import load, save

import nnlayers as nn
import nnlayers.parametric_functions as PF

FILES = Path(__file__).parents[1] / "io" / "nnabla_files"


def test_an_executor_runs():
    expected = np.load(FILES / "network.npz")
    info = load.load([FILES / "network.nnp"], prepare_data_iterator=False, batch_size=1)
    executor = info.executors["runtime"]
    (x,), (y,) = executor.dataset_assign, executor.output_assign
    x.variable_instance.d = expected["x"][:1]
    executor.forward_target.forward(clear_buffer=True)
    np.testing.assert_allclose(y.variable_instance.d, expected["y"][:1], rtol=1e-5)
    assert info.networks["main"].variables["affine/W"].variable_instance in (
        nn.get_parameters().values()
    )


def test_a_broken_network_changes_no_parameter(tmp_path):
    text = zipfile.ZipFile(FILES / "network.nnp").read("network.nntxt")
    (tmp_path / "more.nntxt").write_bytes(text.replace(b'"Softmax"', b'"Hardmax"'))
    with pytest.raises(nn.FileFormatError, match="Hardmax"):
        load.load([FILES / "network.nnp", tmp_path / "more.nntxt"])
    assert not nn.get_parameters()


def test_the_configured_format_of_parameters(tmp_path, monkeypatch):
    monkeypatch.setitem(nnabla_config["MISC"], "nnp_param_format", ".protobuf")
    y = PF.affine(nn.Variable((1, 2)), 1)
    network = {"name": "n", "batch_size": 1, "outputs": {"y": y}, "names": {}}
    save.save(tmp_path / "a.nnp", {"networks": [network]})
    assert zipfile.ZipFile(tmp_path / "a.nnp").namelist()[-1] == "parameter.protobuf"
    nn.clear_parameters()
    load.load(tmp_path / "a.nnp", parameter_only=True)
    assert list(nn.get_parameters()) == ["affine/W", "affine/b"]
