"""What the shapes of a family share between their runs, and the changes that must end that."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.cuda.generated import KernelCallCuda
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.spec import Spec
from nnlayers.graph.stencil import Stencil
from nnlayers.ir.symbols import Recording
from nnlayers.plan.numbering import NumberedUpdate
from nnlayers.runtime import frame
from nnlayers.runtime.frame import Frame
from tests.plan.test_families import Tagger, tokens
from tests.support.emulator import CollectingGpu, standing_in
from tests.support.variables import leaf


def calls_of(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args), method(*args))[1])
    return calls


def ramp(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


@pytest.mark.parametrize("style", ["compiled", "auto_forward"])
def test_a_shape_that_fits_builds_no_stage_and_walks_no_update(style, monkeypatch):
    def train(length):
        step(tokens(length)) if style == "compiled" else model.loop(tokens(length), eager=True)

    model = Tagger()
    step = nn.compile(model, solver=model.solver)
    for length in 44, 90, 50:
        train(length)
    built = calls_of(monkeypatch, Frame, "stages")
    walked = calls_of(monkeypatch, NumberedUpdate, "__init__")
    for length in 61, 35, 47:
        train(length)
    assert not built and not walked
    train(120)
    assert built


def test_offsets_follow_the_shape_while_the_buffers_stay(context, monkeypatch):
    @nn.compile
    def step(x):
        rows = x.shape[0]
        y = F.cumsum(F.concatenate(F.exp(x), x * 2, axis=0), axis=0)
        return F.cumsum(y[rows - 9 : rows + 5], axis=1)

    placed = calls_of(monkeypatch, Frame, "_placed")
    for rows in 21, 43, 25, 37, 15, 9, 10:  # The slice starts at 0 for 9 rows.
        x = ramp(rows, 3)
        y = np.concatenate([np.exp(x), x * 2]).cumsum(0)
        np.testing.assert_allclose(step(x).d, y[rows - 9 : rows + 5].cumsum(1), 1e-5, 1e-5)
        assert rows < 21 or len(placed) <= 1
    assert placed


@pytest.mark.parametrize("guesses", ["well", "too much"])
def test_growing_shapes_take_the_spare_room_of_their_arena_and_no_more(guesses, monkeypatch):
    if guesses == "too much":
        monkeypatch.setattr(frame, "_SHARES", (3,))
    step = nn.compile(lambda x: F.sum(F.cumsum(F.exp(x), axis=0) @ x.T, axis=1))
    for rows in 200, 20:  # The first shape has a plan of its own, in the same arena.
        step(ramp(rows, 3))
    blocks, placed = dict(step._maker._arena.blocks), calls_of(monkeypatch, Frame, "_placed")
    lengths = range(21, 200, 3)
    for rows in lengths:
        x = ramp(rows, 3)
        np.testing.assert_allclose(step(x).d, (np.exp(x).cumsum(0) @ x.T).sum(1), 1e-3, 1e-2)
    assert placed and (len(placed) < len(lengths) // 2) == (guesses == "well")
    assert all(step._maker._arena.blocks[memory] is block for memory, block in blocks.items())


def test_a_growing_buffer_on_top_of_a_fixed_one_takes_no_neighbour_s_room():
    nn.set_default_context(get_extension_context("numpy"))
    w = leaf(ramp(720))

    @nn.compile
    def step(x):
        fixed, neighbour = F.sort(w), F.sort(-w)
        on_top = F.exp(F.reshape(fixed, (x.shape[0], -1)))  # Both of its sizes vary.
        later = F.tile(F.sort(F.reshape(on_top, (-1,))), (3,))
        return F.sort(F.sort(later))[::3] * neighbour, F.sum(F.sort(F.sort(x)))

    want = np.sort(np.exp(w.d)) * np.sort(-w.d)
    for rows in 360, 4, 6, 8, 10, 12, 24, 36:
        np.testing.assert_allclose(step(ramp(rows, 500))[0].d, want, 1e-5, 1e-6)


def test_a_kept_plan_does_not_bring_the_room_of_another_step_s_arena():
    def total(x, version):
        return F.sum(F.sort(F.sort(x) * 2))

    first, second, x = nn.compile(total), nn.compile(total), ramp(7, 8)
    for rows, version in (5, "a"), (10_000, "a"), (7, "a"), (7, "b"):  # The last one is kept.
        first(ramp(rows, 8), version)
    np.testing.assert_allclose(second(x, "a").d, 2 * x.sum(), 1e-4)
    assert 0 < sum(block.size for block in second._maker._arena.blocks.values()) < 20 * x.nbytes


class Reversed(nn.Function):
    def setup(self, inputs):
        return inputs


class ReversedCpu(Reversed, extension="cpu"):
    """Shorter arrays want more scratch, and those of odd sizes a second piece."""

    def setup(self, inputs):
        size = int(inputs[0].size)
        return *inputs, *[Spec((40_000 // size,), np.float32)] * (1 + size % 2)

    def forward(self, inputs, outputs):
        y, *scratch = outputs
        assert [x.size for x in scratch] == [40_000 // y.size] * (1 + y.size % 2)
        y[...] = inputs[0][::-1]
        for x in scratch:
            x[...] = np.nan


def test_scratch_that_changes_gets_its_room():
    nn.set_default_context(get_extension_context("cpu"))
    step = nn.compile(lambda x: Reversed()(Reversed()(x) * x) + x)
    for size in 90, 100, 80, 20, 21, 60, 13, 98:
        x = ramp(size)
        np.testing.assert_allclose(step(x).d, x * x[::-1] + x, 1e-5, 1e-6)


def test_stages_that_may_run_side_by_side_have_their_own_counters():
    with standing_in(CollectingGpu()) as gpu, nn.context_scope(get_extension_context("cuda")):
        step = nn.compile(lambda x: F.sum(F.sort(x * F.sum(F.sort(x * F.sum(F.sort(x)))))))
        for rows in 3000, 4000, 3500:
            plan = step.trace(np.zeros((rows, 64), np.float32))._plan()
        in_turn, recorded = (
            [
                gpu.address(f._counters)
                for f in plan.program.functions(in_turn)
                if isinstance(f, KernelCallCuda) and f._first_counters
            ]
            for in_turn in (True, False)
        )
    assert plan.is_replayed
    assert len(set(in_turn)) < len(in_turn) == len(set(recorded))


def test_a_new_shape_updates_the_array_that_a_parameter_has_now():
    w, solver = leaf(np.zeros(3, np.float32)), S.Sgd(1)
    solver.set_parameters({"w": w})
    step = nn.compile(lambda x: F.sum(x * w), solver=solver)
    for rows in 4, 9, 5:
        step(np.ones((rows, 3), np.float32))
    old, w.data = w.data, nn.NdArray.from_numpy_array(np.ones(3, np.float32))
    step(np.ones((7, 3), np.float32))
    assert (old.data.tolist(), w.d.tolist()) == ([-18] * 3, [-6] * 3)


def test_a_new_shape_takes_the_array_that_a_solver_s_state_has_now():
    w, solver = leaf(np.zeros(1, np.float32)), S.Momentum(1, 0.5)
    solver.set_parameters({"w": w})
    step = nn.compile(lambda x: F.sum(x * w), solver=solver)
    for rows in 4, 9, 5:
        step(np.zeros((rows, 1), np.float32))
    momentum = solver.get_states()["w"].pstate["m"]
    momentum.data = nn.NdArray.from_numpy_array(np.full(1, 8, np.float32))
    step(np.zeros((7, 1), np.float32))
    assert (momentum.d.tolist(), w.d.tolist()) == ([4], [-4])


def test_a_leaf_may_be_unfrozen_before_a_step_first_runs():
    a, b = (leaf(np.ones(2, np.float32)) for _ in range(2))
    solver, b.need_grad = S.Sgd(1), False
    solver.set_parameters({"a": a, "b": b})
    step = nn.compile(F.sum(a * b * 2), solver=solver)
    b.need_grad = True
    step()
    assert a.d.tolist() == b.d.tolist() == [-1, -1]


def test_a_formula_is_not_set_up_for_each_new_shape(monkeypatch):
    def product(rows, other, dtype=np.float32):
        a, b = (nn.Variable.from_numpy_array(np.ones(s, dtype)) for s in ((rows, 5), other))
        return a * b

    setups = calls_of(monkeypatch, Elementwise, "setup")
    for rows in range(400, 420):
        assert product(rows, (rows, 5)).shape == (rows, 5)
    assert len(setups) <= 5
    assert product(1, (421, 5)).shape == (421, 5)
    assert product(0, (1, 5)).shape == (0, 5)
    assert product(422, (422, 5), np.int64).dtype == product(3, (3, 5), np.int64).dtype
    with pytest.raises(ValueError, match=r"\(423, 5\) and \(424, 5\) do not broadcast"):
        product(423, (424, 5))


def test_a_stencil_makes_equal_tuples_once_and_lists_apart():
    recording = Recording()
    with recording.active():
        n = recording.variable(5, [7])
        stencil = Stencil([(n, 300), (n, 300), (n, 300.0), ([n],), ([n],)])
    first, same, real, one, other = stencil.fill([9])
    assert first is same and first == (9, 300) and type(real[1]) is float
    assert one == other == ([9],) and one[0] is not other[0]
