"""Composite: one node in the user's graph that expands into other Functions in a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnlayers.graph.context import CONTEXT, Context
from nnlayers.graph.differentiate import pull_back
from nnlayers.graph.elementwise import Elementwise, cast
from nnlayers.graph.function import (
    BUILDER,
    Function,
    Gradients,
    Role,
    Specs,
    Variables,
    takes_missing_grads,
)
from nnlayers.graph.keys import Key
from nnlayers.graph.precision import Usage, usage_of_expansion
from nnlayers.graph.spec import Spec, is_float
from nnlayers.graph.storage import tick
from nnlayers.graph.tracer import Tracer, current_tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias
from nnlayers.ir.expression import walk
from nnlayers.ir.symbols import cache_by_sizes


def overwrite(target: Variable, value: Variable) -> None:
    """Inside an expansion, write `value` to `target`: one of its inputs, or a global leaf.

    Later uses of `target` read the new value. Backward and recomputation see the old one, and
    do not write again.
    """
    tracer = current_tracer()
    if value.shape != target.shape:
        raise ValueError(f"cannot write shape {value.shape} to shape {target.shape}")
    if is_float(value.dtype):
        value = cast(value, CONTEXT.get().wide_dtype)
    tracer.state[target] = Alias(blocks_gradient=True)(value)


class _Expansion(NamedTuple):
    outputs: Specs
    writes: tuple[int, ...]
    state: Variables
    usage: Usage
    #: Whether it is made of pure functions, reads no leaf but its inputs, its state and its own
    #: constants, and leaves the dtypes of the state as they are.
    is_pure: bool
    checks: frozenset[str]


class Composite(Function):
    """A Function that needs only `expand`: shapes, kernels and gradients follow from it.

    It may state its own `backward`, which then replaces differentiating the expansion. One that
    overwrites state must define no other method, and have no extension's subclass.
    """

    roles: tuple[Role, ...] = (Role.STORED,)
    _writes: tuple[int, ...] = ()
    _state: Variables = ()
    _expansion_is_pure = True
    _checks: frozenset[str] = frozenset()

    @property
    def _replays_trace(self) -> bool:
        """Whether `expand` is known to keep no size, so that `setup` may run it on Symbols."""
        return False

    @property
    def _inlines(self) -> bool:
        stated = any(self._overrides(method, Composite) for method in ("setup", "backward"))
        return not (stated or self._implementations)

    @property
    def _is_pure(self) -> bool:
        return self._expansion_is_pure and (self._inlines or super()._is_pure)

    def setup(self, inputs: Specs) -> Specs:
        key = Key(self)
        if key.shareable:
            trace = _cached_trace(_Traceable(key, self._copy()), inputs, self.context)
        else:
            trace = self._trace(inputs)
        self._writes, self._state, self._usage = trace.writes, trace.state, trace.usage
        self._expansion_is_pure, self._checks = trace.is_pure, trace.checks
        return trace.outputs

    def _trace(self, inputs: Specs) -> _Expansion:
        placeholders = tuple(Variable._symbol(spec.shape, spec.dtype) for spec in inputs)
        tracer, started = Tracer(), tick()
        with BUILDER.scope(tracer), CONTEXT.scope(self.context):
            outputs = self._definition.expand(self, placeholders)
        positions = {x: i for i, x in enumerate(placeholders)}
        state = tuple(target for target in tracer.state if target not in positions)
        positions.update({x: len(inputs) + i for i, x in enumerate(state)})
        specs = tuple(Spec(y.shape, y.dtype) for y in outputs)
        usage = usage_of_expansion(placeholders, outputs)
        nodes = ordered_nodes([*outputs, *tracer.state.values()])
        leaves = {x for node in nodes for x in node._sources if x._parent is None}
        is_pure = (
            all(node.function._is_pure for node in nodes)
            and all(x._data._storage.written > started for x in leaves.difference(positions))
            and all(target.dtype == value.dtype for target, value in tracer.state.items())
        )
        writes = tuple(positions[target] for target in tracer.state)
        checks = frozenset(what for node in nodes for what in index_checks(node.function))
        return _Expansion(specs, writes, state, usage, is_pure, checks)

    def _expand_on(self, sources: Variables) -> tuple[Variables, Variables]:
        """The outputs and the written values, from the inputs followed by the global state."""
        count = len(sources) - len(self._state)
        inputs = tuple(
            Alias()(x) if i in self._writes else x for i, x in enumerate(sources[:count])
        )
        targets = inputs + self._state
        initial = dict(zip(self._state, sources[count:], strict=True))
        with current_tracer().isolated(initial) as state:
            outputs = tuple(state.get(y, y) for y in BUILDER.get().call(self._bare(), inputs))
            return outputs, tuple(state[targets[i]] for i in self._writes)

    def _bare(self) -> Function:
        """This function without what `setup` found, so that it can be called again."""
        call = self._copy()
        for name in ("context", "_writes", "_state", "_usage", "_expansion_is_pure", "_checks"):
            vars(call).pop(name, None)
        return call

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        sources = list(inputs)
        before = outputs[len(outputs) - len(self._writes) :]
        for position, old in zip(self._writes, before, strict=True):
            sources[position] = old
        function = self._copy(self._definition)
        visible = grads[: len(grads) - len(self._writes)]
        return pull_back_through(_Replay(function), sources, visible)


def index_checks(function: Function) -> frozenset[str]:
    """What the indices are called whose range it checks. `setup` has run."""
    if isinstance(function, Elementwise):
        return frozenset(e.payload for e in walk(function.results) if e.op == "checked")
    return function._checks if isinstance(function, Composite) else frozenset()


class _Traceable:
    """Carries a function into the trace cache, which compares its key alone."""

    def __init__(self, key: Key, function: Composite) -> None:
        self.key, self.function = key, function

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Traceable) and other.key == self.key


@cache_by_sizes(512)
def _cached_trace(traceable: _Traceable, inputs: Specs, context: Context) -> _Expansion:
    return traceable.function._trace(inputs)


@dataclass(frozen=True)
class _Replay:
    function: Composite

    def __call__(self, *sources: Variable) -> Variables:
        if self.function._inlines:
            return self.function._expand_on(sources)[0]
        # Calling it would give one node again, whose gradient is this very replay.
        return self.function.expand(sources)

    def _identity(self) -> tuple[Any, ...]:
        return (_Replay, self.function._bare())


class _PullBack(Composite):
    """The gradients of `build(*operands)`, from the operands and the outputs' gradients."""

    def __init__(
        self,
        build: Callable[..., Sequence[Variable | None]],
        seeded: tuple[bool, ...],
        wanted: tuple[int, ...],
    ) -> None:
        self.build, self.seeded, self.wanted = build, seeded, wanted

    @property
    def name(self) -> str:
        return "Gradient"

    def gradients(self, inputs: Variables) -> list[Variable | None]:
        count = len(inputs) - sum(self.seeded)
        # Fresh aliases stop the walk here, even if one operand is computed from another.
        operands = [Alias()(x) for x in inputs[:count]]
        outputs = self.build(*operands)
        grads = iter(inputs[count:])
        pairs = [(y, next(grads)) for y, given in zip(outputs, self.seeded, strict=True) if given]
        seeds = [(y, grad) for y, grad in pairs if y is not None]
        since = min(x._parent._serial for x in operands)
        return pull_back(seeds, [operands[i] for i in self.wanted], since)

    def expand(self, inputs: Variables) -> Variables:
        return tuple(gradient for gradient in self.gradients(inputs) if gradient is not None)


def pull_back_through(
    build: Callable[..., Sequence[Variable | None]],
    operands: Sequence[Variable],
    grads: Sequence[Variable | None],
) -> Gradients:
    """The operands' gradients through `build(*operands)`, as one node."""
    seeded = tuple(grad is not None for grad in grads)
    inputs = (*operands, *(grad for grad in grads if grad is not None))
    candidates = tuple(range(len(operands)))
    if not candidates:
        return (None,) * len(operands)
    # A dry run finds the operands that have a gradient at all.
    with BUILDER.scope(Tracer()):
        blanks = tuple(Variable._symbol(x.shape, x.dtype) for x in inputs)
        found = _PullBack(build, seeded, candidates).gradients(blanks)
    wanted = tuple(i for i, gradient in zip(candidates, found, strict=True) if gradient is not None)
    results = BUILDER.get().call(_PullBack(build, seeded, wanted), inputs) if wanted else ()
    by_position = dict(zip(wanted, results, strict=True))
    return tuple(by_position.get(i) for i in range(len(operands)))
