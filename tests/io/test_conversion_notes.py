"""`nnlayers convert` says what it cannot carry over, or refuses."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import nnlayers as nn
import nnlayers.parametric_functions as PF
from nnlayers.cli.main import main
from nnlayers.io import hdf5
from nnlayers.io.nnp import save
from nnlayers.io.parameters import read_parameters
from nnlayers.io.stored import StoredState

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def a_network_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = nn.Variable((4, 3))
    network = {"name": "n", "batch_size": 4, "outputs": {"y": PF.affine(x, 2)}, "names": {"x": x}}
    save("net.nntxt", {"networks": [network]})
    save("whole.nntxt", {"networks": [network]}, include_params=True)
    nn.save_parameters("net.h5")


@pytest.fixture
def notes(capsys):
    def of(*arguments):
        assert main(["convert", *arguments]) == 0
        return capsys.readouterr().out.split("\nnote: ")[1:]

    return of


def write(path, **arrays):
    nn.save_parameters(path, {n: nn.Variable.from_numpy_array(a) for n, a in arrays.items()})


@pytest.mark.parametrize("arguments", [["a.h5"], ["a.protobuf"], ["net.nntxt", "a.nnp"]])
def test_another_program_s_parameters_still_train(notes, arguments):
    tensors = {name: w.d for name, w in nn.get_parameters().items()}
    save_file(tensors | {"count": np.ones(1, np.int64)}, "other.safetensors")
    (note,) = notes("other.safetensors", *arguments)
    assert "need_grad" in note
    nn.load_parameters(arguments[-1])
    assert list(nn.get_parameters()) == ["affine/W", "affine/b"]


def test_safetensors_leaves_need_grad_open(notes):
    save_file({"w": np.ones(1)}, "other.safetensors")
    assert not notes("other.safetensors", "a.safetensors")
    assert read_parameters("a.safetensors")["w"].need_grad is None


@pytest.mark.parametrize("name", ["run.safetensors", "run.h5", "run.protobuf"])
def test_a_checkpoint_gives_its_parameters_and_is_never_written_over(notes, capsys, name):
    nn.save_checkpoint(name, extra={"step": 3})
    (note,) = notes(name, "a.h5")
    assert "solvers" in note and "extra" in note
    assert list(read_parameters("a.h5")) == ["affine/W", "affine/b"]
    assert main(["convert", name, str(Path(name).resolve())]) == 1
    assert "write to another file" in capsys.readouterr().err
    assert nn.load_checkpoint(name) == {"step": 3}


@pytest.mark.parametrize("inputs", [[], ["net.nntxt", "net.h5"]])
def test_values_that_float32_changes_are_named(notes, inputs):
    changed = {"index": np.array([2**40 + 1]), "huge": np.array([1e300]), "fine": np.array([0.1])}
    write("a.h5", **changed, exact=np.array([0.5, np.nan]), small=np.array([7]))
    (note,) = notes(*inputs, "a.h5", "a.protobuf")
    assert note.endswith("changes the values of 'index', 'huge', 'fine'\n")
    assert not notes(*inputs, "a.h5", "b.h5")


def test_a_solver_s_values_that_float32_changes_are_named(notes):
    hdf5.write_states(Path("a.h5"), {"w": StoredState(1, {"m": np.array([1e300])})})
    (note,) = notes("a.h5", "a.protobuf")
    assert "'w/m'" in note


def test_the_last_of_several_inputs_wins_with_a_note(notes):
    write("a.h5", same=np.array([np.nan]), other=np.zeros(1))
    write("b.h5", same=np.array([np.nan]), other=np.ones(1))
    (note,) = notes("a.h5", "b.h5", "a.h5")
    assert note.startswith("b.h5 replaces") and note.endswith("of 'other'\n")
    assert read_parameters("a.h5")["other"].values == 1


def test_missing_values_are_named(notes):
    write("a.h5", **{"affine/b": np.zeros(2)})
    assert notes("net.nntxt", "a.h5", "a.nnp") == ["the network 'n' has no values for 'affine/W'\n"]
    assert not notes("net.nntxt", "net.h5", "a.nnp")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("net.nntxt wide.h5 a.nnp", "'affine/b' with shape (2,), but its values have shape (9,)"),
        ("whole.nntxt whole.nntxt", "would lose its parameters"),
        ("complex.safetensors net.h5", "'w' is complex"),
    ],
)
def test_a_refusal_changes_no_file(capsys, arguments, cause):
    write("wide.h5", **{"affine/b": np.zeros(9)})
    save_file({"w": np.ones(1, np.complex64)}, "complex.safetensors")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["convert", *arguments.split()]) == 1
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
