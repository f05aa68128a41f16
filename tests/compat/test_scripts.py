"""Scripts in nnabla's manner. Each .txt holds what its script printed under nnabla 1.39."""

import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

from nnlayers.cli.main import main

SCRIPTS = Path(__file__).with_name("scripts")
ROOT = Path(__file__).parents[2]


def nnlayers_run(*arguments):
    command = [sys.executable, "-m", "nnlayers", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)


def losses(text):
    lines = (line.split()[1:] for line in text.splitlines() if line.startswith("loss "))
    return [float(number) for line in lines for number in line]


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.stem)
def test_losses_agree_with_nnablas(script, tmp_path):
    result = nnlayers_run(script, tmp_path)
    assert result.returncode == 0, result.stderr
    expected = losses(script.with_suffix(".txt").read_text())
    assert len(expected) >= 10
    np.testing.assert_allclose(losses(result.stdout), expected, rtol=1e-4, atol=1e-5)


def test_a_script_that_draws_random_numbers_learns():
    found = losses(nnlayers_run(SCRIPTS / "vae.py", "--sample").stdout)
    assert np.mean(found[-3:]) < 0.9 * found[0]


def test_a_script_gets_its_arguments_neighbours_children_and_exit_status(tmp_path):
    (tmp_path / "neighbour.py").write_text(
        "import nnabla as nn, numpy as np\nSHAPE = nn.Variable((np.int(2),)).shape"
    )
    (tmp_path / "main.py").write_text(
        "import multiprocessing, sys, neighbour\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=int)\n"
        "    child.start(), child.join()\n"
        "    print(sys.argv[1:], neighbour.SHAPE, child.exitcode)\n"
        "    sys.exit(7)\n"
    )
    result = nnlayers_run(tmp_path / "main.py", "-h", "--", "a b")
    assert (result.stdout, result.returncode) == ("['-h', '--', 'a b'] (2,) 0\n", 7)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="needs NumPy 2.4")
@pytest.mark.parametrize(
    ("line", "advised"),
    [
        ("np.reshape(a, newshape=-1)", True),
        ("float(a)", True),
        ("a[0] = a", True),
        ("np.percentile(a, 1, interpolation='lower')", True),
        ("float(None)", False),
    ],
)
def test_the_extra_is_named_for_what_numpy_dropped(line, advised, tmp_path, monkeypatch):
    (script := tmp_path / "old.py").write_text(f"import numpy as np\na = np.ones(1)\n{line}")
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")  # `run` changes all three.
    with pytest.raises((TypeError, ValueError)) as raised:
        main(["run", str(script)])
    assert ("nnlayers[nnabla]" in "".join(traceback.format_exception(raised.value))) == advised


def test_a_missing_script_is_named():
    result = nnlayers_run("absent.py")
    assert (result.stderr, result.returncode) == ("nnlayers run: no file 'absent.py'\n", 2)
