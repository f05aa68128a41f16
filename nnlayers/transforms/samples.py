"""The calls on which `nnlayers check` tries a function: stated ones, or else worked out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnlayers.graph.spec import Shape
from nnlayers.ir.expression import Expr, constant, substitute
from nnlayers.notation.bounds import extreme
from nnlayers.notation.loop_nest import LoopNest
from nnlayers.notation.statement import Bound, Program, nodes

SHAPE = (2, 3, 4)
_EXTENT = 3


@dataclass(frozen=True, eq=False)
class Sample:
    """A call for `nnlayers check`, which reads those in a module's list `SAMPLES`.

    Args:
        inputs: each a shape, for random floats, or a list or array of values, or None.
        arguments: the call's keywords.
        domain: where the floats are drawn; by default, a range that gives finite outputs.
        wrt: the positions of the inputs to check; by default all that hold floats.
        order: the highest that can be checked; 0 if the gradient is meant to differ from the slope.
    """

    function: Callable[..., Any]
    inputs: Sequence[Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    domain: tuple[float, float] | None = field(default=None, kw_only=True)
    wrt: Sequence[int] | None = field(default=None, kw_only=True)
    order: int | None = field(default=None, kw_only=True)


def draw(sample: Sample, domain: tuple[float, float]) -> list[Any]:
    rng = np.random.default_rng(0)

    def values(given: Any) -> Any:
        if isinstance(given, tuple):
            return rng.uniform(*domain, given)
        return None if given is None else np.asarray(given)

    return list(map(values, sample.inputs))


def guess_sample(function: Callable[..., Any]) -> Sample:
    """Default arguments, and inputs of one shape, or for a nest, of shapes that fit it."""
    inner = inspect.unwrap(function, stop=lambda f: isinstance(f, LoopNest))
    if isinstance(inner, LoopNest):
        return Sample(function, _fitting_shapes(inner._program))
    count = 0
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.VAR_POSITIONAL:
            count += 2
        elif p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
            count += 1
    return Sample(function, [SHAPE] * count)


def _fitting_shapes(program: Program) -> list[Shape]:
    """The least shapes that let each index without fixed bounds take a few values."""

    def number(value: Expr) -> int:
        known = {e: constant(_EXTENT) for e in nodes("size", [value])}
        known |= {e: constant(program.settings[e.payload]) for e in nodes("setting", [value])}
        return int(substitute([value], known)[0].payload)

    few = Bound(constant(0), constant(_EXTENT))
    shapes = {name: [1] * ndim for name, ndim in program.inputs.items()}
    for statement, bounds in program.statements:
        fixed = {i for i in program.stated & bounds.keys() if not nodes("size", bounds[i])}
        ranges = {i: bound if i in fixed else few for i, bound in bounds.items()}
        for e in statement.reads:
            for axis, subscript in enumerate(e.args if e.payload in shapes else ()):
                reach = number(extreme(subscript, ranges, 1)) + 1
                shapes[e.payload][axis] = max(shapes[e.payload][axis], reach)
    return [tuple(shape) for shape in shapes.values()]
