"""`nnlayers convert` carries over all that it can, and says what it cannot, or refuses."""

import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import nnlayers as nn
import nnlayers.parametric_functions as PF
from nnlayers.cli.main import main
from nnlayers.io import hdf5
from nnlayers.io.nnp import NnpLoader, save
from nnlayers.io.parameters import read_parameters
from nnlayers.io.stored import StoredState

TRAINING = Path(__file__).with_name("nnabla_files") / "training.nnp"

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
    write("a.h5", fine=np.array([0.1]), exact=np.array([0.5, np.nan]), small=np.array([7]))
    (note,) = notes(*inputs, "a.h5", "a.protobuf")
    assert note.endswith("rounds the values of 'fine'\n")
    assert not notes(*inputs, "a.h5", "b.h5")


def test_a_solver_s_values_that_float32_changes_are_named(notes):
    hdf5.write_states(Path("a.h5"), {"w": StoredState(1, {"m": np.array([0.1])})})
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
        ("index.h5 a.protobuf", "16777217, which float32 cannot hold"),
        ("net.nntxt index.h5 a.prototxt", "16777217, which float32 cannot hold"),
    ],
)
def test_a_refusal_changes_no_file(capsys, arguments, cause):
    write("wide.h5", **{"affine/b": np.zeros(9)})
    write("index.h5", index=np.array([2**24 + 1]))
    save_file({"w": np.ones(1, np.complex64)}, "complex.safetensors")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["convert", *arguments.split()]) == 1
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name != "parameter.h5"}


def test_new_parameters_leave_the_rest_of_an_nnp_as_it_was(notes):
    shutil.copy(TRAINING, "a.nnp")
    save_file({"affine/b": np.float32([7])}, "new.safetensors")
    (note,) = notes("a.nnp", "new.safetensors", "a.nnp")
    assert note.startswith("new.safetensors replaces")
    assert read_parameters("a.nnp")["affine/b"] == ([7], True)
    assert members("a.nnp").keys() == members(TRAINING).keys()
    state = "adam_Adam_optimizer.h5.optimizer"
    assert members("a.nnp")[state] == members(TRAINING)[state]
    assert NnpLoader("a.nnp").proto == NnpLoader(TRAINING).proto


def test_a_training_set_up_passes_through_every_network_format(notes):
    (note,) = notes(str(TRAINING), "a.protobuf")
    assert "its members ['adam_Adam_optimizer.h5.optimizer']" in note
    assert not notes("a.protobuf", "a.prototxt") + notes("a.prototxt", "a.nnp")
    proto = NnpLoader("a.nnp").proto
    assert proto == NnpLoader(TRAINING).proto
    assert (proto.training_config.max_epoch, proto.dataset[0].uri) == (3, "samples.csv")
    assert proto.optimizer[0].solver.adam_param.alpha == 0.25
    assert notes("a.nnp", "a.h5") == ["left out of a.nnp: its training set-up\n"]


def test_a_later_input_replaces_the_parts_of_the_same_name(notes):
    text = members(TRAINING)["network.nntxt"].decode()
    edited = text.replace("max_epoch: 3", "").replace('"SquaredError"', '"AbsoluteError"')
    Path("edited.nntxt").write_text(edited)
    assert [note.split("'s ")[1] for note in notes(str(TRAINING), "edited.nntxt", "a.nnp")] == [
        "training_config",
        "network 'main'\n",
    ]
    assert NnpLoader("a.nnp").proto == NnpLoader("edited.nntxt").proto


def test_the_need_grad_of_an_earlier_input_stays_where_a_later_has_none(notes):
    write("a.h5", mean=np.zeros(1))
    save_file({"mean": np.ones(1)}, "new.safetensors")
    notes("a.h5", "new.safetensors", "a.h5")
    assert read_parameters("a.h5")["mean"] == ([1], False)


def test_another_program_s_metadata_stays_in_safetensors(notes):
    save_file({"w": np.ones(1)}, "a.safetensors", {"format": "pt"})
    assert not notes("a.safetensors", "net.h5", "a.safetensors")
    assert safe_open("a.safetensors", "numpy").metadata()["format"] == "pt"
    assert "left out of a.safetensors: its metadata ['format']" in notes("a.safetensors", "a.h5")


@pytest.mark.parametrize(
    ("name", "lost"),
    [("net.nntxt", "fields that"), ("net.protobuf", "fields that"), ("net.h5", "['author']")],
)
def test_what_no_conversion_carries_is_named_and_never_written_over(notes, capsys, name, lost):
    notes("net.nntxt", "net.h5", "net.protobuf")
    for path, unknown in (("net.nntxt", b"novelty { size: 1 }"), ("net.protobuf", b"\x18\x01")):
        Path(path).write_bytes(Path(path).read_bytes() + unknown)
    with h5py.File("net.h5", "a") as file:
        file["affine"].attrs["author"] = "me"
    before = Path(name).read_bytes()
    assert lost in notes(name, f"copy-{name}")[0]
    assert main(["convert", name, name]) == 1
    assert lost in capsys.readouterr().err
    assert Path(name).read_bytes() == before


class Scale(nn.Module):
    def call(self, x):
        return x * nn.parameter.get_parameter_or_create("w", (2,), np.ones(2))


@pytest.mark.parametrize(("count", "names"), [(1, ["w"]), (2, ["Scale/w", "Scale_1/w"])])
def test_a_checkpoint_gives_the_parameters_of_its_modules(notes, count, names):
    nn.clear_parameters()
    models, solvers = [Scale() for _ in range(count)], [nn.solvers.Sgd() for _ in range(count)]
    for model, solver in zip(models, solvers, strict=True):
        model(nn.Variable((2,)))
        solver.set_parameters(model.get_parameters())
    nn.save_checkpoint("run.safetensors", solvers)
    notes("run.safetensors", "a.h5")
    assert list(read_parameters("a.h5")) == names
