"""ONNX Runtime must reproduce each exported graph, at batch sizes that it was not built for."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from benchmarks import models
from benchmarks.sides.ours import Layers
from nnlayers.ext_utils import get_extension_context
from nnlayers.io.onnx.sketch import ExportError
from tests.cases import CASES
from tests.support.case import assert_close


def exported(inputs, outputs, **options):
    """A function from the inputs' arrays to the outputs'."""
    file = io.BytesIO()
    names = [f"x{i}" for i in range(len(inputs))]
    results = {f"y{i}": y for i, y in enumerate(outputs)}
    nn.export_onnx(file, dict(zip(names, inputs, strict=True)), results, **options)
    onnx.checker.check_model(file.getvalue(), full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file.getvalue(), settings, ["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def normal(*shape):
    """`None` stands for the batch."""
    return lambda batch: (
        np.random.default_rng(batch).normal(size=[n or batch for n in shape]).astype(np.float32)
    )


def check(network, *draws, built_for=4, **options):
    def build(batch):
        inputs = [nn.Variable.from_numpy_array(draw(batch)) for draw in draws]
        outputs = network(*inputs)
        return inputs, list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]

    graph = build(built_for)
    rng = np.random.default_rng(0)
    for parameter in nn.get_parameters(grad_only=False).values():
        parameter.d += rng.uniform(-0.05, 0.05, parameter.shape)  # Biases start at 0.
    run = exported(*graph, **options)
    for batch in (1, 3):
        inputs, outputs = build(batch)
        nn.forward_all(outputs)
        for actual, y in zip(run(*(x.d for x in inputs)), outputs, strict=True):
            assert_close(actual, y.d, 1e-4)


def assert_same_as_forward(network, *arrays):
    inputs = [nn.Variable.from_numpy_array(array) for array in arrays]
    outputs = network(*inputs)
    nn.forward_all(outputs)
    for position, actual in enumerate(exported(inputs, outputs)(*arrays)):
        np.testing.assert_array_equal(actual, outputs[position].d, f"output {position}")


def test_nan_wins_every_extreme():
    windows = nn.loop_nest("y[n, r] = x[n, r + p]", reduce="max", bounds={"p": 2})

    def network(x):
        return [
            *(f(x, 1, only_index=index) for f in (F.max, F.min) for index in (False, True)),
            F.max_pooling(x, (2,)),
            windows(x),
            F.relu(x),
            F.maximum2(x, x[:, ::-1]),
            F.clip_by_value(x, 0, 2),
        ]

    assert_same_as_forward(network, np.where(np.eye(5, 4), np.nan, np.float32([1, -2, 3, 0])))


def test_an_integer_divided_by_zero_gives_zeros():
    a, b = np.int64([[-7, 7, 5, 0]]), np.int64([[3, -3, 0, 0]])
    assert_same_as_forward(lambda a, b: [a // b, a % b, F.mod2(a, b)], a, b)


@nn.elementwise
def snake(x, a, *, eps=1e-9):
    return x + F.sin(a * x) ** 2 / (a + eps)


def test_a_users_activation():
    def network(x):
        a = nn.parameter.get_parameter_or_create("a", (1, 5), np.ones((1, 5)))
        return snake(PF.affine(x, 5), a)

    check(network, normal(None, 3))


@pytest.mark.parametrize("built_for", [1, 4])
def test_a_users_loop_nests(built_for):
    adder = nn.loop_nest("y[n, o, r] += -abs(x[n, i, r + p] - w[o, i, p])")
    pool = nn.loop_nest("y[n, o, r] = x[n, o, 2 * r + p]", reduce="max", bounds={"p": 2})

    def network(x):
        return pool(adder(x, nn.parameter.get_parameter_or_create("w", (3, 2, 3))))

    check(network, normal(None, 2, 8), built_for=built_for)


def tokens(batch):
    return np.random.default_rng(batch).integers(0, 10, (batch, 4))


@pytest.mark.parametrize("built_for", [1, 4])
@pytest.mark.parametrize(
    ("model", "draw", "options"),
    [
        (models.lenet, normal(None, 1, 28, 28), {}),
        (models.resnet18, normal(None, 3, 16, 16), {"width": 4}),
        (models.gpt, tokens, {"width": 16, "heads": 4, "blocks": 2}),
        (models.lstm, normal(None, 4, 4), {}),
    ],
    ids=["lenet", "resnet18", "gpt", "lstm"],
)
def test_the_benchmarks_models(model, draw, options, built_for):
    layers = Layers()

    def network(x):
        layers.position = 0
        return model(layers, x, 10, **options)

    check(network, draw, built_for=built_for)


def test_running_statistics():
    def network(x):
        h = PF.batch_normalization(PF.convolution(x, 3, (3, 3)), batch_stat=False)
        return F.average_pooling(F.relu(h), (2, 2), ignore_border=False)

    check(network, normal(None, 2, 7, 7))


def unrolled_lstm(x):
    batch, steps, _ = x.shape
    h, c = nn.Variable((batch, 4)), F.constant(0.5, (batch, 4))
    for step in range(steps):
        h, c = PF.lstm_cell(x[:, step], h, c, 4)
    return h


@pytest.mark.parametrize("built_for", [1, 4])
def test_lstm(built_for):
    states = [normal(2, 2, None, 4)] * 2
    check(
        lambda x, h, c: PF.lstm(x, h, c, num_layers=2, bidirectional=True, training=False),
        normal(4, None, 3),
        *states,
        built_for=built_for,
    )
    check(unrolled_lstm, normal(None, 4, 3), built_for=built_for)


def with_class_token(x):
    token = nn.parameter.get_parameter_or_create("token", (1, 1, 4))
    return F.concatenate(F.broadcast(token, (x.shape[0], 1, 4)), x, axis=1)


def time_major(x):
    batch = x.shape[0]
    rows = F.reshape(F.transpose(x, (1, 0, 2)), (4 * batch, 4))
    return F.reshape(PF.affine(rows, 2), (4, batch, 2))


SHAPE_GAMES = {
    "class token": with_class_token,
    "time major": time_major,
    "flattened": lambda x: PF.affine(x.reshape((x.shape[0], -1)), 2),
    "running sum": lambda x: F.cumsum(x, axis=1, reverse=True),
    "merged and split": lambda x: F.tanh(x.reshape((-1, 4))).reshape((x.shape[0], 2, 8)),
    "broadcast": lambda x: F.broadcast(x[:, :1, ::-1], (x.shape[0], 4, 4)),
    "mean over the batch": lambda x: F.mean(x, axis=0),
    "batch statistics": lambda x: PF.batch_normalization(x),
    "all pairs": lambda x: F.sum(x, axis=2) @ F.transpose(F.max(x, axis=1), (1, 0)),
    "reversed": lambda x: x[::-1],
    "gradient of a slice": lambda x: nn.grad(x.apply(need_grad=True)[:, 1:3] ** 2, x),
    "sorted": lambda x: F.sort(x, axis=1, with_index=True),
    "unlinked": lambda x: (h := F.tanh(x)) + h.get_unlinked_variable(),
    "gradient": lambda x: nn.grad(F.softmax(PF.affine(x.apply(need_grad=True), 3)) ** 2, x),
}


@pytest.mark.parametrize("built_for", [1, 4])
@pytest.mark.parametrize("name", SHAPE_GAMES)
def test_the_batch_is_told_from_other_axes_of_its_size(name, built_for):
    check(SHAPE_GAMES[name], normal(None, 4, 4), built_for=built_for)


def test_the_model_declares_its_batch_and_names_its_parameters(tmp_path):
    x = nn.Variable((2, 3))
    with nn.context_scope(get_extension_context("numpy", type_config="bfloat16")):
        hidden = F.relu(x)
        y = PF.affine(hidden, 2, name="fc")
    nn.export_onnx(tmp_path / "m.onnx", inputs={"hidden": hidden}, outputs={"y": y})
    graph = onnx.load(tmp_path / "m.onnx").graph
    declared = [onnx.helper.printable_value_info(v) for v in (*graph.input, *graph.output)]
    assert declared == ["%hidden[FLOAT, batchx3]", "%y[FLOAT, batchx2]"]
    assert {"fc/affine/W", "fc/affine/b"} <= {tensor.name for tensor in graph.initializer}
    assert "Relu" not in [node.op_type for node in graph.node]


class Opaque(nn.Function):
    def setup(self, inputs):
        return inputs


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (Opaque(), r"Opaque, built at .*test_onnx.py:\d+, cannot be exported"),
        (lambda x: F.dropout(x, 0.5), "Dropout, built at .* random numbers"),
        (lambda x: x.reshape((2, 6)), "Reshape, built at .* cuts up the batch"),
        (lambda x: F.concatenate(x, -x, axis=0)[4:], "Slice, built at .* a part of the batch"),
        (lambda x: x[np.arange(4), [0, 1, 2, 0]], "GatherNd, built at .* constant indices"),
        (lambda x: F.split(x)[0], "Split, built at .* a result for each sample"),
        (lambda x: x + np.arange(4.0)[:, None], "Add2, built at .* fits only a batch of 4"),
    ],
)
def test_what_cannot_be_exported_is_named_and_no_file_is_left(tmp_path, network, message):
    x = nn.Variable((4, 3))
    with pytest.raises(ExportError, match=message):
        nn.export_onnx(tmp_path / "m.onnx", {"x": x}, {"y": network(x)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("batch", "network", "message"),
    [
        (1, lambda x: x[0], "a part of the batch"),
        (1, lambda x: x[-1:], "a part of the batch"),
        (4, lambda x: x[:8], "a part of the batch"),
        (1, lambda x: x[:1], "one sample or all of them"),
        (1, lambda x: F.sum(x, 0) / x.shape[0], "may be the batch size"),
        (5, lambda x: F.sum(x) / x.size, "may be the batch size"),
        (5, lambda x: F.sum(x / x.shape[0], 0), "may be the batch size"),
        (5, lambda x: F.sum(x > 0) / x.shape[0], "may be the batch size"),
        (5, lambda x: F.transpose(x, (1, 0)) @ x / (x.shape[0] - 1), "may be the batch size"),
    ],
)
def test_what_may_hold_for_one_batch_size_only_is_refused(batch, network, message):
    x = nn.Variable((batch, 3))
    with pytest.raises(ExportError, match=message):
        exported([x], [network(x)])


def test_other_numbers_stay_as_they_are():
    check(lambda x: (F.sum(x, 0) / 7, F.mean(x / 5, 0), x * 5), normal(None, 3), built_for=5)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([nn.Variable()], {}, "inputs must map names to Variables"),
        ({"y": nn.Variable()}, {}, "name both inputs and outputs"),
        ({"x": nn.Variable((2,))}, {"batch_axes": {"z": 0}}, "an axis or None for each of"),
        ({"x": nn.Variable((2,))}, {"batch_axes": 1}, "x's batch axis 1 does not exist"),
    ],
)
def test_bad_arguments_are_explained(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.export_onnx(io.BytesIO(), inputs, {"y": nn.Variable()}, **options)


#: What may be refused: random numbers, shapes that follow values, and what ONNX has no form for.
EXCUSES = [
    *("random numbers", "NonZero", "_FindDistinct", "_FindSteps", "_FindPadding", "Suppress"),
    *("SpreadToTaps", "AllReduce", "Inverse", "Cholesky", "PoolRegions", "ONNX has no"),
    *("RunRecurrence", "WinningRows"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_function_at_a_fixed_size(case):
    variables = case.variables()
    inputs, outputs = [x for x in variables if x is not None], case(*variables)
    arrays = [x.d.astype(np.float32) if x.dtype.kind == "f" else x.d.copy() for x in inputs]
    try:
        run = exported(inputs, outputs, batch_axes=None)
    except ExportError as error:
        assert any(excuse in str(error) for excuse in EXCUSES)
        return
    nn.forward_all(outputs)
    for actual, y in zip(run(*arrays), outputs, strict=True):
        assert_close(actual, y.d, 5 * case.tolerance)
