"""`nn.compile`: a whole training step as one plan."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from nnlayers.graph.context import Context
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node, edits, ordered_nodes
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.plan import report
from nnlayers.plan.job import Job, Keep, Leaves, Options
from nnlayers.plan.pipeline import OPTIONAL_PASSES, make_plan
from nnlayers.plan.runner import Runner
from nnlayers.plan.survey import Survey, reached_by_backward, refresh_need_grad


class UpdateSettings(NamedTuple):
    weight_decay: float | None = None
    clip_norm: float | None = None
    loss_scale: float | Literal["dynamic"] | None = None
    communicator: Any = None


class Updater(Protocol):
    """What a step needs from a solver."""

    #: Changes whenever its parameters or hyperparameters do.
    _revision: int

    def _loss_scale(self, settings: UpdateSettings) -> NdArray | None:
        """The loss's gradient, or None for 1."""

    def _update_graph(
        self, gradients: Collection[Storage], settings: UpdateSettings, context: Context
    ) -> tuple[Variable, ...]:
        """Roots that update the parameters whose gradient is in one of `gradients`."""


class Step:
    """What `nn.compile` returns. Calling it queues the step; reading a result waits for it."""

    def __init__(
        self,
        roots: tuple[Variable, ...],
        options: Options,
        solver: Updater | None,
        settings: UpdateSettings,
        accumulate: int,
    ) -> None:
        self._roots, self._options, self._accumulate = roots, options, accumulate
        self._solver, self._settings = solver, settings
        self._calls = 0
        self._jobs: dict[tuple[bool, bool], tuple[Job, Runner]] = {}
        self._edits_seen = -1
        self._trained: tuple[dict[Storage, Storage], int] = ({}, -1)

    def __repr__(self) -> str:
        work = "forward" if self._options.backward is None else "forward and backward"
        if self._solver is not None:
            work += f" with {self._solver!r}"
        return f"<Step: {work}, outputs {', '.join(str(y.shape) for y in self._roots)}>"

    def __call__(self) -> None:
        job, runner = self._next()
        runner.run(job)
        self._calls += 1

    def _next(self) -> tuple[Job, Runner]:
        """The job of the next call: only the last of `accumulate` calls updates."""
        if self._edits_seen != edits.count:
            self._follow_edits()
        position = self._calls % self._accumulate
        kind = (position == 0, position == self._accumulate - 1)
        if kind not in self._jobs:
            self._jobs[kind] = (self._job(*kind), Runner())
            self._edits_seen = edits.count
        return self._jobs[kind]

    def _follow_edits(self) -> None:
        if self._solver is not None:
            trained = (self._gradients(), self._solver._revision)
            if trained != self._trained:
                if self._settings.communicator is not None:
                    self._settings.communicator._start_alike(self._solver, self._roots)
                if self._calls % self._accumulate:  # These have no part in the sums so far.
                    for gradient in trained[0].keys() - self._trained[0].keys():
                        gradient.fill(0)
                self._trained, self._jobs = trained, {}
        self._edits_seen = edits.count

    def _gradients(self) -> dict[Storage, Storage]:
        nodes = ordered_nodes(self._roots)
        refresh_need_grad(nodes)
        reached = reached_by_backward(self._roots[0], nodes)
        return {x.grad._storage: x._data._storage for x in reached if x._parent is None}

    def _job(self, first: bool, last: bool) -> Job:
        options = self._options._replace(leaves=Leaves.OVERWRITE if first else Leaves.ADD)
        if self._solver is None:
            return Job(self._roots, options)
        seed = self._solver._loss_scale(self._settings)
        if not last:
            return Job(self._roots, options._replace(keep_grads=True), seed)
        parent = self._roots[0]._parent
        assert parent is not None
        update = self._solver._update_graph(self._gradients(), self._settings, parent.context)
        return Job(self._roots, options, seed, update)

    def dump(self, format: Literal["text", "dot"] = "text", *, after: str | None = None) -> str:
        """The stages of the next call, as text or for Graphviz.

        `after` names a pass, such as "simplify" or "layout", whose result to show instead.
        """
        if format not in ("text", "dot"):
            raise ValueError(f"dump: format must be 'text' or 'dot', got {format!r}")
        job, runner = self._next()
        if after is not None:
            results: dict[str, Any] = {}
            make_plan(Survey(job), True, results.__setitem__)
            if after not in results:
                raise ValueError(f"dump: after must be one of {', '.join(results)}, got {after!r}")
            result = results[after]
            return report.listing(result) if isinstance(result, list) else str(result)
        runner.prepare(job)
        plan = runner.binding.plan
        return report.describe(plan) if format == "text" else report.graphviz(plan)

    def profile(self) -> report.Profile:
        """Make one call, stage by stage, and return each stage's time, bytes and FLOPs."""
        job, runner = self._next()
        runner.prepare(job)
        profile = report.Profile()
        runner.binding.parts[0].run(inspector=profile._measure)
        self._calls += 1
        return profile


def _lies_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and low < float(value) < high


def _computes_in_half(node: Node) -> bool:
    return node.context.type_config == "half"


def compile(
    outputs: Variable | Sequence[Variable],
    *,
    solver: Updater | None = None,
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
            `update`.
        backward: without a solver, also overwrite the leaves' `.g`, from the first output.
        weight_decay: as `solver.weight_decay`, after clipping.
        clip_norm: scale all gradients down together, if their joint norm is above this.
        loss_scale: multiply the loss by this, and divide the gradients again. "dynamic" skips
            updates that overflow and adapts the scale; it is the default if any function
            behind the loss computes in "half".
        accumulate: sum the gradients of this many calls, and update on the last.
        communicator: average the gradients over its ranks. The first call checks that they
            all have the same parameters, and gives them the values of rank 0.
        keep_grads: with a solver, keep the parameters' `.g` readable.
        skip: optimising passes to leave out: "simplify", "fuse", "rematerialize", "epilogue",
            "overlap", "bundle" or "reuse".
    """
    roots = tuple(outputs) if isinstance(outputs, (list, tuple)) else (outputs,)
    if not roots or not all(isinstance(root, Variable) for root in roots):
        raise TypeError(f"compile: outputs must be a Variable or a list of them, got {outputs!r}")
    skipped = frozenset([skip] if isinstance(skip, str) else skip)
    if unknown := skipped.difference(OPTIONAL_PASSES):
        raise ValueError(f"compile: skip has {sorted(unknown)}: choose from {OPTIONAL_PASSES}")
    if solver is not None and not hasattr(solver, "_revision"):
        raise TypeError(f"compile: solver must be a solver such as S.Adam(), got {solver!r}")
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
    settings = UpdateSettings(weight_decay, clip_norm, loss_scale, communicator)
    if solver is None:
        if settings != UpdateSettings() or accumulate > 1:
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
        keep_grads=keep_grads or solver is None,
        hot=True,
        saves_state=not differentiates,
        skip=skipped,
    )
    return Step(roots, options, solver, settings, accumulate)
