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
    weight = info.networks["main"].variables["affine/W"].variable_instance
    assert weight is nn.get_parameters()["affine/W"]
    assert (executor.num_evaluations, executor.need_back_propagation) == (1, False)


def test_an_executor_that_nnabla_saved_has_its_settings():
    executor = load.load(FILES / "training.nnp").executors["runtime"]
    assert (executor.num_evaluations, executor.repeat_evaluation_type) == (3, "std")
    assert executor.no_image_normalization
    assert {y.name: kind for y, kind in executor.output_assign.items()} == {"y": ["", "score"]}
    ((noise, generator),) = executor.generator_assign.items()
    assert (noise.name, generator((2,)).tolist()) == ("noise", [0, 0])


def test_an_executor_is_saved_as_nnabla_saves_it(tmp_path):
    theirs = load.load(FILES / "training.nnp")
    named = {k: v.variable_instance for k, v in theirs.networks["main"].variables.items()}
    network = {"name": "main", "batch_size": 2, "outputs": {"y": named["y"]}}
    executor = {"name": "runtime", "network": "main", "data": ["x"], "num_evaluations": 3}
    executor |= {"generator_variables": ["noise"], "remp": {"y": "score"}}
    executor |= {"repeat_evaluation_type": "std", "no_image_normalization": True}
    plain = {"name": "plain", "network": "main", "need_back_propagation": True, "repeats": 2}
    with pytest.warns(UserWarning, match=r"no settings \['repeats'\]"):
        save.save(tmp_path / "a.nnp", {"networks": [network], "executors": [executor, plain]})
    ours = load.load(tmp_path / "a.nnp").executors
    assert ours["runtime"].proto == theirs.executors["runtime"].proto
    assert ours["plain"].need_back_propagation
    assert list(ours["plain"].dataset_assign.values()) == ["x", "noise"]


def test_an_executor_draws_its_inputs_and_propagates_back(tmp_path):
    text = zipfile.ZipFile(FILES / "training.nnp").read("network.nntxt").decode()
    text += """executor {
      name: "saliency" network_name: "main" need_back_propagation: true
      generator_variable { variable_name: "x" type: "Range" multiplier: 2 }
      output_variable { variable_name: "y" type: "Default" data_name: "y" }
      loss_variable { variable_name: "y" }
      parameter_variable { variable_name: "affine/W" learning_rate_multiplier: 0.5 }
    }"""
    (tmp_path / "a.nntxt").write_text(text)
    nn.load_parameters(FILES / "training.nnp")
    executor = load.load(tmp_path / "a.nntxt").executors["saliency"]
    for x, generator in executor.generator_assign.items():
        x.variable_instance.d = generator(x.shape)
    ((weight, multiplier),) = executor.parameter_learning_rate_multipliers.items()
    weight.variable_instance.grad.zero()
    executor.forward_target.forward()
    executor.backward_target.backward()
    assert (weight.variable_instance.g.tolist(), multiplier) == ([[0], [4], [8]], 0.5)
    assert list(executor.output_assign.values()) == [["Default", "y"]]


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
