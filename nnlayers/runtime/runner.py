"""Runner: keeps one job's binding for as long as the graph and its guards stay as they are."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from nnlayers.graph.edits import edits
from nnlayers.graph.extension import load_extension
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.rewind import keep_operands, needed_sources, release_operands
from nnlayers.graph.snapshot import Snapshot
from nnlayers.graph.variable import Variable
from nnlayers.plan.family import family_key
from nnlayers.plan.job import Job, Keep, Options
from nnlayers.plan.trace import Trace
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.binding import Binding
from nnlayers.runtime.collector import collector_paused
from nnlayers.runtime.debug import DEBUG_NANS, UNFUSED, raise_on_nan
from nnlayers.runtime.guard import Guard
from nnlayers.runtime.plans import make_plan, make_plan_in_family, plan_for
from nnlayers.runtime.warm_up import RunCount, count_of, digest_of, run_count

# Work goes native after this many runs, once it has computed this many elements in all.
_WARM_RUNS = 3
_WARM_ELEMENTS = 1 << 20
_EAGER = Options(forward=Keep.ALL)


class _WarmUp:
    """Counts the runs of some work on NumPy: at its own shapes, and at any of about its size."""

    def __init__(self, trace: Trace) -> None:
        elements = sum(storage.size for storage in trace.slots)
        self._own_needed = max(_WARM_RUNS, _WARM_ELEMENTS // max(elements, 1))
        self._needed = 4
        while self._needed <= self._own_needed:
            self._needed *= 4
        family = count_of(digest_of((family_key(trace), self._needed)))
        # Naming a job takes long, and no new shape of a warm family needs that.
        self._own = RunCount() if family.runs > self._needed else run_count(trace)
        self._family = family if self._own.runs < self._own_needed else None

    def add_run(self) -> bool:
        """Returns whether this run should be native."""
        if self._own.add() > self._own_needed or self._family is None:
            return True
        return self._family.add() > self._needed


class Runner:
    binding: Binding
    _guard: Guard

    def __init__(self, arena: Arena | None = None, shares_plans: bool = True) -> None:
        """Without an `arena`, each binding has its own. Shared plans are kept for equal graphs."""
        self.arena, self._shares_plans = arena, shares_plans
        self._made_for: object = None
        self._key: tuple[object, bool, object] | None = None
        self._warm_up: _WarmUp | None = None
        #: For a forward that a backward may follow: its values, and the array of each leaf.
        self.snapshot: Snapshot | None = None
        self.leaves: list[tuple[weakref.ref[Variable], NdArray]] = []

    def is_current(self, job: Job) -> bool:
        same = self._made_for == self._circumstances(job)
        return same and self._guard.read() == self._guard.state

    def fits(self, job: Job) -> bool:
        """Whether the binding does `job`. Edits may have been to other graphs."""
        if self.is_current(job):
            return True
        trace = Trace(job)
        key = Guard(trace).key
        return self._key in [(key, native, list(trace.slots)) for native in (False, True)]

    def run(self, job: Job) -> int:
        """Run the job, or the first part of a split one."""
        self.prepare(job)
        if self.binding.recomputed:
            self.binding.check_recomputation()
        member = self.binding.plan.member
        hot = job.options.hot and (member is None or member.expects_runs)
        return self.binding.parts[0].run(hot, self._inspector)

    def run_part(self, part: int) -> int:
        return self.binding.parts[part].run(False, raise_on_nan if DEBUG_NANS.get() else None)

    def unbind(self) -> None:
        for part in self.binding.parts if self._key else ():
            part.forget_arrays()

    def prepare(self, job: Job) -> None:
        if self._key and self.binding.plan.is_outgrown:
            self._made_for = self._key = None
        if not self.is_current(job) or (self._warm_up and self._warm_up.add_run()):
            with collector_paused():
                self._bind(job)
        if member := self.binding.plan.member:
            member.count_run()

    @staticmethod
    def _circumstances(job: Job) -> object:
        return (edits.count, job.options, job.seed and job.seed._storage, DEBUG_NANS.get())

    def _bind(self, job: Job) -> Trace:
        circumstances = self._circumstances(job)
        debugging = DEBUG_NANS.get()
        self._inspector = raise_on_nan if debugging else None
        if debugging:
            job = job._replace(options=job.options._replace(skip=UNFUSED))
        trace = Trace(job)
        guard, native = Guard(trace), self._is_warm(trace)
        key = (guard.key, native, list(trace.slots))
        if key != self._key:
            # The old arena goes first, so that both are never held at once.
            vars(self).pop("binding", None)
            self._made_for = self._key = None
            if debugging:  # A shared plan would name the lines of the first graph that it served.
                plan = make_plan(trace, native)
            elif self._shares_plans:
                plan = plan_for(trace, guard, native, self.arena)
            else:
                plan = make_plan_in_family(trace, guard, native, self.arena)
            self.binding = Binding(plan, trace, self.arena)
            self.snapshot = None if job.since else _snapshot(trace, self.binding)
        if self.snapshot:
            self.leaves = [(weakref.ref(x), x._data) for x in trace.given]
        self._made_for, self._key, self._guard = circumstances, key, guard
        return trace

    def _is_warm(self, trace: Trace) -> bool:
        self._warm_up = None
        if trace.job.options.hot:
            return True
        extensions = {node.context.extension for node in trace.results}
        if not any(load_extension(name).waits_for_repeats for name in extensions):
            return True
        warm_up = _WarmUp(trace)
        self._warm_up = None if warm_up.add_run() else warm_up
        return self._warm_up is None


def evaluate(outputs: Sequence[Variable], since: int) -> None:
    """Compute `outputs` through the nodes from serial number `since` on, ready for a backward."""
    runner = Runner()
    trace = runner._bind(Job(tuple(outputs), _EAGER, since=since))
    if member := runner.binding.plan.member:
        member.count_run(is_single_call=len(trace.nodes) == 1)
    runner.run_part(0)
    nodes = [node for node in trace.nodes if trace.results[node][0]._inherits_grad]
    keep_operands(nodes, runner.binding.inputs)


def _snapshot(trace: Trace, binding: Binding) -> Snapshot | None:
    job = trace.job
    ends_in_forward = job.options.split or (job.options.forward and not job.options.backward)
    if not ends_in_forward or not any(root.need_grad for root in job.roots):
        return None
    if job.options.forward is not Keep.NONE or job.options.split:
        release_operands(trace.nodes)
    needed = {x._data._storage for _, sources in needed_sources(trace.nodes) for x in sources}
    inputs = {storage.base for storage in needed & binding.inputs}
    results = (trace.computed.keys() & trace.kept) - inputs
    saved_states = trace.kept - trace.given_storages - results
    if job.options.split:  # The plan's backward has its own copy.
        results.discard(job.roots[0]._data._storage)
    return Snapshot(inputs | saved_states, results)
