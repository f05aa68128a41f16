"""Runs the passes in order, and keeps their plans for graphs of the same structure."""

from __future__ import annotations

import gc
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nnlayers import forks
from nnlayers.graph.extension import KernelsUnavailable
from nnlayers.graph.storage import Storage
from nnlayers.plan.allocate import Allocation, allocate
from nnlayers.plan.bundle import bundle
from nnlayers.plan.decline import until_accepted
from nnlayers.plan.epilogue import absorb_epilogues, redirect_outputs
from nnlayers.plan.fuse import fuse
from nnlayers.plan.layout import lay_out
from nnlayers.plan.lower import lower
from nnlayers.plan.overlap import overlap_collectives
from nnlayers.plan.overwrite import protect_old_values
from nnlayers.plan.recompute import repeat_marked
from nnlayers.plan.rewrite import rewrite
from nnlayers.plan.simplify import merge_common, remove_dead
from nnlayers.plan.stage import Stage
from nnlayers.plan.trace import Trace
from nnlayers.plan.transfer import insert_transfers
from nnlayers.runtime.cache import warn_in_one_line
from nnlayers.runtime.prepare import set_up_kernels

T = TypeVar("T")

#: The passes that only optimise, and so can be skipped.
OPTIONAL_PASSES = ("simplify", "fuse", "rematerialize", "epilogue", "overlap", "bundle", "reuse")
_fallbacks = itertools.count()
_paused: set[int] = set()  # The threads that have paused the collector.


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    allocation: Allocation
    constants: list[Storage]
    #: The user's nodes whose own work, not only their gradient, is among the stages.
    computed_nodes: frozenset[int]


def _ignore(name: str, result: Any) -> None:
    pass


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The passes make many long-lived objects, which each collection would walk again."""
    if not gc.isenabled():
        yield
        return
    _paused.add(threading.get_ident())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _paused.discard(threading.get_ident())


def _resume_collector() -> None:
    """In a forked child, which lacks the thread that would do it."""
    if _paused:
        _paused.clear()
        gc.enable()


forks.in_child(_resume_collector)


def make_plan(trace: Trace, native: bool, show: Callable[[str, Any], None] = _ignore) -> Plan:
    """`show` is given each pass's name and its result: a Graph, or a list of stages."""
    try:
        return until_accepted(lambda: _run_passes(trace, native, show))
    except KernelsUnavailable as error:
        if not native or not all(node.context.fallback for node in trace.results):
            raise
        if next(_fallbacks) == 0:
            warn_in_one_line(f"running on NumPy, which is slower, since {error}")
    return _run_passes(trace, False, show)


@_collector_paused()
def _run_passes(trace: Trace, native: bool, show: Callable[[str, Any], None]) -> Plan:
    stages, constants, computed_nodes = arrange(trace, native, show)
    stages = set_up_kernels(stages)
    allocation = allocate(stages, "reuse" not in trace.job.options.skip)
    return Plan(stages, allocation, constants, computed_nodes)


def arrange(
    trace: Trace, native: bool, show: Callable[[str, Any], None] = _ignore
) -> tuple[list[Stage], list[Storage], frozenset[int]]:
    """The passes that need no compiler: a Plan's `stages`, `constants` and `computed_nodes`."""
    options = trace.job.options

    def on(name: str) -> bool:
        return name not in options.skip

    def shown(name: str, result: T) -> T:
        show(name, result)
        return result

    graph, constants = lower(trace, native)
    graph = shown("differentiate", remove_dead(graph))
    computed_nodes = frozenset(op.origin.node for op in graph.ops if op.primal)
    if on("simplify"):
        graph = shown("simplify", rewrite(merge_common(graph)))
    graph = shown("recompute", repeat_marked(graph))
    stages = shown("layout", lay_out(graph, options.split))
    stages = shown("transfer", insert_transfers(stages))
    stages = fuse(stages, merge=on("fuse"), rematerialize=on("rematerialize"), split=options.split)
    show("fuse", stages)
    if on("epilogue"):
        stages = shown("epilogue", redirect_outputs(absorb_epilogues(stages)))
    stages = protect_old_values(stages)
    if on("overlap"):
        stages = shown("overlap", overlap_collectives(stages))
    if on("bundle"):
        stages = shown("bundle", bundle(stages))
    return stages, constants, computed_nodes


class Recent(Generic[T]):
    """A mapping that forgets what was used least recently, once its weights pass `capacity`."""

    def __init__(self, capacity: int, weigh: Callable[[T], int] = lambda item: 1) -> None:
        self._room, self._weigh = capacity, weigh
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = forks.lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            found = self._items.pop(key, None)
            if found is not None:
                self._items[key] = found
                return found
        made = make()
        with self._lock:
            found = self._items.setdefault(key, made)
            if found is made:
                self._room -= self._weigh(made)
            while self._room < 0 and len(self._items) > 1:
                self._room += self._weigh(self._items.popitem(last=False)[1])
        return found


def _weight(plan: Plan) -> int:
    """There is room for 1,024 single calls, 256 small graphs, or 32,768 stages of large ones."""
    return max(min(len(plan.stages), 4), len(plan.stages) // 32, 1)


_plans: Recent[Plan] = Recent(1024, _weight)


def plan_for(trace: Trace, native: bool) -> Plan:
    if not trace.shareable:
        return make_plan(trace, native)
    return _plans.get((trace.key, native), lambda: make_plan(trace, native))
