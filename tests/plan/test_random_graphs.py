"""Random training programs give the same results planned as run node by node on the reference."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.memory import HOST
from nnlayers.graph.tape import Tape
from nnlayers.plan.pipeline import OPTIONAL_PASSES
from nnlayers.runtime import habits, lean
from tests.support.case import assert_close

SHAPE = (4, 6, 4)
STEPS = 6
STYLES = ("plain", "seeded", "accumulated", "interleaved", "unlinked")


class Program:
    """Two losses over a shared random graph. Every value has the size of `SHAPE`."""

    def __init__(self, seed, contexts, style):
        nn.seed(seed)
        self.rng, self.style = np.random.default_rng(seed), style
        self.parameters, self.state = [], []
        self.x = nn.Variable(SHAPE)
        self.values = [self.x, self.parameter(SHAPE)]
        if style == "unlinked":
            self.values[0] = self.add_front(contexts[0])
        for _ in range(self.rng.integers(6, 16)):
            with nn.context_scope(self.choose(contexts)), nn.recompute(self.rng.random() < 0.15):
                self.values.append(self.choose(MOVES)(self))
        self.kept = self.choose(self.values[2:]).apply(persistent=True)
        with nn.context_scope(contexts[0]):
            tail = self.values[-1] * self.values[1] + self.values[-2] + self.kept * self.values[0]
            self.loss = F.mean(F.tanh(tail))
            self.other = F.mean(F.dropout(self.parameter(SHAPE) * self.x, 0.5) * self.values[1])
            self.solver = self.choose([S.Momentum, S.Sgd])(0.1)
        self.solver.set_parameters({str(i): w for i, w in enumerate(self.parameters)})

    def add_front(self, context):
        """A graph before this one, which shares only a value and its gradient with it."""
        with nn.context_scope(context):
            self.front = F.tanh(self.x * self.parameter(SHAPE))
        return self.front.get_unlinked_variable()

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def any(self):
        return self.choose(self.values[-4:] if self.rng.random() < 0.7 else self.values)

    def leaf(self, shape, group):
        group.append(nn.Variable.from_numpy_array(self.rng.uniform(0.2, 1, shape), need_grad=False))
        return group[-1]

    def parameter(self, shape):
        return self.leaf(shape, self.parameters).apply(need_grad=True)

    def feed(self):
        self.x.d = self.rng.standard_normal(SHAPE)

    def observe(self):
        return [v.d.copy() for v in (self.loss, self.kept, *self.parameters, *self.state)]


def batch_norm(p):
    shape = (1, SHAPE[1], 1)
    running = p.leaf(shape, p.state), p.leaf(shape, p.state)
    return F.batch_normalization(p.any(), p.parameter(shape), p.parameter(shape), *running, eps=0.1)


def assign(p):
    state = p.leaf(SHAPE, p.state)
    before = state * p.any()
    return F.tanh(before) + F.assign(state, F.tanh(p.any()).apply(need_grad=False)) * state


def unlinked(p):
    source = p.any()
    return source + source.get_unlinked_variable(need_grad=False) * p.any() * 0.3


def reduced(p):
    axes = p.choose([0, 1, 2, (0, 2), (1, 2), None])
    source = p.any()
    return source - p.choose([F.mean, F.max])(source * p.parameter(SHAPE), axes, keepdims=True)


def convolved(p):
    y = F.convolution(p.any(), p.parameter((6, 6, 3)) - 0.6, p.parameter((6,)), pad=(1,))
    return F.max_pooling(y, (3,), (1,), pad=(1,)) if p.rng.random() < 0.5 else F.relu(y)


MOVES = [
    lambda p: p.any() + p.any(),
    lambda p: F.tanh(p.any() * p.any()),
    lambda p: F.relu(p.any() - p.parameter((SHAPE[1], 1))),
    lambda p: F.transpose(p.any(), (2, 1, 0)),
    lambda p: F.reshape(F.transpose(F.reshape(p.any(), (8, 12)), (1, 0)), SHAPE),
    lambda p: F.reshape(F.sigmoid(F.reshape(p.any(), (2, 48))), SHAPE),
    lambda p: F.concatenate(p.any()[:, 2:], F.exp(p.any()[::-1, :2] * 0.1), axis=1),
    lambda p: F.pad(p.any()[:, 1:-1], (1, 1, 0, 0)),
    lambda p: F.stack(*F.split(p.any(), axis=0)[::-1], axis=0),
    lambda p: F.softmax(p.any(), p.choose([0, 1, 2])),
    lambda p: F.layer_normalization(p.any(), None, p.parameter((1, *SHAPE[1:])), eps=0.1),
    lambda p: F.dropout(p.any(), 0.25),
    lambda p: F.affine(p.any(), p.parameter((4, 4)) - 0.6, p.parameter((4,)), base_axis=2),
    batch_norm,
    assign,
    unlinked,
    reduced,
    convolved,
]


def train(program, clear):
    """The loop of a user's script: planned if `clear`, and otherwise node by node."""
    history, style = [], program.style
    hook = {} if clear else {"function_pre_hook": lambda node: None}
    forward, backward = {"clear_no_need_grad": clear, **hook}, {"clear_buffer": clear, **hook}
    for step in range(STEPS):
        program.feed()
        if not (style in ("accumulated", "summed") and step % 2):
            program.solver.zero_grad()
        if style == "unlinked":
            program.front.grad.zero()
            program.front.forward(**forward)
        program.loss.forward(**forward)
        if style == "interleaved":
            program.other.forward(**forward)
        program.loss.g = 0.5 + step
        program.loss.backward(None if style == "seeded" else 1, **backward)
        if style == "interleaved":
            program.other.backward(**backward)
        if style == "unlinked":
            program.front.backward(None, **backward)
        if style != "summed" or step % 2:
            program.solver.update()
        history += program.observe()
    return history


