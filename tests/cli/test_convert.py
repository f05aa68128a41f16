import itertools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.cli.main import main
from nnlayers.io.nnp import NnpLoader, save
from nnlayers.io.parameters import read_parameters
from tests.support.variables import computed, leaf

FILES = Path(__file__).parents[1] / "io" / "nnabla_files"
NNP, EXPECTED = str(FILES / "network.nnp"), dict(np.load(FILES / "network.npz"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(*arguments):
    assert main(["convert", *arguments]) == 0


def test_parameters_pass_through_every_format():
    for pair in itertools.pairwise([NNP, "a.h5", "a.protobuf", "a.SAFETENSORS", "b.h5"]):
        convert(*pair)
    found, expected = read_parameters("b.h5"), read_parameters(NNP)
    assert list(found) == list(expected)
    for name, (values, need_grad) in expected.items():
        assert_array_equal(found[name].values, values)
        assert found[name].need_grad == need_grad
    assert not nn.get_parameters()


def test_networks_pass_through_every_format(capsys):
    for pair in itertools.pairwise([NNP, "a.protobuf", "a.prototxt", "a.nntxt"]):
        convert(*pair)
    assert capsys.readouterr().out.endswith("a.nntxt: the networks ['main'], without parameters\n")
    convert(NNP, "a.safetensors")
    convert("a.nntxt", "a.safetensors", "b.nnp")
    network = NnpLoader("b.nnp").get_network("main", 2)
    network.inputs["x"].d = EXPECTED["x"][:2]
    assert_allclose(computed(network.outputs["y"]), EXPECTED["y"][:2], rtol=1e-5)


def test_a_solvers_state():
    w, solver, fresh = leaf([1, 2]), S.Momentum(1), S.Momentum(1)
    for each in (solver, fresh):
        each.set_parameters({"w": w})
    w.g = np.array([3, 4], np.float32)
    solver.update()
    solver.save_states("a.h5")
    convert("a.h5", "a.protobuf")
    convert("a.protobuf", "b.h5")
    fresh.load_states("b.h5")
    assert_array_equal(fresh.get_states()["w"].pstate["m"].d, [3, 4])
    assert main(["convert", "a.h5", "a.safetensors"]) == 1


def test_onnx_takes_any_batch_size():
    convert(NNP, "a.onnx")
    (y,) = onnxruntime.InferenceSession("a.onnx").run(["y"], {"x": EXPECTED["x"][:3]})
    assert_allclose(y, EXPECTED["y"][:3], rtol=1e-5)


def test_onnx_of_a_chosen_network_that_was_saved_with_one_sample(capsys):
    def model(x):
        return PF.affine(x.reshape((x.shape[0], 1, 2)), 2, base_axis=2)

    x, more = nn.Variable((1, 2)), leaf([[1, 2], [3, 4], [5, 6]])
    networks = [
        {"name": name, "batch_size": 1, "outputs": {"y": y}, "names": {"x": x}}
        for name, y in (("double", x * 2), ("model", model(x)))
    ]
    save("a.nnp", {"networks": networks})
    assert main(["convert", "a.nnp", "a.onnx"]) == 1
    assert "choose one with --network" in capsys.readouterr().err
    convert("a.nnp", "a.onnx", "--network", "model")
    (y,) = onnxruntime.InferenceSession("a.onnx").run(["y"], {"x": more.d})
    assert_allclose(y, computed(model(more)), rtol=1e-5)


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("absent.h5", "out.protobuf", "No such file"),
        ("empty.h5", "out.protobuf", "empty.h5 is empty"),
        ("a.h5", "out.pt", "unknown format"),
        ("a.h5", "out.nnp", "holds no network"),
        ("a.nntxt", "out.h5", "holds no parameters"),
        ("a.nntxt", "out.onnx", "has no values for"),
    ],
)
def test_a_failure_names_the_cause_and_keeps_the_target(source, target, cause, capsys):
    convert(NNP, "a.h5")
    convert(NNP, "a.nntxt")
    Path("empty.h5").touch()
    Path(target).write_text("old")
    assert main(["convert", source, target]) == 1
    assert cause in capsys.readouterr().err
    assert Path(target).read_text() == "old"


def test_parameter_files_need_no_protobuf_package(monkeypatch):
    convert(NNP, "a.h5")
    monkeypatch.setattr("nnlayers.io.conversion_inputs.messages", None)
    convert("a.h5", "a.safetensors")
    assert list(read_parameters("a.safetensors")) == list(read_parameters(NNP))
