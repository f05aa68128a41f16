"""Step: a whole training step as one plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from nnlayers.graph.context import Context
from nnlayers.graph.edits import edits
from nnlayers.graph.hooks import FUNCTION_POST, FUNCTION_PRE, SOLVER_POST, SOLVER_PRE
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Options
from nnlayers.plan.numbering import UpdateGraph
from nnlayers.plan.trace import Trace
from nnlayers.runtime import report
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.collector import collector_paused
from nnlayers.runtime.interrupts import deferral
from nnlayers.runtime.plans import Plan, make_plan
from nnlayers.runtime.runner import Runner
from nnlayers.runtime.trained import TrainedLeaves

# One step needs three plans: to start a sum, to add to it and to update.
_MOST_PLANS = 8
_MOST_TRAINERS = 128


class UpdateSettings(NamedTuple):
    weight_decay: float | None = None
    clip_norm: float | None = None
    loss_scale: float | Literal["dynamic"] | None = None
    communicator: Any = None
    accumulate: int = 1
    keep_grads: bool = False


class Trainer(Protocol):
    """The solvers' part in the steps that reach the same parameters."""

    #: It changes when the graphs made so far go out of date.
    revision: int

    def follow(self, reached: dict[Storage, Storage], roots: Sequence[Variable]) -> None:
        """Take note of the leaves that backward reaches, in turn, as gradient and value."""

    def next_call(self) -> Hashable:
        """What the next call does. Equal calls have the same graph."""

    def seed(self) -> NdArray | None:
        """The loss's gradient, or None for 1."""

    def graph(self, call: Any, context: Context) -> UpdateGraph:
        """What follows backward in `call`."""

    def finish(self, call: Any) -> None:
        """Take note that `call` has run."""


class Solver(Protocol):
    def get_parameters(self) -> Mapping[str, Variable]: ...

    def set_parameters(self, param_dict: Mapping[str, Variable], reset: bool = True) -> None: ...

    def remove_parameters(self, keys: Iterable[str]) -> None: ...

    @staticmethod
    def _trainer(solvers: Sequence[Any], settings: UpdateSettings) -> Trainer: ...


class Step:
    """What `nn.compile` returns. Calling it queues the step; reading a result waits for it."""

    def __init__(
        self,
        trained: TrainedLeaves,
        options: Options,
        trainer: Trainer | None,
        new_runner: Callable[[], Runner],
    ) -> None:
        self._roots, self._trained = trained.roots, trained
        self._options, self._trainer = options, trainer
        self._hooks = [FUNCTION_PRE, FUNCTION_POST, *([SOLVER_PRE, SOLVER_POST] if trainer else [])]
        self._call: Hashable = None
        self._jobs: dict[Hashable, tuple[Job, Runner]] = {}
        self._new_runner = new_runner
        self._edits_seen = self._revision = -1

    def __repr__(self) -> str:
        work = "forward" if self._options.backward is None else "forward and backward"
        if self._trainer is not None:
            work += f" with {self._trainer!r}"
        return f"<Step: {work}, outputs {', '.join(str(y.shape) for y in self._roots)}>"

    def __call__(self) -> None:
        self._refuse_hooks()
        job, runner = self._next()
        with deferral:
            runner.run(job)
            if self._trainer is not None:
                self._trainer.finish(self._call)

    def _refuse_hooks(self) -> None:
        for hooks in self._hooks:
            if hooks.by_key:
                kind = "function" if hooks in (FUNCTION_PRE, FUNCTION_POST) else "solver"
                raise RuntimeError(
                    f"a compiled step is one plan, and cannot call the {kind} hooks that are set: "
                    "unset them, or call forward, backward and update yourself"
                )

    def _next(self) -> tuple[Job, Runner]:
        """The job of the next call, which depends on the partial sums that the solvers hold."""
        if (trainer := self._trainer) is not None:
            if self._edits_seen != edits.count or self._revision != trainer.revision:
                reached = {x.grad._storage: x._data._storage for x in self._trained.leaves()}
                trainer.follow(reached, self._roots)
                if self._revision != trainer.revision:
                    self._jobs = {}
                self._edits_seen, self._revision = edits.count, trainer.revision
            self._call = trainer.next_call()
        found = self._jobs.get(self._call)
        if found is None:
            if len(self._jobs) == _MOST_PLANS:
                del self._jobs[next(iter(self._jobs))]
            found = self._jobs[self._call] = (self._job(), self._new_runner())
            self._edits_seen = edits.count
        return found

    def _unbind(self) -> None:
        """Let go of the arrays of the last call. The plans stay."""
        for _, runner in self._jobs.values():
            runner.unbind()

    @collector_paused()
    def _job(self) -> Job:
        if self._trainer is None:
            return Job(self._roots, self._options)
        parent = self._roots[0]._parent
        assert parent is not None
        update = self._trainer.graph(self._call, parent.context)
        return Job(self._roots, self._options, self._trainer.seed(), update)

    def _plan(self) -> Plan:
        """The plan of the next call."""
        job, runner = self._next()
        runner.prepare(job)
        return runner.binding.plan

    def dump(self, format: Literal["text", "dot"] = "text", *, after: str | None = None) -> str:
        """The stages of the next call, as text or for Graphviz.

        `after` names a pass, such as "simplify" or "layout", whose result to show instead.
        """
        if format not in ("text", "dot"):
            raise ValueError(f"dump: format must be 'text' or 'dot', got {format!r}")
        if after is not None:
            results: dict[str, Any] = {}
            make_plan(Trace(self._next()[0]), True, results.__setitem__)
            if after not in results:
                raise ValueError(f"dump: after must be one of {', '.join(results)}, got {after!r}")
            result = results[after]
            return report.listing(result) if isinstance(result, list) else str(result)
        plan = self._plan()
        return report.describe(plan) if format == "text" else report.graphviz(plan)

    def profile(self) -> report.Profile:
        """Make one call, stage by stage, and return each stage's time, bytes and FLOPs."""
        self._refuse_hooks()
        job, runner = self._next()
        runner.prepare(job)
        profile = report.Profile()
        with deferral:
            runner.binding.parts[0].run(inspector=profile._measure)
            if self._trainer is not None:
                self._trainer.finish(self._call)
        return profile


