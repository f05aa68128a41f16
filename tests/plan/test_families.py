"""The plans of one graph at several shapes share their kernels, and compute the same."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.cpu import library
from nnlayers.cpu import recurrences as cpu_recurrences
from nnlayers.cuda import compiler
from nnlayers.cuda import recurrences as cuda_recurrences
from nnlayers.ext_utils import get_extension_context
from nnlayers.ir.sizes import Size, lifted
from nnlayers.plan import family
from nnlayers.runtime import plans, runner, warm_up
from tests.cases.recurrences import GATED, SELECTIVE_SCAN
from tests.support.case import assert_close
from tests.support.emulator import CollectingGpu, standing_in
from tests.support.variables import leaf

WIDTH = 8


@pytest.fixture
def units(monkeypatch):
    """The CPU's kernels that plans have asked for, whether or not the cache had them."""
    nn.set_default_context(get_extension_context("cpu"))
    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    seen, load = set(), library.load
    monkeypatch.setattr(library, "load", lambda wanted: (seen.update(wanted), load(wanted)))
    return seen


class Tagger:
    """Lookups, a product with an epilogue, rows and columns to reduce, and a mean."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.table, self.w, self.b = (leaf(rng.normal(size=s)) for s in ((9, 16), (16, 16), (16,)))
        self.solver = S.Sgd(0.1)
        self.solver.set_parameters({"table": self.table, "w": self.w, "b": self.b})

    def __call__(self, tokens):
        hidden = F.tanh(F.affine(F.embed(tokens, self.table), self.w, self.b, base_axis=2))
        return F.mean(F.softmax(hidden, axis=1) * hidden)

    def loop(self, tokens, eager=False):
        with nn.auto_forward(eager):
            loss = self(nn.Variable.from_numpy_array(tokens))
        if not eager:
            loss.forward(clear_no_need_grad=True)
        self.solver.zero_grad()
        loss.backward(clear_buffer=True)
        self.solver.update()
        return loss


def tokens(length):
    return np.random.default_rng(length).integers(0, 9, (6, length))


def test_a_size_is_lifted_once_and_arithmetic_keeps_it():
    n = Size(7)
    text, values = lifted(f"{n} {2 * n - 1} {n} {-(-n // 2)} {int(n)}", lambda i, _: f"n{i}")
    assert (text, values) == ("n0 n1 n0 n2 7", [7, 13, 4])


def test_new_lengths_need_no_compiler_and_give_the_same_bits(units, monkeypatch):
    def train():
        model, counts = Tagger(), []
        step = nn.compile(model, solver=model.solver)
        for length in 48, 50, 61, 53:
            step(tokens(length))
            counts.append(len(units))
        return counts, model.w.d.tolist()

    counts, weights = train()
    assert counts[0] < counts[2] == counts[-1]

    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    monkeypatch.setattr(plans, "_member", lambda family, trace: None)
    counts, alone = train()
    assert counts[-2] < counts[-1]
    assert weights == alone


@pytest.mark.parametrize("eager", [False, True])
def test_new_lengths_need_no_compiler_in_a_loop(eager, units, monkeypatch):
    monkeypatch.setattr(runner, "_WARM_ELEMENTS", 0)
    monkeypatch.setattr(warm_up, "_counts", {})
    model, counts = Tagger(), []
    for length in 44, 45, 46, 47, 48, 50, 61, 49, 53:
        model.loop(tokens(length), eager)
        counts.append(len(units))
    assert 0 < counts[6] == counts[-1]


def test_one_shape_is_all_constants_though_its_layers_differ(units):
    def layers(x):
        for width in 40, 24, 56:
            x = F.softmax(F.affine(x, leaf(np.ones((x.shape[1], width)))), axis=0)
        return x

    nn.compile(layers)(np.ones((32, 8), np.float32))
    assert not [u for u in units if "launch_sizes" in u.body or "long n0" in u.body]


def test_a_shape_that_keeps_coming_gets_constants(units, monkeypatch):
    monkeypatch.setattr(family, "_SETTLING_RUNS", 3)
    step = nn.compile(lambda x: F.sum(x * x, axis=0))

    def is_general(rows):
        x = np.ones((rows, 40), np.float32)
        assert step(x).d.tolist() == [rows] * 40
        (stage,) = step.trace(x)._plan().stages
        return any("long n0" in unit.body for unit in stage.function.units())

    assert [is_general(rows) for rows in (30, 31, 31, 31)] == [False, True, False, False]


def test_generated_cuda_is_shared_and_keeps_its_guards():
    pytest.importorskip("cuda.bindings.nvrtc")
    with standing_in(CollectingGpu()) as gpu:
        nn.set_default_context(get_extension_context("cuda"))

        def new_sources(*shape):
            before, x = set(gpu.sources), nn.Variable(shape)
            nn.compile(F.softmax(x, axis=1) * F.mean(x, axis=0, keepdims=True)).dump()
            return gpu.sources - before

        new_sources(4096, 72)
        aligned = new_sources(4100, 80)
        assert aligned
        assert not new_sources(4200, 88)
        odd = new_sources(4200, 81)
        assert not any("load_pack<4>(x" in source for source in odd)
        assert not new_sources(4150, 83) | new_sources(4150, 90)
        huge = new_sources(2**25, 83)
        assert any("using Index = long long" in source for source in huge)
        for source in aligned | odd:
            assert compiler.start_compiling(source, "sm_90").result()


def weight(rng, made, *shape):
    made.append(nn.Variable.from_numpy_array(rng.uniform(-0.5, 0.5, shape), need_grad=True))
    return made[-1]


def _attended(x, other, w):
    return F.scaled_dot_product_attention(*(y[:, None] for y in (x, other, x)), causal=True)[:, 0]


def _convolved(x, other, w):
    y = F.convolution(F.transpose(x, (0, 2, 1)), w(WIDTH, WIDTH, 3), w(WIDTH), pad=(1,))
    return F.transpose(F.max_pooling(y, (3,), (1,), pad=(1,)), (0, 2, 1))


_mixed = nn.loop_nest("y[b, t, d] += a[b, t, s] * x[b, s, d]")
#: Each takes two values of shape (batch, length, WIDTH) and a maker of weights, and gives another.
MOVES = [
    lambda x, other, w: F.tanh(x * other + w(WIDTH)),
    lambda x, other, w: F.relu(F.affine(x, w(WIDTH, WIDTH), w(WIDTH), base_axis=2)) + other,
    lambda x, other, w: x - F.mean(other, axis=(0, 1), keepdims=True),
    lambda x, other, w: x * F.max(other, axis=1, keepdims=True),
    lambda x, other, w: F.softmax(x, axis=0) + F.softmax(other, axis=1),
    lambda x, other, w: F.layer_normalization(x, None, w(1, 1, WIDTH), (0, 1), eps=0.1),
    lambda x, other, w: F.cumsum(x, axis=1) / x.shape[1],
    lambda x, other, w: F.concatenate(x[:, 1:], other[::-1, :1], axis=1),
    lambda x, other, w: F.pad(x, (2, 0, 0, 0))[:, :-2],
    lambda x, other, w: F.reshape(F.transpose(x, (1, 2, 0)), x.shape),
    lambda x, other, w: F.batch_matmul(F.softmax(F.batch_matmul(x, other, transpose_b=True)), x),
    lambda x, other, w: _mixed(F.tanh(F.batch_matmul(x, other, transpose_b=True)), x) / x.shape[1],
    lambda x, other, w: F.dropout(x, 0.25),
    _attended,
    _convolved,
]


def random_graph(seed, shape, moves):
    """The loss and the leaves. The seed alone chooses the functions and the weights."""
    rng, leaves = np.random.default_rng(seed), []
    values = [weight(np.random.default_rng(shape), leaves, *shape, WIDTH)]
    for move in rng.choice(MOVES, moves):
        other = values[rng.integers(len(values))]
        values.append(move(values[-1], other, lambda *size: weight(rng, leaves, *size)))
    return F.mean(F.tanh(values[-1] + values[-2])), leaves


def check_random_graph(seed, extension, shapes, moves):
    for shape in shapes:
        results = []
        for name in extension, "numpy":
            nn.seed(seed)
            with nn.context_scope(get_extension_context(name, type_config="double")):
                loss, leaves = random_graph(seed, shape, moves)
            if name == extension:
                nn.compile(loss, backward=True)()
            else:  # With a hook, nothing is planned.
                loss.forward(function_pre_hook=lambda node: None)
                loss.backward(function_pre_hook=lambda node: None)
            results.append([loss.d, *(x.g for x in leaves)])
        for have, want in zip(*results, strict=True):
            assert_close(have, want, 1e-9)


def test_a_random_graph_at_several_shapes(backend):
    check_random_graph(1, backend.extension, [(3, 10), (4, 13), (1, 9)], moves=3)


def test_an_empty_batch_among_others(backend):
    step = nn.compile(lambda x: F.sum(F.exp(x), axis=0))
    for rows in 3, 4, 0, 1, 5:
        assert step(np.zeros((rows, 6), np.float32)).d.tolist() == [rows] * 6


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 30))
def test_many_random_graphs_at_many_shapes(seed, backend):
    rng = np.random.default_rng(seed)
    shapes = [tuple(rng.integers(2, (12, 150)).tolist()) for _ in range(5)]
    check_random_graph(seed, backend.extension, [*shapes, (1, 16), (4, 1), (8, 64)], moves=6)


def recurrences_at(lengths):
    """The values and gradients of a gated recurrence, a selective scan and CTC, at each length."""
    A = leaf(-np.ones((WIDTH, WIDTH)))

    @nn.compile
    def step(x):
        h = GATED(F.sigmoid(x), SELECTIVE_SCAN(F.sigmoid(x), A, x, x, x))
        return h, *nn.grad(
            F.ctc_loss(h, np.ones((4, 2), int), *[np.full(4, n) for n in (9, 2)]), [A]
        )

    for length in lengths:
        x = np.random.default_rng(length).normal(size=(4, length, WIDTH)).astype(np.float32)
        yield [y.d.copy() for y in step(x)]


@pytest.mark.slow
def test_recurrences_share_their_kernels_among_lengths(backend, monkeypatch):
    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    sources = set()
    for module in cpu_recurrences, cuda_recurrences:
        prepare = module._Steps.prepare

        def noting(self, *arguments, prepare=prepare):
            scratch = prepare(self, *arguments)
            sources.add(self.kernel.unit if backend.extension == "cpu" else self.kernel.source)
            return scratch

        monkeypatch.setattr(module._Steps, "prepare", noting)
    lengths = 70, 75, 91, 84, 101
    actual, counts = zip(*((x, len(sources)) for x in recurrences_at(lengths)), strict=True)
    assert counts[0] < counts[1] == counts[-1]
    with nn.context_scope(get_extension_context("numpy")):
        for have, want in zip(actual, recurrences_at(lengths), strict=True):
            assert_close(have[0], want[0], 1e-4)
            assert_close(have[1], want[1], 1e-3)
