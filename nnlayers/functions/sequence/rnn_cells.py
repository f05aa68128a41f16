"""Recurrence: one direction of one recurrent layer, given its inputs' projections.

Each step is one matrix product and one fused loop, forward and backward alike.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnlayers.functions.elementwise.activation import relu, sigmoid
from nnlayers.functions.linalg.products import matmul, swap_last
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.differentiate import call_backward
from nnlayers.graph.elementwise import add, full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import BUILDER, Gradients, Specs, Variables, takes_missing_grads
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr
from nnlayers.ir.spans import span


@elementwise
def _tanh_step(z: Expr, h: Expr) -> tuple[Expr]:
    return (s.tanh(z),)


@elementwise
def _relu_step(z: Expr, h: Expr) -> tuple[Expr]:
    return (relu(z),)


@elementwise
def lstm_step(i: Expr, f: Expr, g: Expr, o: Expr, h: Expr, c: Expr) -> tuple[Expr, Expr]:
    c = sigmoid(f) * c + sigmoid(i) * s.tanh(g)
    return sigmoid(o) * s.tanh(c), c


@elementwise
def _gru_step(r: Expr, z: Expr, fresh: Expr, recalled: Expr, h: Expr) -> tuple[Expr]:
    candidate = s.tanh(fresh + sigmoid(r) * recalled)
    return (candidate + sigmoid(z) * (h - candidate),)


class Cell(NamedTuple):
    #: Takes the gates' inputs and then the states, `h` first, and returns the new states.
    step: Callable[..., Any]
    gates: int
    #: The gates to which the recurrent product adds, in the order of the weight's rows.
    recurrent: tuple[int, ...]


CELLS = {
    "tanh": Cell(_tanh_step, 1, (0,)),
    "relu": Cell(_relu_step, 1, (0,)),
    "lstm": Cell(lstm_step, 4, (0, 1, 2, 3)),
    "gru": Cell(_gru_step, 4, (0, 1, 3)),
}


def _sum(a: Variable | None, b: Variable | None) -> Variable | None:
    return add(a, b) if a and b else a or b


def _region(row: int, column: int, block: Shape) -> views.Region:
    return tuple(span(i * n, (i + 1) * n) for i, n in zip((row, column), block, strict=True))


class _Blocks(Composite):
    """A matrix cut into equal blocks, row by row. Its gradient joins them again."""

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns

    def setup(self, inputs: Specs) -> Specs:
        (height, width), dtype = inputs[0].shape, inputs[0].dtype
        return (
            (Spec((height // self.rows, width // self.columns), dtype),) * self.rows * self.columns
        )

    def expand(self, inputs: Variables) -> Variables:
        block = inputs[0].shape[0] // self.rows, inputs[0].shape[1] // self.columns
        places = itertools.product(range(self.rows), range(self.columns))
        return tuple(views.Window(_region(*place, block))(*inputs) for place in places)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (_joined(_in_rows(grads, self.columns)),)


def _in_rows(blocks: Sequence[Any], columns: int) -> list[Sequence[Any]]:
    return [blocks[i : i + columns] for i in range(0, len(blocks), columns)]


def _by_step(x: Variable | None, steps: int, gates: int = 1) -> list[Sequence[Any]]:
    """Each step's gates (B, H), from (T, B, G, H), or from (T, B, H) as one gate."""
    if x is None:
        return [(None,) * gates] * steps
    return _in_rows(BUILDER.get().call(_Blocks(steps, gates), [_matrix(x)]), gates)


def _joined(gates: Sequence[Sequence[Variable]]) -> Variable:
    """(T * B, G * H) from each step's gates (B, H), every one written straight into its place."""
    steps, count, block = len(gates), len(gates[0]), gates[0][0].shape
    regions = [_region(*place, block) for place in itertools.product(range(steps), range(count))]
    assemble = views.Assemble((steps * block[0], count * block[1]), regions)
    result: Variable = assemble(*itertools.chain(*gates))
    return result


