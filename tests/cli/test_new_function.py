import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnlayers as nn
from nnlayers.cli.main import main
from nnlayers.ext_utils import get_extension_context
from tests.support.case import assert_close
from tests.support.plans import stages
from tests.support.random_nests import for_seeds, random_nest

ROOT = Path(__file__).parents[2]
SPEC = ROOT / "tests/notation/layers.yaml"
CALLS = {
    "snake": ([(3, 100), (3, 100)], {"eps": 0.5}),
    "polar": ([(5,), (5,)], {}),
    "smooth_log": ([()], {}),
    "adder": ([(3, 2, 4), (2, 2, 70)], {}),
    "soft_pool": ([(2, 13)], {"stride": 3, "scale": -1.5}),
    "spread": ([(4,), (3,)], {}),
}


def new_function(*arguments):
    return main(["new-function", *map(str, arguments)])


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scaffolded(name, spec, folder, monkeypatch):
    """The function `name`, from a new package in `folder`."""
    package = folder / f"package_{len(sys.modules)}"
    assert new_function(spec, "--package", package, "--tests", package, "--only", name) == 0
    monkeypatch.syspath_prepend(folder)
    return getattr(importlib.import_module(f"{package.name}.{name}"), name)


def outputs_of(function, arrays, **arguments):
    returned = function(*map(nn.Variable.from_numpy_array, arrays), **arguments)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    step = nn.compile(list(outputs))
    step()
    return [y.d for y in outputs], stages(step)


def assert_kernel_matches(function, definition, arrays, **arguments):
    expected, _ = outputs_of(definition, arrays, **arguments)
    with nn.context_scope(get_extension_context("cuda", fallback=False)):
        actual, plan = outputs_of(function, arrays, **arguments)
    name = function.__name__.title().replace("_", "")
    assert ("cuda", name) in [(stage.extension, stage.function.name) for stage in plan]
    for have, want in zip(actual, expected, strict=True):
        assert_close(have, want)


@pytest.mark.parametrize("name", CALLS)
def test_the_written_kernel_computes_the_entry(name, tmp_path, monkeypatch, emulator):
    shapes, arguments = CALLS[name]
    arrays = [np.random.default_rng(k).uniform(0.2, 2, shape) for k, shape in enumerate(shapes)]
    function = scaffolded(name, SPEC, tmp_path, monkeypatch)
    assert_kernel_matches(function, nn.load_functions(SPEC)[name], arrays, **arguments)


@for_seeds(1, slow=40)
def test_the_kernel_of_a_random_nest(seed, tmp_path, monkeypatch, emulator):
    nest, spec = random_nest(seed), tmp_path / "spec.yaml"
    bounds = ", ".join(f"{i}: [{r.start}, {r.stop}]" for i, r in nest.bounds.items())
    spec.write_text(
        f"name: layer\nnest: y[{nest.target}] = {nest.value}\nreduce: {nest.reduce}\n"
        f"inputs: [{', '.join(nest.shapes)}]\nbounds: {{{bounds}}}\n"
        f"padding: {'' if nest.padding is None else nest.padding}"
    )
    function = scaffolded("layer", spec, tmp_path, monkeypatch)
    assert_kernel_matches(function, nn.load_functions(spec).layer, list(nest.arrays().values()))


def test_the_written_kernel_has_gradients_and_declines_what_it_cannot_do(
    tmp_path, monkeypatch, cuda
):
    snake = scaffolded("snake", SPEC, tmp_path, monkeypatch)
    for shape in [(2,), ()]:
        assert nn.check_gradients(snake, [np.array([0.3, -1.0]), np.full(shape, 0.7)], 2).checked


def run_python(folder, search_path, *arguments):
    command, environment = (
        [sys.executable, "-m", *arguments],
        {"PYTHONPATH": os.pathsep.join([str(search_path), os.environ["PYTHONPATH"]])},
    )
    run = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_the_written_tests_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert new_function(SPEC) == 0
    assert 'snake = "layers.snake:snake"' in capsys.readouterr().out
    assert sorted(str(p.relative_to(tmp_path).as_posix()) for p in tmp_path.rglob("*snake*")) == [
        "layers/snake.cu",
        "layers/snake.py",
        "layers/snake_cuda.py",
        "tests/test_snake.py",
    ]
    output = run_python(tmp_path, ROOT, "pytest", "-q", "-k", "numpy")
    assert f"{2 * len(CALLS)} passed" in output


def test_into_nnlayers_itself(tmp_path, capsys):
    package = shutil.copytree(ROOT / "nnlayers", tmp_path / "nnlayers")
    assert new_function(SPEC, "--package", package, "--only", "snake", "adder") == 0
    assert (package / "cuda/kernels/adder.cu").exists()
    lines = [line.strip() for line in capsys.readouterr().out.splitlines() if "import *" in line]
    with (package / "functions/__init__.py").open("a") as file:
        file.write("\n".join(lines))
    (tmp_path / "show.py").write_text(
        "import nnlayers as nn\n"
        "print(nn.kernel_source(nn.functions.snake, (3,), (3,), language='cuda'))"
    )
    assert "void snake_forward" in run_python(tmp_path, tmp_path, "show")
    assert "4 passed" in run_python(tmp_path, tmp_path, "pytest", "-q", "-k", "numpy", "tests")


def test_nothing_is_overwritten(tmp_path, capsys):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_spread.py").write_text("mine")
    before = files_in(tmp_path)
    assert new_function(SPEC, "--package", tmp_path / "mine") == 2
    assert "test_spread.py" in capsys.readouterr().err
    assert files_in(tmp_path) == before


def test_a_failed_write_leaves_no_file(tmp_path):
    (tmp_path / "tests").write_text("a file, where a folder is needed")
    assert new_function(SPEC, "--package", tmp_path / "mine") == 2
    assert list(files_in(tmp_path)) == [tmp_path / "tests"]


def test_a_doc_line_stays_text(tmp_path, monkeypatch):
    doc = '""" + 1 / 0 + """ $name \\N é "'
    (tmp_path / "spec.yaml").write_bytes(
        f"name: f\ninputs: x\nformula: x\ndoc: |\n  {doc}".encode()
    )
    assert scaffolded("f", tmp_path / "spec.yaml", tmp_path, monkeypatch).__doc__ == doc


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{name: ../up, inputs: x, formula: x}", "cannot be a name"),
        ("{name: f, inputs: F, formula: F}", "cannot use the name F"),
        ("{name: f, inputs: x, arguments: {context: 1}, formula: x}", "the name context"),
        ("{name: f, inputs: x, formula: sinn(x)}", "did you mean sin"),
        ("[{name: f, inputs: x, formula: x}, {name: f_cuda, inputs: x, formula: x}]", "f_cuda.py"),
    ],
)
def test_a_bad_spec_writes_nothing(entry, message, tmp_path, capsys):
    (tmp_path / "spec.yaml").write_text(entry)
    assert new_function(tmp_path / "spec.yaml", "--package", tmp_path / "mine") == 2
    assert message in capsys.readouterr().err
    assert list(files_in(tmp_path)) == [tmp_path / "spec.yaml"]
