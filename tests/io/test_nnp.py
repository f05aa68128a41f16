"""Networks in files: those that nnabla wrote, our own, and changes made while loading."""

import io
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.io.nnp import NnpLoader, NnpNetworkPass, calls, save
from tests.cases import CASES
from tests.support.case import assert_close
from tests.support.variables import computed, leaf

FILES = Path(__file__).with_name("nnabla_files")
NNP, EXPECTED = FILES / "network.nnp", dict(np.load(FILES / "network.npz"))


def contents(outputs, names, batch_size=4):
    return {
        "networks": [{"name": "n", "batch_size": batch_size, "outputs": outputs, "names": names}]
    }


def reloaded(outputs, names, batch_size=None, extension=".nnp", changes=None, **options):
    file = io.BytesIO()
    save(file, contents(outputs, names), extension=extension, **options)
    return NnpLoader(file, extension=extension).get_network("n", batch_size, changes)


def result(network, name="y", rows=4):
    network.inputs["x"].d = EXPECTED["x"][:rows]
    return computed(network.outputs[name])


@pytest.mark.parametrize(("name", "rows"), [("network.nnp", 3), ("network.protobuf", 4)])
def test_nnablas_files_give_nnablas_results(name, rows):
    loader = NnpLoader(FILES / name)
    assert loader.get_network_names() == ["main"]
    assert not nn.get_parameters()
    with nn.parameter_scope("outer"):
        network = loader.get_network("main", batch_size=rows)
    assert (list(network.inputs), list(network.outputs)) == (["x"], ["y"])
    assert_allclose(result(network, rows=rows), EXPECTED["y"][:rows], rtol=1e-5)
    assert " ".join(nn.get_parameters()) == (
        "outer/c/conv/W outer/bn/gamma outer/affine/W outer/affine/b"
    )


def test_we_write_the_functions_as_nnabla_does(tmp_path):
    theirs = NnpLoader(NNP)
    network = theirs.get_network("main")
    description = {"name": "main", "batch_size": 4, "outputs": network.outputs, "names": {}}
    executor = {"name": "runtime", "network": "main", "data": ["x"], "output": ["y"]}
    save(tmp_path / "a.nnp", {"networks": [description], "executors": [executor]})
    ours = NnpLoader(tmp_path / "a.nnp").proto
    assert ours.network[0].function == theirs.proto.network[0].function
    assert ours.executor == theirs.proto.executor
    assert sorted(map(str, ours.network[0].variable)) == sorted(
        map(str, theirs.proto.network[0].variable)
    )
    assert zipfile.ZipFile(tmp_path / "a.nnp").namelist() == zipfile.ZipFile(NNP).namelist()


def test_load_parameters_reads_an_nnp():
    nn.load_parameters(NNP)
    assert not nn.get_parameters(grad_only=False)["bn/mean"].need_grad
    with pytest.raises(ValueError, match="holds a network"):
        nn.save_parameters(io.BytesIO(), extension=".nnp")


