import os
import subprocess
import sys
from pathlib import Path

import pytest

import nnlayers as nn
from nnlayers.cli.built_in_samples import built_in_samples
from nnlayers.cli.checking import finite_domain
from nnlayers.cli.main import main
from nnlayers.graph.registry import OPERATIONS

ROOT = Path(__file__).parents[2]
LAYERS = """
import numpy as np
import nnlayers as nn
import nnlayers.functions as F
from nnlayers.functions import relu

@nn.elementwise
def root(x):
    return F.sqrt(x - 1)

@nn.elementwise
def wrong(x):
    return x * x

wrong.gradient(lambda dy, x: dy * x)

@nn.elementwise
def steps(x):
    return F.floor(x)

window = nn.loop_nest("y[r] += x[2 * r + p] * w[p]")

class Product(nn.Function):
    def setup(self, inputs):
        a, b = inputs
        return (a,)

    def forward(self, inputs, outputs):
        np.multiply(*inputs, out=outputs[0])

    def backward(self, grads, inputs, outputs):
        return grads[0] * inputs[1], grads[0] * inputs[0]

def picked(x, rows, *, scale):
    return F.embed(rows, x) ** 2 * scale

SAMPLES = [nn.Sample(picked, [(3, 2), [2, 0, 2]], {"scale": 3})]
"""


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    """Runs the command beside my_layers.py, and gives its status and each function's row."""
    (tmp_path / "my_layers.py").write_text(LAYERS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments):
        status = main(["check", *map(str, arguments)])
        output = capsys.readouterr()
        rows = {line.split()[0]: line for line in output.out.splitlines()[1:-1]}
        return status, rows or output.err

    return run


def results(rows):
    return {name: row.split()[5] for name, row in rows.items()}


@pytest.mark.parametrize("target", ["my_layers", "my_layers.py"])
def test_a_users_module(target, check):
    status, rows = check(target)
    expected = dict.fromkeys(["picked", "root", "window", "Product"], "ok")
    assert results(rows) == expected | {"wrong": "FAILED", "steps": "skipped"}
    assert "input 0 at index" in rows["wrong"]
    assert status == 1


def test_a_yaml_file(check):
    status, rows = check(ROOT / "tests/notation/layers.yaml")
    assert list(results(rows).values()) == ["ok"] * 6
    assert status == 0


def test_a_row_says_when_the_context_has_no_kernel(check):
    status, rows = check(
        "my_layers.py", "--context", "cpu", "--order", "1", "--only", "Product", "root"
    )
    assert "on NumPy" in rows["Product"]
    assert rows["root"].endswith("ok")
    assert status == 0


def test_some_built_in_functions(check):
    status, rows = check("--only", "acosh", "convolution", "sign", "randn")
    assert results(rows) == {
        "acosh": "ok",
        "convolution": "ok",
        "randn": "skipped",
        "sign": "skipped",
    }
    assert status == 0


def test_every_operation_has_a_sample_that_runs():
    samples = dict(built_in_samples())
    assert {f.__name__ for f in OPERATIONS.values()} & vars(nn.functions).keys() <= samples.keys()
    assert all(finite_domain(sample) for sample in samples.values() if sample.order != 0)


@pytest.mark.slow
def test_all_built_in_functions(check):
    status, rows = check()
    assert [row for row in rows.values() if "FAILED" in row] == []
    assert list(results(rows).values()).count("ok") > 180
    assert status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "No module named 'missing'"),
        (["missing.yaml"], "missing.yaml"),
        (["math"], "has no formula"),
        (["--only", "sofmax"], "did you mean softmax?"),
        (["--context", "cdua"], "unknown extension"),
    ],
)
def test_bad_arguments(arguments, message, check):
    status, error = check(*arguments)
    assert message in error
    assert status == 2


PLUGIN = """
import numpy as np
import nnlayers as nn
from nnlayers.ext_utils import Extension

@nn.elementwise
def cube(x):
    return x**3

class Twice(nn.Function):
    def setup(self, inputs):
        (x,) = inputs
        return (x,)

    def forward(self, inputs, outputs):
        np.multiply(inputs[0], 2, out=outputs[0])

    def backward(self, grads, inputs, outputs):
        return (2 * grads[0],)

class TwiceByAdding(Twice, extension="adding"):
    def forward(self, inputs, outputs):
        print("added")
        np.add(inputs[0], inputs[0], out=outputs[0])

class Adding(Extension):
    name = "adding"
    chain = ("adding", "numpy")
"""
USER = """
import sys
import numpy as np
import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cli.main import main

assert "plugin" not in sys.modules and not hasattr(F, "square_it")
assert "adding" in nn.ext_utils.list_extensions()
nn.set_default_context(nn.ext_utils.get_extension_context("adding"))
y = sys.modules["plugin"].Twice()(F.cube(F.relu(nn.Variable.from_numpy_array(np.array([2.0])))))
y.forward()
print(y.d)
sys.exit(main(["check", "--only", "cube"]))
"""


def test_another_package_adds_a_function_and_an_extension(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(
        "[nnlayers.functions]\ncube = plugin:cube\nrelu = plugin:cube\n"
        "[nnlayers.extensions]\nadding = plugin:Adding\n"
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
    }
    output = subprocess.check_output([sys.executable, "-c", USER], env=environment, text=True)
    assert output.splitlines()[:2] == ["added", "[16.]"]
    assert "1 ok, 0 skipped, 0 failed" in output
