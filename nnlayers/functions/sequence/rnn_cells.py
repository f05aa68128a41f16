"""Recurrence: one direction of one recurrent layer, given its inputs' projections.

Each step is one matrix product and one fused loop, forward and backward alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnlayers.functions.arrays.shaping import split, stack
from nnlayers.functions.elementwise.activation import relu, sigmoid
from nnlayers.functions.linalg.products import matmul, swap_last
from nnlayers.graph import views
from nnlayers.graph.composite import Composite, pull_back_through
from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Gradients, Variables, takes_missing_grads
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr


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
    return a + b if a and b else a or b


def _by_step(x: Variable | None, steps: int) -> Sequence[Any]:
    return (None,) * steps if x is None else split(x)


def _by_step_and_gate(x: Variable | None, steps: int, gates: int) -> list[Sequence[Any]]:
    return [(None,) * gates if row is None else split(row, 1) for row in _by_step(x, steps)]


def _joined(gates: Sequence[Sequence[Variable]]) -> Variable:
    """(T, B, G, H) from each step's gates (B, H), every one written straight into its place."""
    batch, size = gates[0][0].shape
    regions = [
        (range(t, t + 1), range(batch), range(g, g + 1), range(size))
        for t, row in enumerate(gates)
        for g in range(len(row))
    ]
    pieces = (views.reshape(gate, (1, batch, 1, size)) for row in gates for gate in row)
    result: Variable = views.Assemble((len(gates), batch, len(gates[0]), size), regions)(*pieces)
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

    def expand(self, inputs: Variables) -> Variables:
        cell, (projected, weight, *states) = CELLS[self.cell], inputs
        steps, batch, _, size = projected.shape
        trail = []
        for projections in self._in_turn(_by_step_and_gate(projected, steps, cell.gates)):
            product = matmul(states[0], swap_last(weight))
            shares = split(views.reshape(product, (batch, len(cell.recurrent), size)), 1)
            # Adding 0 lets this step's loop save that gate too, with no copy of its own.
            added = dict(zip(cell.recurrent, shares, strict=True))
            gates = [z + added.get(gate, 0) for gate, z in enumerate(projections)]
            before, states = states, cell.step(*gates, *states)
            trail.append((states[0], gates, *before))
        ys, all_gates, *befores = zip(*self._in_turn(trail), strict=True)
        return (stack(*ys), *states, _joined(all_gates), *(stack(*each) for each in befores))

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        cell, (projected, weight, *initial) = CELLS[self.cell], inputs
        steps, batch, _, size = projected.shape
        count = len(initial)
        all_gates, *befores = outputs[1 + count :]
        d_states: list[Any] = list(grads[1 : 1 + count])
        trail = zip(
            _by_step(grads[0], steps),
            _by_step_and_gate(all_gates, steps, cell.gates),
            _by_step_and_gate(grads[1 + count], steps, cell.gates),
            zip(*(_by_step(x, steps) for x in befores), strict=True),
            zip(*(_by_step(x, steps) for x in grads[2 + count :]), strict=True),
            strict=True,
        )
        d_all_gates: list[list[Variable]] = []
        for dy, gates, d_saved_gates, before, d_saved_before in self._in_turn(list(trail))[::-1]:
            d_states[0] = _sum(d_states[0], dy)
            through = pull_back_through(cell.step, (*gates, *before), d_states)
            totals = list(map(_sum, through, (*d_saved_gates, *d_saved_before)))
            d_gates = [d or full((batch, size), 0) for d in totals[: cell.gates]]
            d_product = _matrix(_joined([[d_gates[gate] for gate in cell.recurrent]]))
            d_states = totals[cell.gates :]
            d_states[0] = _sum(d_states[0], matmul(d_product, weight))
            d_all_gates.append(d_gates)
        in_time = self._in_turn(d_all_gates[::-1])
        d_products = _joined([[row[gate] for gate in cell.recurrent] for row in in_time])
        d_weight = matmul(swap_last(_matrix(d_products)), _matrix(befores[0]))
        return (_joined(in_time), d_weight, *d_states)