@pytest.mark.parametrize("name", ["a.nntxt", "a.prototxt"])
def test_load_parameters_reads_a_network_s_text(tmp_path, name):
    x = leaf([[1, 2]])
    save(path := tmp_path / name, contents({"y": PF.affine(x, 2)}, {"x": x}), include_params=True)
    expected = nn.get_parameters()["affine/W"].d
    for source in (path, io.BytesIO(path.read_bytes())):
        nn.clear_parameters()
        nn.load_parameters(source)
        assert_array_equal(nn.get_parameters()["affine/W"].d, expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_operation_comes_back(case):
    inputs = case.variables()
    outputs = {f"y{i}": y for i, y in enumerate(case(*inputs))}
    names = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    if not all(map(calls.is_storable, ordered_nodes(outputs.values()))):
        with pytest.raises(ValueError, match="is no named operation"):
            reloaded(outputs, names)
        return
    changes = NnpNetworkPass()  # Some shapes depend on the values, which must be there in time.
    copies = {x: nn.Variable.from_numpy_array(x.d) for x in names.values()}  # Some are updated.
    for name, x in (names | outputs).items():
        if x in copies:
            changes.set_variable(name, copies[x])
    network = reloaded(outputs, names, changes=changes, variable_batch_size=False)
    for graph in (network.variables, outputs):
        nn.seed(0)
        nn.forward_all([graph[name] for name in outputs])
    for name, y in outputs.items():
        assert_close(network.variables[name].d, y.d, 1e-6)


@pytest.mark.parametrize("extension", [".nnp", ".nntxt", ".prototxt", ".protobuf"])
def test_the_batch_size_can_change(extension):
    def model(x):
        batch = x.shape[0]
        h = PF.affine(x, 6, fix_parameters=True).reshape((batch, -1, 2))[:, ::-1]
        h = h + F.constant(1, (batch, 3, 2)) + np.array([1, 2], np.float32)
        return F.broadcast(F.sum(h, 1, keepdims=True), (batch, 2, 2))

    x, more = nn.Variable((4, 3)), leaf(np.arange(21).reshape(7, 3))
    y, expected = model(x), computed(model(more))
    network = reloaded({"y": y}, {"x": x}, 7, extension, include_params=extension != ".nntxt")
    assert list(network.inputs) == ["x"]
    network.inputs["x"].d = more.d
    assert_allclose(computed(network.outputs["y"]), expected, rtol=1e-6)


def ones(rows):
    return F.constant(1, (rows, 3))


def share_of_a_mask(x):
    mask = ones(len(x.d))
    return x * mask / F.sum(mask * ones(len(x.d)), 0)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + F.sum(ones(4), axis=0, keepdims=True),
        lambda x: x + F.sum(ones(4) * np.arange(12, dtype=np.float32).reshape(4, 3)),
        lambda x: x + F.broadcast(F.sum(ones(4), 0, keepdims=True), x.shape),
        lambda x: F.sum(ones(4), 0),
        lambda x: ones(len(x.d)),
        lambda x: F.sum(x + ones(len(x.d)), 0),
        lambda x: F.transpose(x, (1, 0)) + F.transpose(ones(len(x.d)), (1, 0)),
        lambda x: x + F.sum(ones(len(x.d)), 1, keepdims=True),
        lambda x: x + F.sum(F.randint(1, 2, x.shape)),
        share_of_a_mask,
    ],
)
def test_a_constant_follows_the_batch_unless_its_first_axis_is_reduced_first(model):
    x, more = leaf(np.zeros((4, 3))), leaf(np.arange(21).reshape(7, 3))
    network = reloaded({"y": model(x), "twice": x * 2}, {"x": x}, 7)
    network.inputs["x"].d = more.d
    assert_allclose(computed(network.outputs["y"]), computed(model(more)), strict=True)


@pytest.mark.parametrize("fixed", [False, True])
def test_parameters_of_another_scope_are_stored_with_the_network(fixed):
    x = leaf([[1, 2]])
    with nn.parameter_scope("", {}):
        y = PF.affine(x, 2, fix_parameters=fixed)
    network = reloaded({"y": y}, {"x": x})
    assert list(network.inputs) == ["x"]
    network.inputs["x"].d = x.d
    assert_allclose(computed(network.outputs["y"]), computed(y))


def test_a_network_without_values_warns_and_takes_them_later(tmp_path):
    x = leaf([[1, 2]])
    y = PF.affine(x, 2)
    save(tmp_path / "a.nntxt", contents({"y": y}, {"x": x}))
    nn.save_parameters(tmp_path / "a.h5")
    nn.clear_parameters()
    with pytest.warns(UserWarning, match="no values for.*affine/W"):
        network = NnpLoader(tmp_path / "a.nntxt").get_network("n")
    nn.load_parameters(tmp_path / "a.h5")
    network.inputs["x"].d = x.d
    assert_array_equal(computed(network.outputs["y"]), computed(y))


def test_arguments_that_nnabla_lacks_and_odd_names_survive():
    x = leaf([[-1, 2]])
    y = F.rms_normalization(F.gelu(x, approximate=False), eps=0.5)
    network = reloaded({'say "é"\n': y, "again": y, "same": x}, {"x": x})
    (only,) = network.inputs.values()
    only.d = x.d
    for name in ('say "é"\n', "again"):
        assert_array_equal(computed(network.variables[name]), computed(y))


