"""`nn.compile(function)`: a step for each shape of the arguments, all in one arena."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from nnlayers import forks, parameter
from nnlayers.graph.context import CONTEXT, NO_GRAD, RECOMPUTE
from nnlayers.graph.edits import edits
from nnlayers.graph.keys import Identity
from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.spec import ALIGNMENT, Array, Shape, Spec
from nnlayers.graph.storage import Storage, tick
from nnlayers.graph.variable import Variable
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.arguments import Values, describe, replaced
from nnlayers.runtime.collector import collector_paused
from nnlayers.runtime.handover import Handover
from nnlayers.runtime.recurring import Recurring
from nnlayers.runtime.step import Step, StepMaker
from nnlayers.runtime.tracing import NO_VALUES, TRACING, TracedGraph, is_variable

#: How many kinds of call keep their graph and plan, which take megabytes.
_FEWEST_SIGNATURES, _MOST_SIGNATURES = 4, 128
#: How many graphs one kind of call keeps, for settings such as `training`.
_MOST_VARIANTS = 4
#: A warning names a captured value once it has caused this many traces.
_MANY_TRACES = 16


class _Variant:
    """One graph and its step. Its inputs and outputs lie in `ports` while it runs."""

    def __init__(self, graph: TracedGraph, step: Step, ports: Arena) -> None:
        self.graph, self.step, self._ports = graph, step, ports
        #: The count of edits after its last run. One may have unfrozen a parameter.
        self.edits_seen = -1
        #: Whether a run, or `trace`, has let the user choose a solver for its parameters.
        self.was_shown = False
        parent = graph.roots[0].parent
        self._memory = (CONTEXT.get() if parent is None else parent.context).memory
        outputs = (y._data._storage for y in graph.roots)
        # Another output is a parameter or a constant, or something else has a share in it.
        own = [s for s in outputs if s.cleared == NO_VALUES and not s.shared]
        self._dtypes = {storage: storage.dtype for storage in graph.inputs + own}
        self._copies: dict[Storage, dict[Memory, Array]] = {}

    def vacate(self) -> None:
        self._copies = {}
        self.step._unbind()

    def _move_in(self) -> None:
        starts, end = [], 0
        for storage, dtype in self._dtypes.items():
            starts.append(end)
            end += -(-storage.size * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        memory = self._memory
        block = self._ports.reserve(memory, end + ALIGNMENT, self)
        self._copies = {
            storage: {memory: memory.view(block, start, Spec((storage.size,), dtype))}
            for (storage, dtype), start in zip(self._dtypes.items(), starts, strict=True)
        }

    def feed(self, arrays: Sequence[Values]) -> None:
        memory = self._memory
        for storage, values in zip(self.graph.inputs, arrays, strict=True):
            if isinstance(values, NdArray):
                if memory is not HOST and memory in values._storage.current:
                    source = values._storage.read(memory)
                    memory.copy_into(storage.write(memory, values.dtype, tick()), source)
                    continue
                values = values.get_data("r")
            memory.upload(storage.write(memory, values.dtype, tick()), np.ravel(values))

    def run(self, arrays: Sequence[Values]) -> Any:
        if not self._copies:
            self._move_in()
        for storage, copies in self._copies.items():
            storage.clear(NO_VALUES)
            storage.copies, storage.dtype = copies, self._dtypes[storage]
        try:
            self.feed(arrays)
            self.step()
            self.edits_seen = edits.count
            self.graph.settings.restore_results()
            return replaced(self.graph.results, is_variable, _copy_of)
        finally:
            for storage in self._dtypes:  # The next call may have another shape.
                storage.clear(NO_VALUES)


def _copy_of(y: Variable) -> Variable:
    storage = y._data._storage
    if not y.size:  # No plan writes it.
        return Variable._blank(y.shape, y.dtype)
    if not storage.current or storage.base is not storage:
        return Variable.from_numpy_array(y.data.get_data("r"))
    return Variable._on(NdArray._on(storage.duplicate(), y.shape))


class CompiledFunction:
    """What `nn.compile` makes of a function. It takes arrays, and returns Variables with values."""

    def __init__(self, function: Callable[..., Any], maker: StepMaker) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._maker, self._ports = function, maker, Arena()
        self._variants: Recurring[list[_Variant]] = Recurring(_FEWEST_SIGNATURES, _MOST_SIGNATURES)
        self._traced_shapes: list[Shape] | None = None
        self._replacements = parameter.replacements.count
        self._generators: dict[tuple[int, int], Variable] = {}
        self._handover = Handover(maker.solvers)
        self._changes: collections.Counter[str] = collections.Counter()
        self._lock = forks.lock()

    def __repr__(self) -> str:
        return f"<compiled {getattr(self._function, '__qualname__', self._function)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as of a Module that holds it, traces its own graphs."""
        return type(self), (self._function, self._maker)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if TRACING.get() is not None:
            if self._maker.options.backward is not None:
                raise RuntimeError(
                    f"compile: {self!r} has a backward of its own, so it cannot be a part of "
                    "another compiled function: call the two in turn"
                )
            return self._function(*args, **kwargs)
        with self._lock:
            key, arrays = self._signature(args, kwargs)
            if variant := self._find(key):
                return self._run(variant, arrays)
            with collector_paused():
                try:
                    return self._run(self._trace(key, args, kwargs, arrays), arrays)
                finally:
                    self._variants.trim()

    def _run(self, variant: _Variant, arrays: Sequence[Values]) -> Any:
        if self._maker.solvers and variant.edits_seen != edits.count:
            leaves = variant.step._trained.leaves()
            self._handover.update(variant.graph, leaves, warns=not variant.was_shown)
            variant.was_shown = True
        return variant.run(arrays)

    def trace(self, /, *args: Any, **kwargs: Any) -> Step:
        """Build the graph for these arguments, which creates its parameters, and run nothing.

        Until the function's next call, the Step that is returned can `dump` and `profile`.
        """
        with self._lock, collector_paused():
            key, arrays = self._signature(args, kwargs)
            variant = self._find(key) or self._trace(key, args, kwargs, arrays)
            self._variants.trim()
            variant.feed(arrays)
            variant.was_shown = True
            return variant.step

    @staticmethod
    def _signature(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Values]]:
        arrays: list[Values] = []
        scope = Identity(parameter.get_current_parameter_scope())
        modes = (CONTEXT.get(), NO_GRAD.get(), RECOMPUTE.get(), scope)
        return (describe(args, arrays), describe(kwargs, arrays) if kwargs else None, modes), arrays

    def _find(self, key: Hashable) -> _Variant | None:
        if self._replacements != parameter.replacements.count:
            self._variants.clear()
        for variant in self._variants.find(key) or ():
            if variant.graph.is_current():
                return variant
        return None

    def _trace(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], arrays: Sequence[Values]
    ) -> _Variant:
        known = self._variants.find(key) or []
        if known and (name := known[0].graph.captures.first_change()):
            self._count_change(name)
        # The plan of a further shape ends with its graph. One for equal shapes may well exist.
        shapes = [x.shape for x in arrays]
        shares_plans, self._traced_shapes = self._traced_shapes in (None, shapes), shapes
        graph = TracedGraph(self._function, args, kwargs, arrays)
        self._share_generators(graph)
        variant = _Variant(graph, self._maker.step(graph.roots, shares_plans), self._ports)
        self._replacements = parameter.replacements.count
        self._variants.put(key, [variant, *known][:_MOST_VARIANTS])
        return variant

    def _count_change(self, name: str) -> None:
        self._changes[name] += 1
        if self._changes[name] == _MANY_TRACES:
            warnings.warn(
                f"compile: {self!r} is traced and planned again whenever {name!r} changes, which "
                "is slow: pass what changes often as an array",
                stacklevel=4,
            )

    def _share_generators(self, graph: TracedGraph) -> None:
        """A call with a seed of its own goes on drawing where it left off for another shape."""
        uses: collections.Counter[int] = collections.Counter()
        for state in graph.generators:
            seed = int(state.data.get_data("r")[0])
            uses[seed] += 1
            state.data = self._generators.setdefault((seed, uses[seed]), state).data