def output_variables(outputs: Variable | Iterable[Variable], caller: str) -> tuple[Variable, ...]:
    """`outputs`, which is one Variable or any iterable of them."""
    several = isinstance(outputs, Iterable) and not isinstance(outputs, Variable)
    roots: tuple[Any, ...] = tuple(outputs) if several else (outputs,)
    if not roots or not all(isinstance(root, Variable) for root in roots):
        raise TypeError(f"{caller}: outputs must be a Variable or a list of them, got {outputs!r}")
    return roots


class StepMaker:
    """Makes the steps of one `nn.compile`, which never run at once and so share an arena."""

    def __init__(
        self, options: Options, solvers: Sequence[Solver], settings: UpdateSettings
    ) -> None:
        self.options, self.solvers, self._settings = options, solvers, settings
        self._arena = Arena()
        # Ranks exchange data when a trainer starts, and each may meet a new shape at another time.
        self._trainers: dict[Hashable, Trainer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has an arena and trainers of its own."""
        return type(self), (self.options, self.solvers, self._settings)

    def step(self, roots: tuple[Variable, ...], shares_plans: bool = True) -> Step:
        trained = TrainedLeaves(roots)
        trainer = self._trainer(trained) if self.solvers else None
        new_runner = functools.partial(Runner, self._arena, shares_plans)
        return Step(trained, self.options, trainer, new_runner)

    def _trainer(self, trained: TrainedLeaves) -> Trainer:
        loss, settings = trained.roots[0], self._settings
        if loss.parent is None:
            raise ValueError("compile: the first output must be a computed loss, got a leaf")
        if settings.loss_scale is None and loss.visit_check(_computes_in_half):
            settings = settings._replace(loss_scale="dynamic")
        key = (settings.loss_scale, frozenset([x._data._storage for x in trained.leaves()]))
        if key not in self._trainers:
            if len(self._trainers) == _MOST_TRAINERS:
                del self._trainers[next(iter(self._trainers))]
            self._trainers[key] = self.solvers[0]._trainer(self.solvers, settings)
        return self._trainers[key]


def _computes_in_half(node: Node) -> bool:
    return node.context.type_config == "half"
