"""A family's further shapes run no pass, and get what their own plans would give."""

import dataclasses
import gc
import itertools
import tracemalloc

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.cuda.attention_kernels import SweepCuda
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.composite import Composite
from nnlayers.graph.spec import Spec
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.runtime import family_plan, plans
from tests.cases import CASES
from tests.plan.test_families import MOVES, WIDTH, Tagger, tokens
from tests.support.case import Ints
from tests.support.emulator import CollectingGpu, standing_in
from tests.support.variables import leaf


@pytest.fixture
def passes(monkeypatch):
    """Grows whenever the passes run, on Symbols or not."""
    runs = []
    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    for module in plans, family_plan:

        def noting(*arguments, run=module.run_passes, **options):
            runs.append(None)
            return run(*arguments, **options)

        monkeypatch.setattr(module, "run_passes", noting)
    return runs


@pytest.fixture
def alone(monkeypatch):
    """Calls a function with no replay, and with no plan that one has made."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(plans, "_replayed", lambda *_: None)
            patch.setattr(plans, "_plans", plans.Recent(8))
            return function(*arguments)

    return call


@pytest.mark.parametrize("style", ["compiled", "loop", "auto_forward"])
def test_new_lengths_need_no_plan(style, passes, alone):
    def train():
        model, counts = Tagger(), []
        compiled = nn.compile(model, solver=model.solver)
        for length in 44, 50, 61, 35, 90, 47:
            if style == "compiled":
                compiled(tokens(length))
            else:
                model.loop(tokens(length), eager=style == "auto_forward")
            counts.append(len(passes))
        return counts, model.w.d.tolist()

    counts, weights = train()
    assert counts[0] < counts[1] == counts[-1]
    assert weights == alone(train)[1]


def test_python_may_compute_with_the_shape(passes):
    @nn.compile
    def step(x):
        rows = x.shape[0]
        ramp = nn.Variable.from_numpy_array(np.arange(rows, dtype=np.float32))
        return F.sum(x[: rows // 2]) / rows**0.5 + F.sum(x * ramp) - 0.25 * rows

    for rows in 20, 30, 41, 28, 33, 4, 3, 2, 1, 52:
        x = np.linspace(1, 2, rows, dtype=np.float32)
        expected = x[: rows // 2].sum() / rows**0.5 + x @ np.arange(rows) - 0.25 * rows
        assert step(x).item() == pytest.approx(expected, 1e-5)
        assert rows < 28 or rows == 52 or len(passes) == 2


class RunningWeights(nn.Function):
    """It reads its size in ways that no replay can follow."""

    def setup(self, inputs):
        self.weights = np.arange(inputs[0].size) % (3 if inputs[0].size > 12 else 2)
        return (Spec((len(range(0, inputs[0].size, 5)),), inputs[0].dtype),)

    def forward(self, inputs, outputs):
        outputs[0][...] = (inputs[0] * self.weights)[::5]


def test_a_function_that_needs_its_size_gets_it():
    step = nn.compile(lambda x: RunningWeights()(x) + 1)
    for size in 11, 12, 13, 21, 12, 14, 30, 9, 13:
        expected = (np.arange(size) % (3 if size > 12 else 2))[::5] + 1
        assert step(np.ones(size, np.float32)).d.tolist() == expected.tolist()


def count_of(rows, total):
    return rows if type(rows) is int else int(rows * total)


class ZeroRows(nn.Function):
    """It takes a count or a fraction."""

    def __init__(self, rows):
        self.rows = rows

    def setup(self, inputs):
        self.count = count_of(self.rows, inputs[0].size)
        return inputs

    def forward(self, inputs, outputs):
        outputs[0][...] = inputs[0] * (np.arange(inputs[0].size) >= self.count)


class Masked(nn.Composite):
    def expand(self, inputs):
        return (ZeroRows(inputs[0].size // 2)(inputs[0]),)


@pytest.mark.parametrize("layer", [lambda x: ZeroRows(x.size // 2)(x), Masked()])
def test_a_function_that_asks_for_a_number_s_type_gets_it(layer):
    step = nn.compile(lambda x: layer(x))
    for size in 10, 12, 16:
        assert step(np.ones(size, np.float32)).d.sum() == size // 2


def test_the_update_follows_shapes_that_the_graph_does_not_show(alone):
    def train():
        weights = {str(n): leaf(np.sin(np.arange(24) ** 2).reshape(n, -1)) for n in (2, 3, 4)}
        flat = {k: w.reshape((24,), unlink=True).apply(need_grad=True) for k, w in weights.items()}
        solver = S.Muon(0.1, steps=1)
        solver.set_parameters(weights)
        step = nn.compile(lambda x, name: F.sum(F.sin(x * flat[name])), solver=solver)
        for rows, name in enumerate(weights, 5):
            step(np.ones((rows, 24), np.float32), name)
        return [w.d.tolist() for w in weights.values()]

    assert train() == alone(train)


class Shifted(nn.Function):
    """Its gradient makes an array of its input's size."""

    def setup(self, inputs):
        return inputs

    def forward(self, inputs, outputs):
        outputs[0][...] = inputs[0] + 1

    def backward(self, grads, inputs, outputs):
        return (grads[0] * 3 + nn.Variable(inputs[0].shape),)


