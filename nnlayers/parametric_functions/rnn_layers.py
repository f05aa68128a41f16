"""Recurrent layers."""

from __future__ import annotations

import warnings

import numpy as np

import nnlayers.functions as F
from nnlayers.functions.sequence.rnn import parameter_shapes
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.initializer import Rng
from nnlayers.parameter import Initializer
from nnlayers.parametric_functions.linear import affine
from nnlayers.parametric_functions.scoping import parametric_function_api, trainable
from nnlayers.parametric_functions.weights import glorot, or_default

__all__ = ["LSTMCell", "gru", "lstm", "lstm_cell", "rnn"]


def _depth(h: Variable, num_layers: int) -> int:
    """As in nnabla, the first axis of `h` gives the number of layers."""
    layers = h.shape[0] if h.ndim == 4 else num_layers
    if num_layers not in (1, layers):
        warnings.warn(
            f"num_layers is {num_layers}, but h of shape {h.shape} decides: there are {layers}",
            stacklevel=4,
        )
    return layers


def _parameters(
    cell: str,
    x: Variable,
    h: Variable,
    layers: int,
    bidirectional: bool,
    initializers: tuple[Initializer, Initializer, Initializer],
    rng: Rng,
    with_bias: bool,
    fixed: bool,
) -> tuple[Variable, Variable | None, Variable | None]:
    shapes, size = parameter_shapes(cell, x, h, layers, bidirectional), h.shape[-1]

    def side_by_side(shape: Shape) -> np.ndarray:
        """The columns for the input and those for `h`, each within limits of their own."""
        parts = (glorot(n, size, rng)((*shape[:-1], n)) for n in (shape[-1] - size, size))
        return np.concatenate(list(parts), axis=-1)

    def weight(name: str, given: Initializer) -> Variable:
        return trainable(name, shapes[name], or_default(given, side_by_side), fixed)

    return (
        weight("weight_l0", initializers[0]),
        weight("weight", initializers[1]) if layers > 1 else None,
        trainable("bias", shapes["bias"], initializers[2], fixed) if with_bias else None,
    )


@parametric_function_api("rnn")
def rnn(
    x: Variable,
    h: Variable,
    w0_init: Initializer = None,
    w_init: Initializer = None,
    b_init: Initializer = None,
    num_layers: int = 1,
    nonlinearity: str = "tanh",
    dropout: float = 0.0,
    bidirectional: bool = False,
    training: bool = True,
    rng: Rng = None,
    with_bias: bool = True,
    fix_parameters: bool = False,
) -> tuple[Variable, ...]:
    """`F.rnn` with parameters `weight_l0`, `weight` and `bias`, and as many layers as `h`."""
    num_layers, starts = _depth(h, num_layers), (w0_init, w_init, b_init)
    parameters = _parameters(
        "tanh", x, h, num_layers, bidirectional, starts, rng, with_bias, fix_parameters
    )
    return F.rnn(x, h, *parameters, num_layers, nonlinearity, dropout, bidirectional, training)


@parametric_function_api("lstm")
def lstm(
    x: Variable,
    h: Variable,
    c: Variable,
    w0_init: Initializer = None,
    w_init: Initializer = None,
    b_init: Initializer = None,
    num_layers: int = 1,
    dropout: float = 0.0,
    bidirectional: bool = False,
    training: bool = True,
    rng: Rng = None,
    with_bias: bool = True,
    fix_parameters: bool = False,
) -> tuple[Variable, ...]:
    """`F.lstm` with parameters `weight_l0`, `weight` and `bias`, and as many layers as `h`."""
    num_layers, starts = _depth(h, num_layers), (w0_init, w_init, b_init)
    parameters = _parameters(
        "lstm", x, h, num_layers, bidirectional, starts, rng, with_bias, fix_parameters
    )
    return F.lstm(x, h, c, *parameters, num_layers, dropout, bidirectional, training)


@parametric_function_api("gru")
def gru(
    x: Variable,
    h: Variable,
    w0_init: Initializer = None,
    w_init: Initializer = None,
    b_init: Initializer = None,
    num_layers: int = 1,
    dropout: float = 0.0,
    bidirectional: bool = False,
    training: bool = True,
    rng: Rng = None,
    with_bias: bool = True,
    fix_parameters: bool = False,
) -> tuple[Variable, ...]:
    """`F.gru` with parameters `weight_l0`, `weight` and `bias`, and as many layers as `h`."""
    num_layers, starts = _depth(h, num_layers), (w0_init, w_init, b_init)
    parameters = _parameters(
        "gru", x, h, num_layers, bidirectional, starts, rng, with_bias, fix_parameters
    )
    return F.gru(x, h, *parameters, num_layers, dropout, bidirectional, training)


@parametric_function_api("lstm")
def lstm_cell(
    x: Variable,
    h: Variable,
    c: Variable,
    state_size: int,
    w_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
) -> tuple[Variable, Variable]:
    """One LSTM step: x (B, I), h and c (B, state_size) give the next `h` and `c`.

    `affine/W` is (I + state_size, 4, state_size): the input, output and forget gates, and the
    candidate.
    """
    if x.ndim != 2 or not h.shape == c.shape == (x.shape[0], state_size):
        raise ValueError(
            f"lstm_cell: x, h and c must be (B, I), (B, {state_size}) and (B, {state_size}), got "
            f"{x.shape}, {h.shape} and {c.shape}"
        )
    gates = affine(F.concatenate(x, h), (4, state_size), 1, w_init, b_init, fix_parameters)
    admit, emit, keep, candidate = F.split(gates, axis=1)
    c = F.sigmoid(keep) * c + F.sigmoid(admit) * F.tanh(candidate)
    return F.sigmoid(emit) * F.tanh(c), c


class LSTMCell:
    """`lstm_cell` that carries `h` and `c` from one call to the next. They start at zero."""

    def __init__(
        self,
        batch_size: int,
        state_size: int,
        h: Variable | None = None,
        c: Variable | None = None,
        name: str | None = None,
    ) -> None:
        self.batch_size, self.state_size, self.name = batch_size, state_size, name
        self.h, self.c = (state or Variable((batch_size, state_size)) for state in (h, c))

    def reset_state(self) -> None:
        """Start the next call from zeros."""
        self.h, self.c = Variable(self.h.shape), Variable(self.c.shape)

    def __call__(
        self,
        x: Variable,
        w_init: Initializer = None,
        b_init: Initializer = None,
        fix_parameters: bool = False,
    ) -> Variable:
        """Take one step, and return `h`."""
        self.h, self.c = lstm_cell(
            x, self.h, self.c, self.state_size, w_init, b_init, fix_parameters, name=self.name
        )
        return self.h
