"""`nn.compile`: checks its options, and makes a step of a graph or of a function."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, overload

from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Keep, Leaves, Options
from nnlayers.plan.pipeline import OPTIONAL_PASSES
from nnlayers.runtime.compiled_function import CompiledFunction
from nnlayers.runtime.step import Solver, Step, StepMaker, UpdateSettings, output_variables

AnyFunction = Callable[..., Any]
_LEFT_OUT: Any = object()


def _solvers(solver: Solver | Iterable[Solver]) -> tuple[Solver, ...]:
    solvers = tuple(solver) if isinstance(solver, Iterable) else (solver,)
    if not solvers or not all(hasattr(s, "_trainer") and not isinstance(s, type) for s in solvers):
        raise TypeError(
            f"compile: solver must be a solver such as S.Adam(), or a list of them, got {solver!r}"
        )
    return solvers


def _lies_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and low < float(value) < high


@overload
def compile(outputs: Variable | Iterable[Variable], **options: Any) -> Step: ...
@overload
def compile(outputs: AnyFunction, **options: Any) -> CompiledFunction: ...
@overload
def compile(**options: Any) -> Callable[[AnyFunction], CompiledFunction]: ...
def compile(  # type: ignore[misc]
    outputs: Variable | Iterable[Variable] | AnyFunction = _LEFT_OUT,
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
) -> Step | CompiledFunction | Callable[[AnyFunction], CompiledFunction]:
    """Plan `outputs` as one step. Only they and persistent Variables stay readable.

    Args:
        outputs: Variables, or a function or Module that builds them. Its step takes arrays of any
            shape, and returns what it returns. Leave this out to get a decorator.
        solver: each call is then `zero_grad`, `forward`, `backward` from the first output, and
            `update`. Several solvers share the backward, the clipping and the loss scale.
            A function gives a lone solver that has no parameters all that the loss depends on.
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
        skip: optimising passes to leave out: "patches", "slices", "siblings", "blocks", "simplify",
            "fuse", "rematerialize", "epilogue", "overlap", "bundle" or "reuse".
    """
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
    if solver is None and settings != UpdateSettings():
        raise ValueError(
            "compile: weight_decay, clip_norm, loss_scale, accumulate and communicator need solver="
        )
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

    def decorator(function: AnyFunction) -> CompiledFunction:
        return CompiledFunction(function, StepMaker(options, solvers, settings))

    if outputs is _LEFT_OUT:
        return decorator
    if callable(outputs):
        return decorator(outputs)
    roots = output_variables(outputs, "compile")
    if backward and solver is None and roots[0].parent is None:
        warnings.warn("compile: the first output is a leaf, so no .g is written", stacklevel=2)
    return StepMaker(options, solvers, settings).step(roots)
