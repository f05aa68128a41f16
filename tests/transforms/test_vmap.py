import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.traversal import ordered_nodes
from tests.support.case import assert_close
from tests.support.emulator import CollectingGpu, standing_in
from tests.support.plans import stages, uncompiled_stages


def random(*shape, need_grad=False):
    values = np.random.default_rng(shape).normal(size=shape).astype(np.float32)
    return nn.Variable.from_numpy_array(values, need_grad=need_grad)


def values(*ys):
    nn.forward_all(ys)
    return ys[0].d.copy() if len(ys) == 1 else [y.d.copy() for y in ys]


def test_axes_and_trees():
    a, b, c = random(2, 5), random(5, 2), random(2)

    def fn(pair, shared, *, scale):
        return {"sum": (pair["a"] + pair["b"]) * scale, "rest": [shared["c"] * shared["n"], None]}

    mapped = nn.vmap(fn, ({"a": -1, "b": 0}, None), {"sum": 1, "rest": None})
    found = mapped({"a": a, "b": b}, {"c": c, "n": 3}, scale=np.arange(5))
    assert_close(values(found["sum"]), (a.d + b.d.T) * np.arange(5))
    assert_close(values(found["rest"][0]), c.d * 3)
    assert found["rest"][1] is None


def test_a_result_that_ignores_the_sample_is_repeated():
    w = random(2)
    assert_close(values(nn.vmap(lambda x: w * 2)(random(3))), np.tile(w.d * 2, (3, 1)))


@pytest.mark.parametrize("size", [0, 1])
def test_few_samples(size):
    x, layer = random(size, 5), nn.loop_nest("y[i] += x[i + k] * w[k]")
    y = nn.vmap(lambda row: F.softmax(layer(row, np.float32([1, 1]))))(x)
    e = np.exp(x.d[:, 1:] + x.d[:, :-1])
    assert_close(values(y), e / e.sum(1, keepdims=True))


def test_it_nests():
    a, b = random(3, 4), random(5, 4)
    distances = nn.vmap(lambda p: nn.vmap(lambda q: abs(p - q).max() + p @ q)(b))(a)
    assert_close(values(distances), abs(a.d[:, None] - b.d).max(-1) + a.d @ b.d.T)


def test_gradients_of_every_order_pass_through_it():
    def layer(x, w):
        def slope(row):
            return nn.grad(F.softmax(row @ w)[0], row)[0]

        return nn.vmap(slope)(x)

    assert nn.check_gradients(layer, [random(2, 3).d, random(3, 2).d], order=2).checked


def lenet_gradients(image, label):
    h = image[None]
    for name in "ab":
        h = F.relu(F.max_pooling(PF.convolution(h, 16, (5, 5), name=name), (2, 2)))
    logits = PF.affine(F.relu(PF.affine(h, 50, name="c")), 10, name="d")
    return nn.grad(F.softmax_cross_entropy(logits, label[None]), nn.get_parameters().values())


@pytest.mark.parametrize(
    ("context", "batch"),
    [
        ("numpy", 3),
        ("cuda", 3),
        ("cudnn", 128),
        *(pytest.param(name, 128, marks=pytest.mark.slow) for name in ("cpu", "cuda")),
    ],
    indirect=["context"],
)
def test_per_sample_gradients_equal_a_loops(context, batch):
    images, labels = random(batch, 1, 28, 28), np.arange(batch)[:, None] % 10
    found = nn.vmap(lenet_gradients)(images, labels)
    step = nn.compile(found)
    step()
    assert sum("WeightGrad" in stage.function.name for stage in stages(step)) == 2
    image, label = nn.Variable((1, 28, 28)), nn.Variable((1,))
    with nn.context_scope(get_extension_context("numpy")):
        one = lenet_gradients(image, label)
    for i in range(batch):
        image.d, label.d = images.d[i], labels[i]
        for have, want in zip(found, values(*one), strict=True):
            assert_close(have.d[i], want, 1e-4)


