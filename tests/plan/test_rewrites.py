"""The passes that rearrange slices and products: what they leave, and that results stay."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from nnlayers.plan import blocks, siblings
from nnlayers.plan.allocate import allocate
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.ops import Product
from nnlayers.runtime import plans
from tests.plan.test_random_graphs import seeds
from tests.support.case import assert_close
from tests.support.emulator import CollectingGpu, standing_in
from tests.support.plans import function_names, uncompiled_stages


@pytest.fixture
def small_thresholds(monkeypatch):
    """The passes act on arrays of a few rows. No plan that they made outlives the test."""
    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    monkeypatch.setattr(siblings, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(siblings, "_COLUMN_STEP", 1)
    monkeypatch.setattr(siblings, "_pays", lambda products: True)
    for name, value in (("_FEWEST_ROWS", 5), ("_FEWEST_BYTES", 1), ("_ROW_STEP", 2)):
        monkeypatch.setattr(blocks, name, value)


@pytest.fixture
def planning_for_a_gpu():
    with standing_in(CollectingGpu()) as gpu:
        gpu.capability = 75  # Products stay as they are written, with no tail.
        nn.set_default_context(get_extension_context("cuda", type_config="bfloat16"))
        yield


class Draw:
    """Random choices and parameters, which are the same for the same seed."""

    def __init__(self, seed):
        self.rng, self.parameters = np.random.default_rng(seed), []

    def size(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def chance(self, p=0.5):
        return self.rng.random() < p

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def constant(self, *shape):
        return nn.Variable.from_numpy_array(self.rng.uniform(-1, 1, shape))

    def parameter(self, *shape):
        self.parameters.append(self.constant(*shape).apply(need_grad=True))
        return self.parameters[-1]

    def weigh(self, y):
        return F.sum(F.tanh(y) * self.constant(*y.shape))

    def linear(self, x, width, transposed, bias):
        depth = x.shape[-1]
        y = x @ (self.parameter(width, depth).T if transposed else self.parameter(depth, width))
        return y + self.parameter(width) if bias else y


def sliced(draw):
    """Slices that tile an axis, interleave, overlap or run backwards, and slices of those."""
    x = draw.parameter(*(draw.size(2, 7) for _ in range(draw.size(1, 3))))
    x = F.sin(x) if draw.chance() else x
    values = [x]
    for _ in range(draw.size(1, 3)):
        source = draw.choice(*values)
        axis = draw.size(0, source.ndim - 1)
        cut, step = draw.size(0, source.shape[axis]), draw.size(2, 3)
        parts = draw.choice(
            [slice(cut), slice(cut, None)],
            [slice(start, None, step) for start in range(step)],
            [slice(cut + 1), slice(cut, None), slice(None, None, -step)],
            [slice(i, i + 1) for i in range(source.shape[axis])][::-1],
        )
        values += [y for part in parts if (y := source[(slice(None),) * axis + (part,)]).size]
    used = [y for y in values[1:] if draw.chance(0.85)] + values[: draw.size(0, 1)] or values
    return sum(draw.weigh(F.transpose(y, draw.rng.permutation(y.ndim))) for y in used)


def nested(draw):
    """A concatenation of views of concatenations."""
    rows, columns = 2 * draw.size(1, 3), draw.size(1, 4)

    def joined():
        axis = draw.size(0, 1)
        cut = draw.size(0, (rows, columns)[axis])
        x = draw.parameter(rows, columns)
        halves = (x[:cut], x[cut:]) if axis == 0 else (x[:, :cut], x[:, cut:])
        y = F.concatenate(*map(F.sin, halves[::-1]), axis=axis)
        view = draw.choice(lambda: y, lambda: y[::-1], lambda: y.T, lambda: y.reshape(2, -1).T)
        return view().reshape(rows, columns)

    return draw.weigh(F.concatenate(joined(), joined(), axis=draw.size(0, 1)))


def with_siblings(draw):
    x = draw.parameter(*draw.choice((6,), (2, 3)), draw.size(1, 5))
    x = F.tanh(x) if draw.chance(0.7) else x
    transposed, bias, uniform = draw.chance(), draw.chance(), draw.chance(0.7)
    ys = [
        draw.linear(x, draw.size(1, 4), transposed, bias if uniform else draw.chance())
        for _ in range(draw.size(2, 4))
    ]
    if draw.chance(0.3):  # One sibling's gradient waits for another's.
        ys[1] = ys[1] * F.sum(ys[0], -1, keepdims=True)
    if draw.chance(0.3):  # A weight that is read twice.
        w = draw.parameter(x.shape[-1], x.shape[-1])
        ys += [x @ w, F.sin(x @ w) @ w]
    return sum(map(draw.weigh, ys + [x] * draw.size(0, 1)))


def classifier(draw, loss=None):
    batch, classes = draw.choice((23,), (4, 6), (1, 31), (3, 3, 3)), draw.size(2, 9)
    table = draw.parameter(classes, draw.size(1, 3))
    x = F.tanh(draw.parameter(*batch, table.shape[1]))
    x = x + F.embed(nn.Variable.from_numpy_array(draw.rng.integers(0, classes, batch)), table)
    logits = x @ table.T if draw.chance() else draw.linear(x, classes, False, draw.chance())
    logits = F.tanh(logits / 3) * 3 if draw.chance(0.3) else logits
    labels = nn.Variable.from_numpy_array(draw.rng.integers(-1, classes, batch))
    losses = F.softmax_cross_entropy(logits, labels, label_smoothing=draw.choice(0, 0.1))
    draw.logits, draw.losses = logits, losses
    ways = (
        lambda: F.mean(losses),
        lambda: F.sum(losses * draw.constant(*batch)) / 7,
        lambda: -F.mean(F.log_softmax(logits) * draw.constant(*batch, classes)),
        lambda: F.mean(losses) + F.mean(F.max(logits, -1)),
        lambda: F.log(F.mean(losses) + 1),
    )
    return (draw.choice(*ways) if loss is None else ways[loss])()


def patches(draw):
    kernel = draw.choice((32,), (4, 8), (2, 4), (2, 2, 2))
    channels, channel_last = draw.choice(4, 5, 8), draw.chance()
    sizes = [k * draw.size(1, 3) + draw.size(0, k - 1) for k in kernel]
    shapes = [(draw.size(1, 3), channels, *sizes), (draw.size(1, 5), channels, *kernel)]
    x, w = (
        draw.parameter(*((n, *rest, c) if channel_last else (n, c, *rest)))
        for n, c, *rest in shapes
    )
    b = draw.parameter(w.shape[0])
    return draw.weigh(F.convolution(x, w / 4, b, stride=kernel, channel_last=channel_last))


def results(model, seed, context, second_order, planned):
    draw = Draw(seed)
    with nn.context_scope(context):
        loss = model(draw)
        if second_order:
            loss = loss + sum(F.sum(g * g) for g in nn.grad(loss, draw.parameters))
    if planned:
        nn.compile(loss, backward=True)()
    else:
        for w in draw.parameters:
            w.grad.zero()
        loss.forward(function_pre_hook=lambda node: None)
        loss.backward(function_pre_hook=lambda node: None)
    return [np.array(loss.d), *(np.array(w.g) for w in draw.parameters)]


def check(model, seed, extension, type_config="double", tolerance=1e-10, **options):
    second_order = seed % 4 == 3
    context = get_extension_context(extension, type_config=type_config, **options)
    reference = get_extension_context("numpy", type_config="double")
    have = results(model, seed, context, second_order, planned=True)
    want = results(model, seed, reference, second_order, planned=False)
    for actual, expected in zip(have, want, strict=True):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("seed", seeds(4, 100))
@pytest.mark.parametrize("model", [sliced, nested, with_siblings, classifier])
def test_results_stay(model, seed, small_thresholds, uncompiled_cpu):
    check(model, seed, "cpu")


@pytest.mark.parametrize("seed", seeds(0, 6))
@pytest.mark.parametrize("model", [sliced, nested, with_siblings, classifier, patches])
def test_results_stay_in_bfloat16(model, seed, small_thresholds, backend):
    check(model, 4 * seed, backend.extension, "bfloat16", 0.1, fallback=False)


@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize("model", [with_siblings, classifier, patches])
def test_results_stay_in_native_kernels(model, seed, small_thresholds, backend):
    check(model, seed, backend.extension, fallback=False)


@pytest.mark.parametrize("seed", seeds(1, 24))
@pytest.mark.parametrize("model", [with_siblings, classifier])
def test_training_takes_the_same_course(model, seed, small_thresholds, uncompiled_cpu):
    options = [{"loss_scale": "dynamic"}, {"accumulate": 2, "clip_norm": 0.5}, {}][seed % 3]

    def trained(skip):
        draw, solver = Draw(seed), S.Momentum(0.1)
        with nn.recompute(seed % 4 == 1):
            loss = model(draw)
        solver.set_parameters({str(i): w for i, w in enumerate(draw.parameters)})
        step = nn.compile(loss, solver=solver, skip=skip, **options)
        for _ in range(4):
            step()
        return [np.array(v.d) for v in (loss, *draw.parameters)]

    for have, want in zip(trained(()), trained(["blocks", "siblings"]), strict=True):
        assert_close(have, want, 1e-4)


@pytest.mark.slow
def test_blocks_of_long_rows(small_thresholds, monkeypatch, backend):
    def model(draw):
        labels = nn.Variable.from_numpy_array(draw.rng.integers(0, 17000, 300))
        logits = draw.parameter(300, 8) @ draw.parameter(17000, 8).T
        return F.sum(F.softmax_cross_entropy(logits, labels))

    monkeypatch.setattr(blocks, "_FEWEST_ROWS", 130)
    check(model, 0, backend.extension, "bfloat16", 0.03, fallback=False)


def training(loss, **options):
    return uncompiled_stages(nn.compile(loss, backward=True, **options))


def products(stages):
    return [stage for stage in stages if isinstance(stage.function, Product)]


def bytes_written(stages):
    return sum(ref.size * ref.buffer.dtype.itemsize for stage in stages for ref in stage.outputs)


def weight(*shape):
    return nn.Variable(shape, need_grad=True)


def test_the_gradients_of_slices_are_written_once(planning_for_a_gpu):
    x = weight(50, 64)
    loss = sum(F.sum(F.sin(x[i] * i)) for i in range(50))
    once, padded = (bytes_written(training(loss, skip=skip)) for skip in ((), ["slices"]))
    assert once < 2 * 4 * x.size and padded > 50 * 2 * x.size


def test_rotating_slices_of_one_product_copies_nothing(planning_for_a_gpu):
    def rotated(x):
        a, b = x[..., :4], x[..., 4:]
        return F.concatenate(a * cos - b * sin, b * cos + a * sin)

    cos, sin = nn.Variable((16, 1, 4)), nn.Variable((16, 1, 4))
    packed = nn.Variable((16, 32)) @ weight(32, 48)
    q, k = (rotated(packed[:, i : i + 24].reshape(16, 3, 8)) for i in (0, 24))
    stages = training(F.sum(F.sin(q.reshape(16, 24).T @ k.reshape(16, 24))))
    kernels = [k for s in stages if isinstance(s.function, KernelCall) for k in s.function.kernels]
    copies = [k for k in kernels if all(e.op == "argument" for e in k.results)]
    assert all(k.loads[0].dtype != k.stores[0].dtype for k in copies)


def test_the_gradient_of_a_transposed_weight_lies_as_the_weight_does(planning_for_a_gpu):
    w = weight(96, 32)
    (gradient,) = products(training(F.sum(F.sin(nn.Variable((16, 32)) @ w.T))))[1:]
    assert gradient.outputs[0].shape == w.shape and gradient.outputs[0].buffer.slot is not None


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "widths", "count"), [(4096, (64, 16, 16), 3), (4096, (256, 256), 6), (64, (64, 64), 6)]
)
def test_siblings_merge_where_they_are_tall_and_narrow(
    planning_for_a_gpu, rows, widths, count, transposed
):
    x = F.tanh(weight(2, rows // 2, 64))
    ys = (x @ (weight(n, 64).T if transposed else weight(64, n)) + weight(n) for n in widths)
    loss = sum(F.sum(F.sin(y * (i + 2))) for i, y in enumerate(ys))
    assert len(products(training(loss))) == count
    assert len(products(training(loss, skip=["siblings"]))) == 3 * len(widths)


def test_a_gated_pair_merges_however_wide_it_is(planning_for_a_gpu):
    x = F.tanh(weight(2, 1024, 64))
    gate, up = (x @ weight(64, 512) + weight(512) for _ in range(2))
    planned = training(F.sum(F.swish(gate) * up, axis=(0, 1)) @ weight(512))
    assert (
        sum(2048 * 64 in [ref.size for ref in s.inputs + s.outputs] for s in products(planned)) == 3
    )


def language_model():
    x, table = weight(16, 1024, 256), weight(32768, 256)
    logits = F.tanh(x) @ table.T
    return logits, F.mean(F.softmax_cross_entropy(logits, nn.Variable((16, 1024))))


def test_logits_are_never_all_held(planning_for_a_gpu):
    logits, loss = language_model()

    def arena(stages):
        return sum(allocate(stages, reuse=True).sizes.values()) / (2 * logits.size)

    assert arena(training(loss)) < 0.5 < 1 < arena(training(loss, skip=["blocks"]))
    assert arena(uncompiled_stages(nn.compile(loss))) < 0.5
    assert bytes_written(products(training(loss))) < 1.1 * 2 * logits.size  # Nothing is redone.


@pytest.mark.parametrize("seed", range(3))
def test_logits_and_losses_that_are_asked_for_stay_readable(seed, small_thresholds, uncompiled_cpu):
    draw = Draw(seed)
    loss = classifier(draw, loss=0)
    loss.forward()
    logits, losses = np.array(draw.logits.d), np.array(draw.losses.d)
    in_blocks = nn.compile([loss, draw.losses], backward=True)
    assert len(products(uncompiled_stages(in_blocks))) > 3
    in_blocks()
    assert_close(draw.losses.d, losses, 1e-5)
    draw.logits.persistent = True
    whole = nn.compile(loss, backward=True)
    whole()
    assert_close(draw.logits.d, logits, 1e-5)
    assert len(products(uncompiled_stages(whole))) == 3


def test_a_label_out_of_range_is_reported_from_any_block(small_thresholds, uncompiled_cpu):
    labels = nn.Variable.from_numpy_array(np.arange(40) // 13)
    loss = F.mean(F.softmax_cross_entropy(weight(40, 2) @ weight(2, 3), labels))
    step = nn.compile(loss, backward=True)
    assert len(products(uncompiled_stages(step))) > 3
    with pytest.raises(ValueError, match="label 3"):
        step()


@pytest.mark.parametrize(("channels", "names"), [(3, {"MatMul"}), (64, set())])
def test_patches_of_an_image_are_multiplied(planning_for_a_gpu, channels, names):
    y = F.convolution(weight(8, channels, 32, 32), weight(16, channels, 4, 4), stride=(4, 4))
    assert set(function_names(products(training(F.sum(F.sin(y)))))) == names
    assert not products(training(F.sum(F.sin(y)), skip=["patches"]))