def double(name, **options):
    return get_extension_context(name, type_config="double", **options)


def assert_same(actual, expected):
    for have, want in zip(actual, expected, strict=True):
        assert_close(have, want, 1e-9)


def unplanned(seed, contexts, style):
    return train(Program(seed, [double("numpy")] * len(contexts), style), clear=False)


def check_compiled(seed, contexts, skip=()):
    style, accumulate = ("summed", 2) if seed % 4 == 2 else ("plain", 1)
    program, history = Program(seed, contexts, style), []
    step = nn.compile(program.loss, solver=program.solver, accumulate=accumulate, skip=skip)
    for _ in range(STEPS):
        program.feed()
        step()
        history += program.observe()
    assert_same(history, unplanned(seed, contexts, style))


def check_loop(seed, contexts):
    style = STYLES[seed % len(STYLES)]
    assert_same(train(Program(seed, contexts, style), clear=True), unplanned(seed, contexts, style))


class RebuiltProgram(Program):
    """The same graph under auto_forward at each step, with reads and writes between its calls."""

    def __init__(self, seed, context):
        nn.seed(seed)
        self.seed, self.context, self.data = seed, context, np.random.default_rng(seed)
        self.parameters, self.state, self.history, self.solver = [], [], [], None

    def leaf(self, shape, group):
        values = self.rng.uniform(0.2, 1, shape)
        position = self.used[id(group)] = self.used.get(id(group), -1) + 1
        if position == len(group):
            group.append(nn.Variable.from_numpy_array(values, need_grad=False))
        return group[position]

    def fresh(self):
        return nn.Variable.from_numpy_array(self.data.standard_normal(SHAPE))

    def note(self, values):
        self.history.append(np.array(values))

    def build(self):
        self.rng, self.used, self.held = np.random.default_rng(self.seed), {}, []
        self.values = [self.fresh(), self.parameter(SHAPE)]
        rate = self.choose([0, 0.15, 0.4])
        for _ in range(self.rng.integers(6, 16)):
            with nn.recompute(self.rng.random() < 0.1), nn.no_grad(self.rng.random() < 0.15):
                move = self.choose(INTERRUPTIONS if self.rng.random() < rate else MOVES)
                self.values.append(move(self))
        self.kept = self.choose(self.values[2:]).apply(persistent=True)
        tail = self.values[-1] * self.values[1] + self.values[-2] + self.kept * self.values[0]
        self.loss = F.mean(F.tanh(tail))
        self.other = F.mean(F.dropout(self.parameter(SHAPE) * self.values[0], 0.5) * self.kept)

    def step(self):
        self.build()
        if self.solver is None:
            self.solver = S.Momentum(0.1)
            self.solver.set_parameters({str(i): w for i, w in enumerate(self.parameters)})
        clears, reads_first, both, accumulates, seeded = self.rng.random(5) < 0.4
        if reads_first:
            self.note(self.loss.d)
        if not accumulates:
            self.solver.zero_grad()
        self.loss.backward(self.data.random() if seeded else 1, clear_buffer=clears and not both)
        if both:
            self.solver.update()
            self.other.backward(clear_buffer=clears)
        self.solver.update()
        shown = [self.loss, self.other, self.kept] + ([] if clears else self.values)
        self.history += [v.d.copy() for v in (*shown, *self.parameters, *self.state)]
        self.history += [v.g.copy() for v in (*shown[2:], *self.parameters) if v.need_grad]
        self.history += [view.copy() for view in self.held]
        # Results that outlive their step must keep their values through the next ones.
        return self.loss, self.kept

    def train(self):
        with nn.context_scope(self.context), nn.auto_forward():
            results = [y for _ in range(STEPS) for y in self.step()]
        return self.history + [y.d for y in results]


def read_between(p):
    p.note(p.any().data.get_data(p.choose(["r", "rw"])))
    return F.tanh(p.any())


