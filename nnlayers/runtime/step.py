"""`nn.compile`: a whole training step as one plan."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from nnlayers.graph.context import Context
from nnlayers.graph.edits import edits
from nnlayers.graph.hooks import FUNCTION_POST, FUNCTION_PRE, SOLVER_POST, SOLVER_PRE
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.storage import Storage
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Leaves, Options
from nnlayers.plan.pipeline import OPTIONAL_PASSES
from nnlayers.plan.trace import Trace, reached_by_backward, refresh_need_grad
from nnlayers.runtime import report
from nnlayers.runtime.collector import collector_paused
from nnlayers.runtime.interrupts import deferral
from nnlayers.runtime.plans import Plan, make_plan
from nnlayers.runtime.runner import Runner

# Each plan has an arena. One step needs three: to start a sum, to add to it and to update.
_MOST_PLANS = 8


class UpdateSettings(NamedTuple):
    weight_decay: float | None = None
    clip_norm: float | None = None
    loss_scale: float | Literal["dynamic"] | None = None
    communicator: Any = None
    accumulate: int = 1
    keep_grads: bool = False


class Trainer(Protocol):
    """The solvers' part in a step."""

    def follow(self, reached: dict[Storage, Storage], roots: Sequence[Variable]) -> bool:
        """Take note of the leaves that backward reaches, in turn, as gradient and value.

        Returns whether the graphs made so far are out of date.
        """

    def next_call(self) -> Hashable:
        """What the next call does. Equal calls have the same graph."""

    def seed(self) -> NdArray | None:
        """The loss's gradient, or None for 1."""

    def graph(self, call: Any, context: Context) -> tuple[Variable, ...]:
        """The roots of what follows backward in `call`."""

    def finish(self, call: Any) -> None:
        """Take note that `call` has run."""


class Solver(Protocol):
    @staticmethod
    def _trainer(solvers: Sequence[Any], settings: UpdateSettings) -> Trainer: ...


class Step:
    """What `nn.compile` returns. Calling it queues the step; reading a result waits for it."""

    def __init__(
        self, roots: tuple[Variable, ...], options: Options, trainer: Trainer | None
    ) -> None:
        self._roots, self._options, self._trainer = roots, options, trainer
        self._hooks = [FUNCTION_PRE, FUNCTION_POST, *([SOLVER_PRE, SOLVER_POST] if trainer else [])]
        self._call: Hashable = None
        self._jobs: dict[Hashable, tuple[Job, Runner]] = {}
        self._edits_seen = -1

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
        if self._trainer is not None:
            if self._edits_seen != edits.count:
                if self._trainer.follow(self._gradients(), self._roots):
                    self._jobs = {}
                self._edits_seen = edits.count
            self._call = self._trainer.next_call()
        found = self._jobs.get(self._call)
        if found is None:
            if len(self._jobs) == _MOST_PLANS:
                del self._jobs[next(iter(self._jobs))]
            found = self._jobs[self._call] = (self._job(), Runner())
            self._edits_seen = edits.count
        return found

    def _gradients(self) -> dict[Storage, Storage]:
        nodes = ordered_nodes(self._roots)
        refresh_need_grad(nodes)
        reached = reached_by_backward(self._roots[0], nodes)
        return {x.grad._storage: x._data._storage for x in reached if x._parent is None}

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


def _solvers(solver: Solver | Iterable[Solver]) -> tuple[Solver, ...]:
    solvers = tuple(solver) if isinstance(solver, Iterable) else (solver,)
    if not solvers or not all(hasattr(s, "_trainer") and not isinstance(s, type) for s in solvers):
        raise TypeError(
            f"compile: solver must be a solver such as S.Adam(), or a list of them, got {solver!r}"
        )
    return solvers


def _lies_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and low < float(value) < high


def _computes_in_half(node: Node) -> bool:
    return node.context.type_config == "half"


def compile(
    outputs: Variable | Iterable[Variable],
    *,
    solver: Solver | Iterable[Solver] | None = None,
    backward: bool = False,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    loss_scale: float | Literal["dynamic"] | None = None,
    accumulate: int = 1,
    communicator: Any = None,
    keep_grads: bool = False,
    skip: Iterable[str] = (),
) -> Step:
    """Plan `outputs` as one step. Only they and persistent Variables stay readable.

    Args:
        solver: each call is then `zero_grad`, `forward`, `backward` from the first output, and
            `update`. Several solvers share the backward, the clipping and the loss scale.
        backward: without a solver, also overwrite the leaves' `.g`, from the first output.
        weight_decay: as `solver.weight_decay`, after clipping.
        clip_norm: scale all gradients down together, if their joint norm is above this.
        loss_scale: multiply the loss by this, and divide the gradients again. "dynamic" skips
            updates that overflow and adapts the scale; it is the default if any function
            behind the loss computes in "half".
        accumulate: sum the gradients of this many calls, and update on the last. The sums and
            their count are the solver's, so the calls of all its steps count together.
        communicator: average the gradients over its ranks. The first call checks that they
            all have the same parameters, and gives them the values of rank 0.
        keep_grads: with a solver, keep the parameters' `.g` readable.
        skip: optimising passes to leave out: "simplify", "fuse", "rematerialize", "epilogue",
            "overlap", "bundle" or "reuse".
    """
    roots = output_variables(outputs, "compile")
    skipped = frozenset([skip] if isinstance(skip, str) else skip)
    if unknown := skipped.difference(OPTIONAL_PASSES):
        raise ValueError(f"compile: skip has {sorted(unknown)}: choose from {OPTIONAL_PASSES}")
    solvers = () if solver is None else _solvers(solver)
    if not isinstance(accumulate, numbers.Integral) or accumulate < 1:
        raise ValueError(f"compile: accumulate must be a positive integer, got {accumulate!r}")
    if weight_decay is not None and not _lies_between(weight_decay, -math.inf, math.inf):
        raise ValueError(f"compile: weight_decay must be a finite number, got {weight_decay!r}")
    if clip_norm not in (None, math.inf) and not _lies_between(clip_norm, 0, math.inf):
        raise ValueError(f"compile: clip_norm must be positive, got {clip_norm!r}")
    if loss_scale not in (None, "dynamic") and not _lies_between(loss_scale, 0, math.inf):
        raise ValueError(f"compile: loss_scale must be positive or 'dynamic', got {loss_scale!r}")
    if communicator is not None and not hasattr(communicator, "_averaged"):
        raise TypeError(
            f"compile: communicator must come from nnlayers.communicators, got {communicator!r}"
        )
    settings = UpdateSettings(weight_decay, clip_norm, loss_scale, communicator, int(accumulate))
    if solver is None:
        if settings != UpdateSettings():
            raise ValueError(
                "compile: weight_decay, clip_norm, loss_scale, accumulate and communicator need "
                "solver="
            )
        if backward and roots[0].parent is None:
            warnings.warn("compile: the first output is a leaf, so no .g is written", stacklevel=2)
    elif roots[0].parent is None:
        raise ValueError("compile: the first output must be a computed loss, got a leaf")
    elif loss_scale is None and roots[0].visit_check(_computes_in_half):
        settings = settings._replace(loss_scale="dynamic")
    differentiates = backward or solver is not None
    options = Options(
        forward=Keep.NONE,
        backward=Keep.NONE if differentiates else None,
        leaves=Leaves.OVERWRITE,
        keep_grads=keep_grads or solver is None,
        hot=True,
        saves_state=not differentiates,
        skip=skipped,
    )
    settings = settings._replace(keep_grads=keep_grads)
    return Step(roots, options, solvers[0]._trainer(solvers, settings) if solvers else None)