@pytest.mark.parametrize(
    ("context", "channels", "group"),
    [("numpy", 6, 2), ("cpu", 6, 1), ("cuda", 6, 2), ("cudnn", 6, 2), ("cudnn", 32, 1)],
    indirect=["context"],
)
def test_a_convolutions_per_sample_gradients_can_be_differentiated(context, channels, group):
    def gradient_and_its_own(transform):
        images = random(3, 2, channels, 9, 8, need_grad=True)
        w = random(channels, channels // group, 3, 2, need_grad=True)

        def gradient(x):
            y = F.convolution(x, w / 8, pad=(1, 0), stride=(2, 1), dilation=(1, 2), group=group)
            return nn.grad(F.sum(F.sin(y)), w)[0]

        found = transform(gradient)(images)
        nn.compile([F.sum(F.sin(found)), found], backward=True)()
        return found.d, images.g, w.g

    with nn.context_scope(get_extension_context("numpy")):
        expected = gradient_and_its_own(lambda fn: lambda x: F.stack(*map(fn, F.split(x))))
    for have, want in zip(gradient_and_its_own(nn.vmap), expected, strict=True):
        assert_close(have, want, 1e-4)


def test_a_gpu_takes_per_sample_weight_gradients_from_the_images_as_they_lie():
    with standing_in(CollectingGpu()), nn.context_scope(get_extension_context("cuda")):
        step = nn.compile(nn.vmap(lenet_gradients)(random(3, 1, 28, 28), np.zeros((3, 1), int)))
        planned = uncompiled_stages(step)
    operands = [[x.shape[:2] for x in s.inputs] for s in planned if "WeightGrad" in s.function.name]
    assert sorted(operands) == [[(3, 1), (3, 16)], [(3, 16), (3, 16)]]


def test_auto_forward():
    x, w = random(3, 2), random(2, need_grad=True)
    with nn.auto_forward():
        slopes = nn.vmap(lambda row: nn.grad((row @ (w * 2)) ** 2, w)[0])(x)
        assert_close(slopes.d, 8 * (x.d @ w.d)[:, None] * x.d)
        slopes.sum().backward()
        with nn.no_grad():
            assert nn.vmap(lambda row: row * w)(x).parent is None
    assert_close(w.g, 8 * x.d.sum(1) @ x.d)


def test_ndarrays_run_at_once():
    x, w, never_run = random(3, 2).data, random(2).data, random(2) + 1
    y, same = nn.vmap(lambda row, v: (row * v + w * never_run, row), (0, None))(x, w)
    assert type(y) is nn.NdArray
    assert_close(y.data, (x.data + w.data + 1) * w.data)
    same.fill(0)
    assert x.data.all()


def test_inside_a_composite():
    class RowSlopes(nn.Composite):
        def expand(self, inputs):
            x, w = inputs
            return (nn.vmap(lambda row: nn.grad(F.sin(row @ w), w)[0])(x),)

    x, w = random(3, 2), random(2)
    assert_close(values(RowSlopes()(x, w)), np.cos(x.d @ w.d)[:, None] * x.d)


def test_a_blocked_gradient_stays_blocked():
    x = random(2, 3, need_grad=True)
    y = nn.vmap(lambda row: row * (row + 0).apply(need_grad=False) + row.detach())(x)
    assert_close(values(nn.grad(y, x)[0]), x.d)


def test_assigning_to_a_sample_leaves_the_argument():
    def first_zeroed(row):
        row[0] = 0
        return row

    x = random(2, 3)
    assert_close(values(nn.vmap(first_zeroed)(x)), x.d * [0, 1, 1])
    assert x.d.all() and x.parent is None


@pytest.mark.parametrize("seed", [-1, 7])
def test_each_sample_and_each_forward_draws_anew(seed):
    y = nn.vmap(nn.vmap(lambda x: F.rand(shape=(4,), seed=seed)))(random(2, 3))
    drawn = np.stack([values(y), values(y)])
    assert len(np.unique(drawn)) == drawn.size


def test_draws_on_a_shared_ndarray_differ_too():
    ones = nn.NdArray.from_numpy_array(np.ones(64, np.float32))
    masks = nn.vmap(lambda x: F.dropout(ones * 2))(random(3))
    assert len(np.unique(values(masks), axis=0)) == 3


def test_gradients_see_the_draws_of_forward():
    x, w = random(4, 32, need_grad=True), random(32, need_grad=True)
    shared = F.dropout(w)

    def fn(row):
        y = F.dropout(row) * shared
        return y, *nn.grad(y, [row, w])

    y, dx, dw = nn.vmap(fn)(x)
    y, dx, dw, outside = values(y, dx, dw, nn.grad(y, x)[0])
    assert len(np.unique(y != 0, axis=0)) == 4
    for product in (dx * x.d, dw * w.d, outside * x.d):
        assert_close(product, y)


def test_state_that_all_samples_share_is_written_once():
    count, x = nn.Variable(()), random(3)
    with nn.auto_forward():
        before = nn.vmap(lambda x: (x + count, F.assign(count, count + 1))[0])(x)
    assert count.d == 1
    assert_close(before.d, x.d)


class Cube(nn.Function):
    def setup(self, inputs):
        return inputs

    def forward(self, inputs, outputs):
        assert inputs[0].shape == (2,)
        outputs[0][...] = inputs[0] ** 3

    def backward(self, grads, inputs, outputs):
        return (3 * inputs[0] ** 2 * grads[0],)


def test_a_function_with_only_a_forward_runs_in_a_loop():
    x = random(3, 2)
    y = nn.vmap(Cube())(x)
    assert_close(values(y, nn.grad(y, x)[0]), [x.d**3, 3 * x.d**2])


def test_a_jacobians_graph_does_not_grow_with_its_size():
    def nodes(size):
        x = random(size)
        return len(ordered_nodes(nn.jacobian(F.softmax(x), x)))

    assert nodes(3) == nodes(300)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (nn.vmap(lambda x: PF.batch_normalization(x)), ValueError, "BatchNormalization writes"),
        (nn.vmap(lambda x: (F.assign(x, x * 2), x)[1]), ValueError, "Assign writes state"),
        (nn.vmap(lambda x: (x + 1).d), RuntimeError, "no values"),
        (nn.vmap(lambda x: x if x.sum() > 0 else -x), RuntimeError, "no value"),
        (nn.vmap(F.nonzero), RuntimeError, "such as nonzero"),
        (nn.vmap(lambda x: (x + 1).get_unlinked_variable()), ValueError, "detach"),
        (nn.vmap(lambda x: "text"), TypeError, "must return arrays"),
        (nn.vmap(F.sin, in_axes=None), ValueError, "at least one"),
        (nn.vmap(F.sin, in_axes=3), ValueError, "in_axes 3 does not exist"),
        (nn.vmap(F.sin, in_axes=(0, 0)), ValueError, "one entry for each"),
        (nn.vmap(F.sin, out_axes=None), ValueError, "depends on the sample"),
        (lambda x: nn.vmap(F.add2, (0, 1))(x, x), ValueError, r"one size, got \[2, 3\]"),
        (lambda x: nn.vmap(F.add2)(x, 1.5), TypeError, "cannot map over 1.5"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(random(2, 3, 4))