def test_a_refused_save_keeps_the_old_file(tmp_path):
    path, x = tmp_path / "a.nnp", leaf([1])
    save(path, contents({"y": x * 2}, {"x": x}))
    before = path.read_bytes()
    good = contents({"y": x * 3}, {"x": x})
    executor = {"name": "e", "network": "n", "data": ["z"], "output": []}
    for bad, message in [
        (contents({"y": nn.elementwise(lambda a: a)(x)}, {}), r"test_nnp.py:\d+, is no named"),
        (good | {"executors": [executor]}, "no variable 'z'"),
        ({"networks": [{"name": "n"}]}, "lacks"),
        ({}, "no network"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(path, bad)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def changed(change):
    changes = NnpNetworkPass()
    change(changes)
    return NnpLoader(NNP).get_network("main", callback=changes)


def test_a_training_set_up_is_stored_as_nnabla_stores_it(tmp_path):
    x, t, solver = nn.Variable((2, 3)), nn.Variable((2, 1)), nn.solvers.Adam(0.25)
    loss = F.squared_error(PF.affine(x, 1), t)
    solver.set_parameters(nn.get_parameters())
    feed = {"network": "main", "dataset": "samples", "data_variables": {"x": "x", "t": "y"}}
    dataset = {"name": "samples", "uri": "samples.csv", "cache_dir": "cache", "batch_size": 2}
    dataset |= {"variables": ["x", "y"], "shuffle": True, "no_image_normalization": 1}
    optimizer = {"name": "adam", "solver": solver, "weight_decay": 0.5, "update_interval": 2}
    network = {"name": "main", "batch_size": 2, "outputs": {"loss": loss}}
    described = {
        "global_config": {"default_context": nn.Context(["cpu:float"])},
        "training_config": {"max_epoch": 3, "iter_per_epoch": 5, "save_best": True},
        "networks": [network | {"names": {"x": x, "t": t}}],
        "datasets": [dataset],
        "optimizers": [optimizer | feed | {"lr_decay": 0.5, "lr_decay_interval": 10}],
        "monitors": [{"name": "error"} | feed],
    }
    save(tmp_path / "a.nnp", described)
    ours, theirs = (NnpLoader(p).proto for p in (tmp_path / "a.nnp", NNP.with_name("training.nnp")))
    for section in ("global_config", "training_config", "dataset", "optimizer", "monitor"):
        assert getattr(ours, section) == getattr(theirs, section)
    with pytest.raises(ValueError, match="save_states"):
        save(tmp_path / "a.nnp", described, include_solver_state=True)
    described["optimizers"][0]["solver"] = nn.solvers.Muon()
    with pytest.raises(ValueError, match="no place for the solver Muon"):
        save(tmp_path / "a.nnp", described)


@pytest.mark.parametrize("extension", [".nnp", ".nntxt", ".protobuf"])
def test_integers_and_masks_keep_their_kind(tmp_path, extension):
    ids, values = nn.Variable((4,)), np.array([2**53 + 1, 20_000_001, -7, 0])
    mask = nn.Variable.from_numpy_array(np.array([True, False, True, True]))
    results = [3 - ids * 2, ids > 20_000_000, ids // 7 + ids % -5, ids + 1.0, mask * (ids != 0)]
    results += [F.pad(ids, (1, 0), constant_value=2**24 + 1), F.bool_fill(mask, ids < 0, False)]
    results += [F.cast(ids, dtype) for dtype in (np.int8, bool, "bfloat16")]
    outputs = {f"y{i}": y for i, y in enumerate(results)}
    save(tmp_path / f"a{extension}", contents(outputs, {"ids": ids}))
    loaded = NnpLoader(tmp_path / f"a{extension}").get_network("n")
    ids.d = loaded.inputs["ids"].d = values
    nn.forward_all([*results, *loaded.outputs.values()])
    for name, y in outputs.items():
        np.testing.assert_array_equal(loaded.outputs[name].d, y.d, strict=True)


def test_one_sample_of_a_batch_of_1_is_not_the_whole_batch(tmp_path):
    x = nn.Variable((1, 3))
    network = {"name": "n", "batch_size": 1, "outputs": {"one": x[0], "all": x[:, 1:]}}
    save(tmp_path / "a.nnp", {"networks": [network]})
    loaded = NnpLoader(tmp_path / "a.nnp").get_network("n", batch_size=5)
    assert [y.shape for y in loaded.outputs.values()] == [(3,), (5, 2)]


def test_use_up_to_and_fix_parameters():
    network = changed(lambda c: (c.use_up_to("features"), c.fix_parameters()))
    assert_allclose(result(network, "features"), EXPECTED["features"], rtol=1e-5)
    assert not network.outputs["features"].need_grad
    assert not nn.get_parameters()
    assert "affine/W" not in network.variables


def test_dropping_and_bypassing_functions():
    network = changed(lambda c: c.drop_function("@main/Softmax"))
    assert_allclose(
        computed(F.softmax(leaf(result(network, "@main/Affine_out")))), EXPECTED["y"], rtol=1e-5
    )
    network = changed(lambda c: c.remove_and_rewire("@main/ReLU"))
    assert not network.outputs["y"].visit_check(lambda f: f.name == "ReLU")
    assert list(network.inputs) == ["x"]


def test_another_input_with_global_pooling_and_batch_statistics():
    x = nn.Variable((4, 2, 6, 6))

    def change(changes):
        changes.set_variable("x", x)
        changes.set_batch_normalization_batch_stat_all(True)
        changes.force_average_pooling_global("AveragePooling", by_type=True)

    network = changed(change)
    pooling = network.variables["features"].parent
    assert network.inputs["x"] is x
    assert pooling.info.args["kernel"] == [6, 6]
    assert pooling.inputs[0].parent.inputs[0].parent.info.args["batch_stat"]
    with pytest.raises(ValueError, match="not global"):
        changed(
            lambda c: (
                c.set_variable("x", x),
                c.check_average_pooling_global("@main/AveragePooling"),
            )
        )


def test_callbacks_edit_a_copy_of_the_messages():
    loader, changes = NnpLoader(NNP), NnpNetworkPass()

    @changes.on_generate_function_by_name("@main/Softmax")
    def across_the_batch(f):
        f.proto.softmax_param.axis = 0
        return f

    assert_allclose(result(loader.get_network("main", callback=changes)).sum(0), 1, rtol=1e-6)
    assert_allclose(result(loader.get_network("main")), EXPECTED["y"], rtol=1e-5)


#: Each gives one number for all axes.
WITH_LONE_NUMBERS = {
    "convolution": lambda x: F.convolution(x, x, pad=1, stride=2),
    "deconvolution": lambda x: F.deconvolution(x, x[:2], stride=2, output_padding=1),
    "depthwise": lambda x: F.depthwise_convolution(x, x[0], pad=2, dilation=2),
    "pooling": lambda x: F.max_pooling(x, (2, 2, 2), stride=1, pad=1),
    "correlation": lambda x: F.patch_correlation(x, x, shift=1, padding=1),
    "regions": lambda x: F.roi_align(x, x[0, 0] * 0, 2, spatial_scale=0.5),
}


@pytest.mark.parametrize("written_by", ["us", "the first release"])
@pytest.mark.parametrize("name", WITH_LONE_NUMBERS)
def test_one_number_for_all_axes_loads(name, written_by, monkeypatch):
    x = leaf(np.random.default_rng(0).random((4, 2, 5, 5), np.float32))
    y = WITH_LONE_NUMBERS[name](x)
    assert all(len(value) > 1 for value in y.parent.info.args.values() if type(value) is list)
    if written_by != "us":
        schema = sys.modules[calls.for_each_axis.__module__]
        monkeypatch.setattr(schema, "for_each_axis", lambda _, arg, given, __: given[arg.name])
    network = reloaded({"y": y}, {"x": x}, variable_batch_size=False)
    network.inputs["x"].d = x.d
    assert_array_equal(computed(network.outputs["y"]), computed(y))
