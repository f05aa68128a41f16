"""Runner: keeps one job's binding for as long as the graph and its guards stay as they are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from nnlayers.graph.extension import load_extension
from nnlayers.graph.node import edits
from nnlayers.plan.binding import Binding
from nnlayers.plan.debug import DEBUG_NANS, UNFUSED, raise_on_nan
from nnlayers.plan.job import Job
from nnlayers.plan.pipeline import Recent, make_plan, plan_for
from nnlayers.plan.survey import Guard, Survey

# Work goes native after this many runs, once it has computed this many elements in all.
_WARM_RUNS = 3
_WARM_ELEMENTS = 1 << 20

_run_counts: Recent[Iterator[int]] = Recent(4096)


class Runner:
    binding: Binding
    _guard: Guard

    def __init__(self) -> None:
        self._made_for: object = None
        self._key: tuple[object, bool, object] | None = None
        self._runs: Iterator[int] | None = None
        self._runs_needed = 0

    def is_current(self, job: Job) -> bool:
        return self._made_for == self._circumstances(job) and self._guard.holds()

    def fits(self, job: Job) -> bool:
        """Whether the binding does `job`. Edits may have been to other graphs."""
        if self.is_current(job):
            return True
        survey = Survey(job)
        return self._key in [(survey.key, native, list(survey.slots)) for native in (False, True)]

    def run(self, job: Job) -> int:
        """Run the job, or the first part of a split one."""
        self.prepare(job)
        self.binding.check_recomputation()
        return self.run_part(0, job.options.hot)

    def run_part(self, part: int, hot: bool = False) -> int:
        return self.binding.parts[part].run(hot, raise_on_nan if DEBUG_NANS.get() else None)

    def prepare(self, job: Job) -> None:
        current = self.is_current(job)
        if not current or (self._runs is not None and next(self._runs) >= self._runs_needed):
            self._bind(job)

    @staticmethod
    def _circumstances(job: Job) -> object:
        return (edits.count, job.options, job.seed and job.seed._storage, DEBUG_NANS.get())

    def _bind(self, job: Job) -> None:
        circumstances = self._circumstances(job)
        debugging = DEBUG_NANS.get()
        if debugging:
            job = job._replace(options=job.options._replace(skip=UNFUSED))
        survey = Survey(job)
        native = self._is_warm(survey)
        key = (survey.key, native, list(survey.slots))
        if key != self._key:
            # The old arena goes first, so that both are never held at once.
            vars(self).pop("binding", None)
            self._made_for = self._key = None
            # A shared plan would name the lines of the first graph that it was made for.
            plan = make_plan(survey, native) if debugging else plan_for(survey, native)
            self.binding = Binding(plan, survey)
        self._made_for, self._key, self._guard = circumstances, key, survey.guard

    def _is_warm(self, survey: Survey) -> bool:
        self._runs = None
        contexts = {node.context for node in survey.results}
        waiting = any(load_extension(c.extension).waits_for_repeats for c in contexts)
        if survey.job.options.hot or not waiting:
            return True
        elements = sum(storage.size for storage in survey.slots)
        self._runs_needed = max(_WARM_RUNS, _WARM_ELEMENTS // max(elements, 1))
        runs = _run_counts.get(hash(survey.key), itertools.count)
        if next(runs) >= self._runs_needed:
            return True
        self._runs = runs
        return False