def _matrix(x: Variable) -> Variable:
    """(T, B, ...) as one row for each step and sample."""
    return views.reshape(x, (math.prod(x.shape[:2]), math.prod(x.shape[2:])))


class Recurrence(Composite):
    """From the gates' projections (T, B, G, H), the weight (R * H, H) and the states (B, H).

    The outputs are each step's `h`, the last states, and what `backward` reads: the gates'
    inputs and the states before each step. `backward` is stated so that the weight's gradient is
    one product over all steps. Higher orders send gradients to those saved outputs.
    """

    def __init__(self, cell: str, reverse: bool) -> None:
        self.cell, self.reverse = cell, reverse

    def _in_turn(self, items: Sequence[Any]) -> Sequence[Any]:
        """From the order of time to that of the steps, or back."""
        return items[::-1] if self.reverse else items

    def setup(self, inputs: Specs) -> Specs:
        (projected, _, *states), dtype = inputs, self.context.dtype
        state = Spec(states[0].shape, dtype)
        history = Spec((projected.shape[0], *state.shape), dtype)
        return (
            history,
            *(state for _ in states),
            Spec(projected.shape, dtype),
            *(history for _ in states),
        )

    def expand(self, inputs: Variables) -> Variables:
        cell, (projected, weight, *states) = CELLS[self.cell], inputs
        steps, batch, _, size = projected.shape
        weight, trail = swap_last(weight), []
        for projections in self._in_turn(_by_step(projected, steps, cell.gates)):
            shares = _Blocks(1, len(cell.recurrent)).expand((matmul(states[0], weight),))
            # Adding 0 lets this step's loop save that gate too, with no copy of its own.
            added = dict(zip(cell.recurrent, shares, strict=True))
            gates = [add(z, added[i]) if i in added else z + 0 for i, z in enumerate(projections)]
            before, states = states, cell.step(*gates, *states)
            trail.append((states[0], gates, *before))
        ys, all_gates, *befores = zip(*self._in_turn(trail), strict=True)
        y, *histories = (
            views.reshape(_joined(_in_rows(each, 1)), (steps, batch, size))
            for each in (ys, *befores)
        )
        return (y, *states, views.reshape(_joined(all_gates), projected.shape), *histories)

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        cell, (projected, weight, *initial) = CELLS[self.cell], inputs
        steps, batch, _, size = projected.shape
        count = len(initial)
        saved, d_saved = outputs[1 + count :], grads[1 + count :]
        d_states: list[Any] = list(grads[1 : 1 + count])

        def operands_by_step(gates: Variable, *states: Variable) -> list[Sequence[Any]]:
            parts = (_by_step(gates, steps, cell.gates), *(_by_step(x, steps) for x in states))
            return [tuple(itertools.chain(*step)) for step in zip(*parts, strict=True)]

        trail = zip(
            _by_step(grads[0], steps),
            operands_by_step(*saved),
            operands_by_step(*d_saved),
            strict=True,
        )
        d_all_gates: list[list[Variable]] = []
        for (dy,), operands, d_operands in self._in_turn(list(trail))[::-1]:
            d_states[0] = _sum(d_states[0], dy)
            states = cell.step(*operands)
            through = call_backward(states[0].parent, d_states, tuple(operands), states)
            totals = list(map(_sum, through, d_operands))
            d_gates = [d or full((batch, size), 0) for d in totals[: cell.gates]]
            d_product = _joined([[d_gates[gate] for gate in cell.recurrent]])
            d_states = totals[cell.gates :]
            d_states[0] = _sum(d_states[0], matmul(d_product, weight))
            d_all_gates.append(d_gates)
        in_time = self._in_turn(d_all_gates[::-1])
        d_products = _joined([[row[gate] for gate in cell.recurrent] for row in in_time])
        d_weight = matmul(swap_last(d_products), _matrix(saved[1]))
        return (views.reshape(_joined(in_time), projected.shape), d_weight, *d_states)
