"""Directional derivatives, Jacobians and Hessian products, from gradients of gradients.

Like `nn.grad`, each extends the graph, returns differentiable Variables and changes no `.g`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import nnlayers.functions as F
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, NO_GRAD
from nnlayers.graph.differentiate import pull_back
from nnlayers.graph.edits import next_serial
from nnlayers.graph.elementwise import full, positions
from nnlayers.graph.function import as_variable
from nnlayers.graph.variable import Variable
from nnlayers.services import services
from nnlayers.transforms.vmap import vmap

__all__ = ["hvp", "jacobian", "jvp"]

OneOrMany = Variable | Sequence[Variable]


def _variables(values: OneOrMany, what: str) -> list[Variable]:
    listed = list(values) if isinstance(values, (list, tuple)) else [values]
    variables = [x for x in listed if isinstance(x, Variable)]
    if len(variables) < len(listed):
        raise TypeError(f"{what} must be Variables, got {values!r}")
    return variables


def _directions(values: Any, inputs: Sequence[Variable], what: str) -> list[Variable]:
    found = list(map(as_variable, values if isinstance(values, (list, tuple)) else [values]))
    have, want = ([x.shape for x in each] for each in (found, inputs))
    if have != want:
        raise ValueError(f"{what} have shapes {have}, but the inputs have {want}")
    return found


def _reverse(
    ys: Sequence[Variable], seeds: Sequence[Variable], xs: Sequence[Variable]
) -> list[Variable]:
    found = pull_back(list(zip(ys, seeds, strict=True)), xs)
    return [gradient or full(x.shape, 0) for x, gradient in zip(xs, found, strict=True)]


def _forward_mode(
    ys: Sequence[Variable], xs: Sequence[Variable]
) -> Callable[[Sequence[Variable]], list[Variable]]:
    """A gradient is linear in its seed, so its own gradient there is the Jacobian's product."""
    seeds = [full(y.shape, 0) for y in ys]
    gradients = _reverse(ys, seeds, xs)
    return lambda tangents: _reverse(gradients, tangents, seeds)


def _built(build: Callable[[], list[Variable]]) -> list[Variable]:
    since = next_serial()
    with AUTO_FORWARD.scope(False), NO_GRAD.scope(False):
        # A result may be a tangent itself, or the same Variable as another result.
        results = [F.identity(y) for y in build()]
    if AUTO_FORWARD.get():
        services.executor.evaluate(results, since)
    return results


def jvp(outputs: OneOrMany, inputs: OneOrMany, tangents: Any) -> list[Variable]:
    """For each output, its derivative as the inputs move along `tangents`: one for each input."""
    ys, xs = _variables(outputs, "jvp: outputs"), _variables(inputs, "jvp: inputs")
    directions = _directions(tangents, xs, "jvp: tangents")
    return _built(lambda: _forward_mode(ys, xs)(directions))


def hvp(output: Variable, inputs: OneOrMany, vectors: Any) -> list[Variable]:
    """For each input, its part of the Hessian of `sum(output)` times `vectors`: one for each."""
    ys, xs = _variables(output, "hvp: output"), _variables(inputs, "hvp: inputs")
    directions = _directions(vectors, xs, "hvp: vectors")
    return _built(
        lambda: _reverse(_reverse(ys, [full(y.shape, 1) for y in ys], xs), directions, xs)
    )


def _units(x: Variable) -> Variable:
    """Each array of `x`'s shape that holds a single 1, stacked."""
    rows, columns = (positions((x.size, x.size), axis) for axis in range(2))
    return F.reshape(F.cast(F.equal(rows, columns), CONTEXT.get().dtype), (x.size, *x.shape))


def _jacobian(y: Variable, x: Variable) -> Variable:
    if not y.size * x.size:
        return full(y.shape + x.shape, 0)
    if y.size <= x.size:
        (matrix,) = vmap(lambda unit: _reverse([y], [unit], [x]))(_units(y))
    else:
        along = _forward_mode([y], [x])
        (matrix,) = vmap(lambda unit: along([unit]), out_axes=-1)(_units(x))
    return F.reshape(matrix, y.shape + x.shape)


def jacobian(output: Variable, inputs: OneOrMany) -> list[Variable]:
    """For each input `x`, all partial derivatives, of shape (*output.shape, *x.shape).

    It is one gradient, batched over the elements of the smaller of the two.
    """
    ys, xs = _variables(output, "jacobian: output"), _variables(inputs, "jacobian: inputs")
    if len(ys) != 1:
        raise ValueError(f"jacobian: takes one output, got {len(ys)}")
    return _built(lambda: [_jacobian(ys[0], x) for x in xs])