def written_after_use(p):
    x = p.fresh()
    view = x.d if p.rng.random() < 0.5 else None
    y = F.sin(p.any() * x)
    if view is not None:
        view += 1
    else:
        p.choose([x.data.zero, lambda: x.apply(d=3), lambda: x.apply(data=p.fresh().data)])()
    return y


def viewed_state(p):
    state = p.leaf(SHAPE, p.state)
    view = state.data.get_data(p.choose(["r", "rw"]))
    y = F.assign(state, F.tanh(p.any()).apply(need_grad=False)) * p.any()
    p.note(view if p.context.memory is HOST else state.d)  # Elsewhere a view is a copy.
    return y


def viewed_result(p):
    y = F.cos(p.any())
    p.held.append(y.d)
    p.held[-1][0] = 0.5
    return y * p.any()


def reseeded(p):
    y = F.dropout(p.any(), 0.25)
    nn.seed(int(p.data.integers(100)))
    return y + F.rand(shape=SHAPE)


def assigned_in_place(p):
    y = p.any() * 0.5
    before = F.sin(y)
    y[1] = p.any()[0]
    return y + before


def reshaped_parameter(p):
    return F.tanh(p.any() * p.parameter((8, 12)).reshape(SHAPE))


def overwritten_result(p):
    y = F.cos(p.any())
    before = F.sin(y)
    F.assign(y.get_unlinked_variable(need_grad=False), p.fresh())
    p.note(y.d)
    return before


def differentiated(p):
    x = p.any()
    (slope,) = nn.grad(F.tanh(p.choose(MOVES)(p) * x), x)
    return F.tanh(slope + x)


INTERRUPTIONS = [
    differentiated,
    read_between,
    written_after_use,
    viewed_state,
    viewed_result,
    reseeded,
    assigned_in_place,
    reshaped_parameter,
    overwritten_result,
]


def check_auto_forward(seed, context, monkeypatch):
    recorded = RebuiltProgram(seed, context).train()
    monkeypatch.setattr(Tape, "record", lambda *_: False)  # Each call now runs at once.
    monkeypatch.setattr(nn.Variable, "backward", node_by_node)
    assert_same(recorded, RebuiltProgram(seed, double("numpy")).train())


def node_by_node(root, *args, backward=nn.Variable.backward, **options):
    backward(root, *args, function_pre_hook=id, **options)


SKIPS = [(), *((name,) for name in OPTIONAL_PASSES), OPTIONAL_PASSES]


def skips(seed):
    """Each choice in turn, then as many seeds with every pass on."""
    rounds, choice = divmod(seed, len(SKIPS))
    return () if rounds % 2 else SKIPS[choice]


def seeds(usual, in_all):
    return [
        *range(usual),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(usual, in_all)),
    ]


@pytest.mark.parametrize("seed", seeds(len(SKIPS), 120))
def test_the_planned_stages_on_numpy(seed, uncompiled_cpu):
    """Fused kernels run on their reference, so that many graphs cost no compiling."""
    contexts = [double("cpu"), double("numpy" if seed % 4 == 3 else "cpu")]
    check_compiled(seed, contexts, skips(seed))
    check_loop(seed, contexts)


@pytest.mark.parametrize("seed", seeds(1, len(SKIPS)))
def test_compiled_step(seed, backend):
    native = double(backend.extension, fallback=False)
    check_compiled(1000 + seed, [native, native if seed % 2 else double("numpy")], SKIPS[seed])


@pytest.mark.parametrize("seed", seeds(1, len(STYLES)))
def test_unchanged_loop(seed, backend):
    check_loop(2000 + seed, [double(backend.extension, fallback=False)])


@pytest.mark.parametrize("seed", seeds(3, 200))
def test_auto_forward_on_numpy(seed, uncompiled_cpu, monkeypatch):
    check_auto_forward(seed, double("cpu"), monkeypatch)


@pytest.mark.parametrize("seed", seeds(6, 120))
def test_auto_forward_that_stores_little(seed, uncompiled_cpu, monkeypatch):
    """However small the graph is, and with odd seeds however often the program reads it."""
    monkeypatch.setattr(lean, "_BYTES_PER_NODE", 0)
    monkeypatch.setattr(lean, "_BYTES_PER_INPUT_BYTE", 0)
    monkeypatch.setattr(habits, "_habits", {})
    for method in ("note_value", "note_gradient") if seed % 2 else ():
        monkeypatch.setattr(habits.Habit, method, lambda *_: None)
    check_auto_forward(4000 + seed, double("cpu"), monkeypatch)


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_auto_forward(seed, backend, monkeypatch):
    check_auto_forward(3000 + seed, double(backend.extension), monkeypatch)


@pytest.mark.parametrize("seed", seeds(2 * len(SKIPS), 40))
def test_on_a_gpu(seed, gpu):
    contexts = [double("cuda"), double("cuda" if seed % 4 else "cpu")]
    check_compiled(seed, contexts, skips(seed))
    check_loop(seed, contexts)