def test_a_gradient_may_make_arrays():
    for size in 11, 14, 9, 14:
        x = leaf(np.ones(size, np.float32))
        nn.compile(F.sum(Shifted()(x)), backward=True)()
        assert x.g.tolist() == [3] * size


def test_a_shape_that_no_longer_fits_raises_as_usual():
    step = nn.compile(lambda x: F.sum(F.reshape(x, (-1, 4)), axis=0))
    for size in 8, 20, 28:
        assert step(np.ones(size, np.float32)).d.tolist() == [size // 4] * 4
    with pytest.raises(ValueError, match=r"x of shape \(30,\) cannot take shape"):
        step(np.ones(30, np.float32))

    x = nn.Variable((36,))
    y = F.sum(F.reshape(x, (-1, 4)), axis=0)
    x.reset_shape((40,), force=True)
    with pytest.raises(ValueError, match="build the graph again"):
        nn.compile(y)()


def test_a_small_shape_runs_after_one_that_found_no_memory(monkeypatch):
    step = nn.compile(lambda x: F.sum(F.cumsum(F.exp(x), axis=0) @ x.T))
    for rows in 8, 20:
        step(np.zeros((rows, 3), np.float32))
    memory = nn.get_current_context().memory

    def allocate(size, dtype, allocate=memory.allocate):
        if size * dtype.itemsize > 12_000:
            raise MemoryError
        return allocate(size, dtype)

    monkeypatch.setitem(vars(memory), "allocate", allocate)
    with pytest.raises(MemoryError):
        step(np.zeros((70, 3), np.float32))
    assert step(np.zeros((30, 3), np.float32)).item() == 0


def test_handwritten_cuda_takes_its_sizes_at_launch():
    def sources_after(batch, side):
        x, w = (nn.Variable(s, need_grad=True) for s in ((batch, 4, side, side), (8, 4, 3, 3)))
        y = F.max_pooling(F.convolution(x, w), (2, 2))
        rows = F.reshape(F.transpose(y, (0, 2, 3, 1)), (-1, 8))
        nn.compile(F.sum(F.sort(rows @ leaf(np.ones((8, 8))), axis=0)), backward=True).dump()
        return {source for source in gpu.sources if "LOAD_SIZES" in source}

    with standing_in(CollectingGpu()) as gpu, nn.context_scope(get_extension_context("cuda")):
        first, second, *later = (sources_after(*s) for s in ((5, 21), (7, 19), (6, 23), (9, 17)))
    assert len(second - first) >= 6
    assert later == [second] * 2


def move_results(move, shape):
    rng = np.random.default_rng(shape)
    leaves = [leaf(rng.uniform(-1, 1, (*shape, WIDTH)).astype(np.float32))]

    def weight(*size):
        leaves.append(leaf(rng.uniform(-1, 1, size).astype(np.float32)))
        return leaves[-1]

    nn.seed(0)
    loss = F.mean(F.tanh(move(F.sin(leaves[0]), leaves[0], weight)))
    nn.compile(loss, backward=True)()
    return [loss.d, *(x.g for x in leaves)]


@pytest.mark.slow
@pytest.mark.parametrize("move", range(len(MOVES)))
def test_a_replay_on_the_cpu_has_the_bits_of_a_plan_of_its_own(move, alone, monkeypatch):
    """A run that resumes from a checkpoint compiles its first shape as constants."""
    nn.set_default_context(get_extension_context("cpu"))
    shapes = (6, 100), (5, 70), (7, 151), (3, 83), (11, 190), (2, 9)
    replayed = [move_results(MOVES[move], shape) for shape in shapes]
    for shape, have in zip(shapes, replayed, strict=True):
        monkeypatch.setattr(plans, "_families", plans.Recent(8))
        np.testing.assert_equal(have, alone(move_results, MOVES[move], shape))


def resized(case, old, new):
    def changed(x):
        if isinstance(x, Ints):
            return dataclasses.replace(x, shape=changed(x.shape))
        return tuple(new if n == old else n for n in x) if isinstance(x, tuple) else x

    return dataclasses.replace(case, inputs=list(map(changed, case.inputs)))


def case_results(case):
    """The values and gradients, or the error."""
    nn.seed(1)
    nn.clear_parameters()
    try:
        leaves = case.variables()
        outputs = case(*leaves)
        terms = [F.sum(F.sin(y)) for y in outputs if y.need_grad and case.order]
        nn.compile([*([sum(terms)] if terms else []), *outputs], backward=bool(terms))()
    except (ValueError, IndexError, np.linalg.LinAlgError) as error:
        return repr(error)
    return [y.d for y in outputs] + [x.g for x in leaves if x is not None and x.need_grad]


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in CASES if tuple in map(type, c.inputs)], ids=str)
def test_every_case_at_other_sizes(case, alone):
    shape = next(x for x in case.inputs if isinstance(x, tuple))
    for old in shape[:1] + shape[-1:]:
        for new in 19, 23, 29, 32, 2:
            other = resized(case, old, new)
            np.testing.assert_equal(case_results(other), alone(case_results, other))


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in CASES if tuple in map(type, c.inputs)], ids=str)
def test_a_node_at_other_sizes_is_as_its_expansion_gives_it(case):
    shape = next(x for x in case.inputs if isinstance(x, tuple))
    for old, new in itertools.product(shape[:1] + shape[-1:], (19, 23, 29, 32, 38, 2, 3, 4, 1, 0)):
        other = resized(case, old, new)
        nn.clear_parameters()
        try:
            outputs = other(*other.variables())
        except (ValueError, IndexError, np.linalg.LinAlgError):
            continue
        for node in ordered_nodes(outputs):
            if getattr(f := node.function, "_replays_trace", False):
                specs = node._prepared._inputs if node._prepared else node.inputs
                results = tuple(Spec(y.shape, y.dtype) for y in node.outputs)
                have = results, f._writes, f._state, f._usage, f._expansion_is_pure, f._checks
                assert have == f._trace(specs)


