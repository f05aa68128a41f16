"""Makes plans ready to run, and keeps them for graphs of the same structure."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace

from nnlayers.graph.context import Context
from nnlayers.graph.extension import KernelsUnavailable
from nnlayers.graph.memory import HOST
from nnlayers.graph.storage import Storage
from nnlayers.plan.allocate import Allocation, allocate
from nnlayers.plan.decline import Declined, until_accepted
from nnlayers.plan.family import MEMBER, Family, Member, family_key, shapes_key, shares_kernels
from nnlayers.plan.pipeline import Observer, run_passes
from nnlayers.plan.stage import Stage
from nnlayers.plan.trace import Trace
from nnlayers.runtime import cache
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.collector import collector_paused
from nnlayers.runtime.family_plan import FamilyPlan
from nnlayers.runtime.filled_program import FilledProgram
from nnlayers.runtime.guard import Guard
from nnlayers.runtime.prepare import build, set_up_kernels
from nnlayers.runtime.program import PlannedProgram, Program
from nnlayers.runtime.recent import Recent
from nnlayers.runtime.skeleton import split_job
from nnlayers.runtime.warm_up import name_of

_MANY_STAGES = 16
_fallbacks = itertools.count()


@dataclass(frozen=True)
class Plan:
    program: Program
    constants: list[Storage]
    #: The user's nodes whose own work, not only their gradient, is among the stages.
    computed_nodes: frozenset[int]
    #: Its place among the native plans of its graph at other shapes.
    member: Member | None = None

    @property
    def is_replayed(self) -> bool:
        return isinstance(self.program, FilledProgram)

    @property
    def stages(self) -> list[Stage]:
        return self.program.stages

    @property
    def allocation(self) -> Allocation:
        return self.program.allocation

    @property
    def is_outgrown(self) -> bool:
        """Whether it has run often enough to deserve tuning, or kernels of its own."""
        return self.member is not None and self.member.is_outgrown


def make_plan(trace: Trace, native: bool, show: Observer | None = None) -> Plan:
    try:
        return until_accepted(lambda: _plan(trace, native, show))
    except KernelsUnavailable as error:
        if not native or not all(node.context.fallback for node in trace.results):
            raise
        if next(_fallbacks) == 0:
            cache.warn_in_one_line(f"running on NumPy, which is slower, since {error}")
    return _plan(trace, False, show)


_families: Recent[Family] = Recent(1024)
_family_plans: Recent[FamilyPlan] = Recent(256)


def make_plan_in_family(trace: Trace, guard: Guard, native: bool, arena: Arena | None) -> Plan:
    """It may share kernels with other shapes. Count its runs on its `member`."""
    family = _families.get(hash(family_key(trace)), Family)
    member = _member(family, trace) if native else None
    if member is None:
        family.note_warm_up(shapes_key(trace))
    with MEMBER.scope(member):
        plan = _replayed(family, trace, guard, arena) or make_plan(trace, native)
    return replace(plan, member=member)


def _member(family: Family, trace: Trace) -> Member:
    member = Member(family, shapes_key(trace))
    if not member.shares_kernels and any(c.memory is not HOST for c in _contexts(trace)):
        # A job that has recurred in an earlier process finds its timings in the cache.
        entry = cache.entry_path("recurring", name_of(trace))
        if member.is_recurring:
            cache.write(entry, b"")
        member.is_recurring |= cache.read(entry) is not None
    return member


def _contexts(trace: Trace) -> set[Context]:
    return {node.context for node in trace.nodes}


@collector_paused()
def _replayed(family: Family, trace: Trace, guard: Guard, arena: Arena | None) -> Plan | None:
    """The plan of a further shape, without running the passes, if a recording of them holds."""
    # On a GPU, a replay may add in another order than the plan for one shape does.
    is_exact = any(n.context.deterministic and n.context.memory is not HOST for n in trace.nodes)
    if is_exact or trace.overlaps or not trace.nodes:
        return None
    if trace.shareable:
        known = _family_plans
    elif arena is not None and all(node._key.shareable for node in trace.nodes):
        known = arena.family_plans  # The update's rule may change, but not within one step.
    else:
        return None
    skeleton, numbers = split_job(trace, guard)
    plan = known.get((family, skeleton), FamilyPlan)
    if not (shares_kernels() and plan.has_samples):
        plan.note(numbers)
        return None
    try:
        found = plan.replay(trace, numbers, arena)
        return found and Plan(*found)
    except (Declined, KernelsUnavailable):
        return None


@collector_paused()
def _plan(trace: Trace, native: bool, show: Observer | None) -> Plan:
    stages, constants, computed_nodes = run_passes(trace, native, show)
    stages = set_up_kernels(stages)
    allocation = allocate(stages, "reuse" not in trace.job.options.skip)
    build(stages)
    program = PlannedProgram(stages, allocation, trace.job.options.split)
    return Plan(program, constants, computed_nodes)


def _stage_count(plan: Plan) -> int:
    return len(plan.program.offsets)


def _weight(plan: Plan) -> int:
    """There is room for 1,024 single calls, 256 small graphs, or 32,768 stages of large ones."""
    return max(min(_stage_count(plan), 4), _stage_count(plan) // 32, 1)


def _is_worth_room(plan: Plan) -> bool:
    """Large replayed plans are not kept: they are many, and a replay costs about one binding."""
    return not plan.is_replayed or _stage_count(plan) < _MANY_STAGES


_plans: Recent[Plan] = Recent(1024, _weight)


def plan_for(trace: Trace, guard: Guard, native: bool, arena: Arena | None) -> Plan:
    make = functools.partial(make_plan_in_family, trace, guard, native, arena)
    if not trace.shareable:
        return make()
    plans = (_plans.get((guard.key, native, n), make, _is_worth_room) for n in itertools.count())
    plan = next(plan for plan in plans if not plan.is_outgrown)
    kept = plan.program  # It may have been placed for another arena.
    if isinstance(kept, FilledProgram) and (program := kept.within(arena)) is not kept:
        return replace(plan, program=program)
    return plan
