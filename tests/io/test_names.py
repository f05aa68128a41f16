"""Whatever names are saved, they either load again or are refused at the save."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.io.nnp import NnpLoader, save
from nnlayers.parameter import get_parameter
from tests.support.variables import computed, leaf

PARAMETERS = {"safetensors", "checkpoint", "h5", "protobuf"}
NETWORKS = {"nnp", "nntxt"}
EVERY = PARAMETERS | NETWORKS
HDF5 = {"h5", "nnp"}

#: Sets of names, each with the formats that refuse it.
NAMES = [
    (["a b", "é/猫", "a\\b", 'say "x"\n', "..", "a/../c", "x" * 70_000], set()),
    (["__metadata__"], {"safetensors", "checkpoint"}),
    (["a", "a/b"], EVERY),
    (["a/b/c", "a"], EVERY),
    (["a/b", "a//b"], EVERY),
    ([""], EVERY),
    (["/"], EVERY),
    (["\ud800"], EVERY),
    (["/a", "b/", "c//d"], {"nnp"}),
    (["/0"], {"checkpoint", "nnp"}),
    (["."], HDF5),
    (["a/./b"], HDF5),
    (["a\0b"], HDF5),
]


def write(path, params):
    if path.suffix == ".checkpoint":
        nn.save_checkpoint(path, extra={"array": np.zeros(1)}, params=params)
    elif path.suffix[1:] in NETWORKS:
        network = {"name": "n", "batch_size": 4, "outputs": {"y": F.stack(*params.values())}}
        save(path, {"networks": [network]}, include_params=True, parameters=params)
    else:
        nn.save_parameters(path, params)


@pytest.mark.parametrize("kind", sorted(EVERY))
@pytest.mark.parametrize(("names", "refused_by"), NAMES, ids=range(len(NAMES)))
def test_parameters(tmp_path, kind, names, refused_by):
    path, params = tmp_path / f"a.{kind}", {name: leaf([i + 1]) for i, name in enumerate(names)}
    if kind in refused_by:
        with pytest.raises(ValueError, match=r"name|both a parameter and a scope|Unicode|utf-8"):
            write(path, params)
        assert not list(tmp_path.iterdir())
        return
    write(path, params)
    if kind in NETWORKS:
        NnpLoader(path).get_network("n")
    else:
        nn.load_parameters(path)
    assert len(nn.get_parameters(grad_only=False)) == len(names)
    for name, parameter in params.items():
        assert get_parameter(name.replace("//", "/")).d == parameter.d


def test_a_name_must_be_text(tmp_path):
    with pytest.raises(TypeError, match="must be a string, got 1"):
        nn.save_parameters(tmp_path / "a.safetensors", {1: leaf([1])})


def test_a_file_with_two_spellings_of_a_name_changes_nothing(tmp_path):
    save_file({"a/b": np.ones(1), "a//b": np.ones(2)}, path := tmp_path / "a.safetensors")
    with pytest.raises(nn.FileFormatError, match="name the same parameter"):
        nn.load_parameters(path)
    assert not nn.get_parameters()


@pytest.mark.parametrize("kind", ["h5", "protobuf"])
@pytest.mark.parametrize(
    ("names", "fits_hdf5"),
    [
        (["a", "a/b", "t", "é"], True),
        *((names, False) for names in (["a", "a/t"], ["a/m/b", "a"], ["/a"], [""], ["."], ["a\0"])),
    ],
)
def test_solver_states(tmp_path, kind, names, fits_hdf5):
    path, solver, fresh = tmp_path / f"a.{kind}", S.Momentum(), S.Momentum()
    for each in (solver, fresh):
        each.set_parameters({name: leaf([0]) for name in names})
    for i, name in enumerate(names):
        solver.get_states()[name].pstate["m"].d = i + 1
    if kind == "h5" and not fits_hdf5:
        with pytest.raises(ValueError, match=r"\.h5 cannot hold"):
            solver.save_states(path)
        return
    solver.save_states(path)
    fresh.load_states(path)
    for i, name in enumerate(names):
        assert fresh.get_states()[name].pstate["m"].d == i + 1


@pytest.mark.parametrize(("x_name", "y_name"), [("affine/W", "y"), ("x", "affine/b")])
def test_a_variable_cannot_take_the_name_of_a_parameter(tmp_path, x_name, y_name):
    x = leaf([[1, 2]])
    network = {"name": "n", "batch_size": 1, "outputs": {y_name: PF.affine(x, 2)}}
    with pytest.raises(ValueError, match="names both a parameter and another variable"):
        save(tmp_path / "a.nnp", {"networks": [network | {"names": {x_name: x}}]})


def test_an_input_whose_name_an_output_takes_stays_an_input(tmp_path):
    x = leaf([1])
    network = {"name": "n", "batch_size": 1, "outputs": {"a": x * 2}, "names": {"a": x}}
    save(tmp_path / "a.nnp", {"networks": [network]})
    loaded = NnpLoader(tmp_path / "a.nnp").get_network("n")
    (only,) = loaded.inputs.values()
    only.d = 5
    assert computed(loaded.outputs["a"]) == 10


def test_two_networks_cannot_share_a_name(tmp_path):
    network = {"name": "n", "batch_size": 1, "outputs": {"y": F.relu(leaf([1]))}}
    with pytest.raises(ValueError, match="two networks are named 'n'"):
        save(tmp_path / "a.nnp", {"networks": [network, network]})