def test_an_operation_is_not_expanded_for_each_new_shape(monkeypatch):
    def noting(function, inputs, trace=Composite._trace):
        traced.append(inputs[0].shape)
        return trace(function, inputs)

    traced, w = [], nn.Variable((7, 5))
    monkeypatch.setattr(Composite, "_trace", noting)
    for rows in range(300, 320):
        assert F.affine(nn.Variable((rows, 7)), w).shape == (rows, 5)
    assert len(traced) <= 4
    with pytest.raises(ValueError, match=r"affine: .*\(321, 6\)"):
        F.affine(nn.Variable((321, 6)), w)


def test_a_users_expansion_builds_its_node_on_plain_sizes():
    class Doubled(nn.Composite):
        def expand(self, inputs):
            kinds.add(type(inputs[0].shape[0]))
            return (inputs[0] * 2,)

    kinds = set()
    for rows in range(10, 20):
        Doubled()(nn.Variable((rows,)))
    assert kinds == {int}


def test_attention_on_a_gpu_is_not_set_up_for_each_new_length(monkeypatch):
    def launches_at(length):
        q, k, v = (nn.Variable((2, 4, length, 64), need_grad=True) for _ in range(3))
        y = F.scaled_dot_product_attention(q, k, v, causal=True)
        functions = (stage.function for stage in nn.compile(F.sum(y), backward=True)._plan().stages)
        return [f for f in functions if isinstance(f, SweepCuda)]

    def noting(function, inputs, setup=SweepCuda.setup):
        setups.append(None)
        return setup(function, inputs)

    setups, context = [], nn.Context(["cuda:tf32"])
    monkeypatch.setattr(SweepCuda, "setup", noting)
    with standing_in(CollectingGpu()), nn.context_scope(context):
        launches_at(70), launches_at(101)
        setups.clear()
        replayed = launches_at(133)
        assert not setups
        monkeypatch.setattr(plans, "_replayed", lambda *_: None)
        monkeypatch.setattr(plans, "_plans", plans.Recent(8))
        own = launches_at(133)
    have, want = ([(f.kernel.source, f.kernel.grid, f._words) for f in x] for x in (replayed, own))
    assert len(have) == 3
    assert have == want


@pytest.mark.slow
def test_many_lengths_hold_no_more_than_a_few():
    def held_after(lengths):
        for length in lengths:
            step(tokens(length))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    model = Tagger()
    step = nn.compile(model, solver=model.solver)
    held_after([2600, 2599])
    tracemalloc.start()
    try:
        held = [held_after(range(start, start + 50)) for start in range(100, 2500, 50)]
    finally:
        tracemalloc.stop()
    # Some caches fill up and are emptied in turn, which they do within each half.
    assert max(held[24:]) < 1.2 * max(held[:24])


def attention_at(batch, length):
    shapes = [(batch, 4, length, 64)] * 3
    return shapes, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, causal=True)


def convolutions_at(batch, length):
    def layers(x, first, second):
        y = F.max_pooling(F.convolution(x, first, pad=(3, 3), stride=(2, 2)), (2, 2))
        return F.convolution(F.tanh(y / 8), second, pad=(1, 1), group=2)

    return [(batch, 3, length, length + 9), (64, 3, 7, 7), (64, 32, 3, 3)], layers


@pytest.mark.parametrize("problem", [attention_at, convolutions_at])
def test_the_libraries_at_several_shapes(problem, cudnn):
    def results(context, shapes, layers):
        rng = np.random.default_rng(0)
        leaves = [leaf(np.float32(rng.integers(-8, 9, shape) / 8)) for shape in shapes]
        with nn.context_scope(context):
            y = layers(*leaves)
            nn.compile([F.sum(y * y) / 1000, y], backward=True)()
        return [np.float64(x) for x in (y.d, *(x.g for x in leaves))]

    for size in (8, 100), (6, 77), (7, 131), (5, 96):
        have = results(cudnn.replace(type_config="half"), *problem(*size))
        want = results(get_extension_context("numpy"), *problem(*size))
        for a, b in zip(have, want, strict=True):
            assert np.linalg.norm(a - b) < 0.03 * np.linalg.norm(b), size
