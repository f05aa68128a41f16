"""Recurrent layers: L layers, D directions, T steps, batches of B, I inputs and H units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nnlayers.functions.arrays.shaping import concatenate, split, stack
from nnlayers.functions.linalg.products import affine, swap_last
from nnlayers.functions.sampling.noise import dropout as drop
from nnlayers.functions.sequence.rnn_cells import CELLS, Recurrence
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.elementwise import full
from nnlayers.graph.function import Gradients, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.ir.spans import span

__all__ = ["gru", "lstm", "rnn"]

# Tensor cores want rows that start at multiples of 16 bytes, so long ones are padded with zeros.
_ROW_MULTIPLE, _SHORTEST_PADDED_ROW = 8, 128


def _aligned(size: int) -> int:
    return size if size < _SHORTEST_PADDED_ROW else -(-size // _ROW_MULTIPLE) * _ROW_MULTIPLE


def _resized(x: Variable, *sizes: int) -> Variable:
    """`x` with its last axes all cut to `sizes`, or all padded to them with zeros."""
    shape = (*x.shape[: -len(sizes)], *sizes)
    if shape == x.shape:
        return x
    if shape < x.shape:
        return views.window(x, *map(slice, shape))
    padded: Variable = views.Assemble(shape, [tuple(span(0, n) for n in x.shape)])(x)
    return padded


def _unstacked(x: Variable, count: int, shape: Shape) -> Variables:
    return split(views.reshape(x, (count, *shape))) if count > 1 else (views.reshape(x, shape),)


class _Cut(Composite):
    """The columns before `position` and those from it on. Its gradient joins them again."""

    def __init__(self, position: int) -> None:
        self.position = position

    def expand(self, inputs: Variables) -> Variables:
        whole = (slice(None),) * (inputs[0].ndim - 1)
        sides = (slice(self.position), slice(self.position, None))
        return tuple(views.window(inputs[0], *whole, side) for side in sides)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (concatenate(*grads),)


def _direction(
    cell: str, x: Variable, w: Variable, b: Variable | None, states: Variables, reverse: bool
) -> Variables:
    """The outputs (T, B, H) and the last states, from w (rows, H, I + H) and b (gates, H)."""
    (steps, batch, features), (rows, size, _) = x.shape, w.shape
    depth, units, gates = _aligned(features), _aligned(size), CELLS[cell].gates
    across, recurrent = (
        views.reshape(_resized(part, units, n), (rows * units, n))
        for part, n in zip(_Cut(features)(w), (depth, units), strict=True)
    )
    b = b and views.reshape(_resized(b, units), (gates * units,))
    if gates == rows:
        projected = affine(_resized(x, depth), swap_last(across), b, base_axis=2)
    else:  # The GRU's last gate has a bias, but sees no input.
        b, last = _Cut(rows * units)(b) if b else (None, full((units,), 0))
        projected = affine(_resized(x, depth), swap_last(across), b, base_axis=2)
        projected = concatenate(projected, views.broadcast(last, (steps, batch, units)))
    projected = views.reshape(projected, (steps, batch, gates, units))
    outputs = Recurrence(cell, reverse)(projected, recurrent, *(_resized(s, units) for s in states))
    return tuple(_resized(y, size) for y in outputs[: 1 + len(states)])


def parameter_shapes(
    cell: str, x: Variable, h: Variable, layers: int, bidirectional: bool
) -> dict[str, Shape]:
    """The shapes of `weight_l0`, `weight` and `bias`."""
    if x.ndim != 3 or x.shape[0] == 0:
        raise ValueError(f"x must be (steps, batch, inputs) with a step or more, got {x.shape}")
    if layers < 1:
        raise ValueError(f"num_layers must be at least 1, got {layers}")
    directions = 2 if bidirectional else 1
    if h.shape[:-1] != (layers, directions, x.shape[1]):
        raise ValueError(
            f"h has shape {h.shape}, expected ({layers}, {directions}, {x.shape[1]}, units): "
            "layers, directions, batch and units"
        )
    size, (_, gates, recurrent) = h.shape[-1], CELLS[cell]
    rows, biases = ((len(recurrent), size), (gates, size)) if gates > 1 else ((size,), (size,))
    return {
        "weight_l0": (directions, *rows, x.shape[2] + size),
        "weight": (layers - 1, directions, *rows, (directions + 1) * size),
        "bias": (layers, directions, *biases),
    }


def _check(given: Mapping[str, Variable | None], shapes: Mapping[str, Shape]) -> None:
    for name, x in given.items():
        if x is not None and x.shape != shapes[name]:
            raise ValueError(f"{name} has shape {x.shape}, expected {shapes[name]}")
    if given["weight"] is None and shapes["weight"][0]:
        raise ValueError(f"the layers after the first need weight, of shape {shapes['weight']}")


def _layers(
    cell: str,
    x: Variable,
    states: Sequence[Variable],
    parameters: tuple[Variable, Variable | None, Variable | None],
    layers: int,
    dropout: float | None,
    bidirectional: bool,
) -> Variables:
    (weight_l0, weight, bias), layers = parameters, int(layers)
    if layers == 1 and bias is None:  # Files list the inputs with no gap for `weight`.
        weight, bias = None, weight
    shapes = parameter_shapes(cell, x, states[0], layers, bidirectional)
    given = {"weight_l0": weight_l0, "weight": weight, "bias": bias, "c": states[-1]}
    _check(given, shapes | {"c": states[0].shape})
    _, directions, batch, size = states[0].shape
    count, rows = layers * directions, len(CELLS[cell].recurrent)

    weights = _unstacked(weight_l0, directions, (rows, size, weight_l0.shape[-1]))
    if weight is not None and layers > 1:
        weights += _unstacked(weight, count - directions, (rows, size, weight.shape[-1]))
    biases = _unstacked(bias, count, (CELLS[cell].gates, size)) if bias else (None,) * count
    initial = list(zip(*(_unstacked(s, count, (batch, size)) for s in states), strict=True))
    finals = []
    for first in range(0, count, directions):
        x = drop(x, dropout) if first and dropout else x
        results = [
            _direction(cell, x, weights[i], biases[i], initial[i], reverse=i > first)
            for i in range(first, first + directions)
        ]
        x = concatenate(*(y for y, *_ in results)) if bidirectional else results[0][0]
        finals += [last for _, *last in results]
    stacked = (stack(*each) for each in zip(*finals, strict=True))
    return (x, *(views.reshape(state, states[0].shape) for state in stacked))


@operation("RNN")
def rnn(
    x: Variable,
    h: Variable,
    weight_l0: Variable,
    weight: Variable | None = None,
    bias: Variable | None = None,
    num_layers: int = 1,
    nonlinearity: str = "tanh",
    dropout: float | None = None,
    bidirectional: bool = False,
    training: bool = True,
) -> Variables:
    """Elman layers: `h = nonlinearity(W [x, h] + b)`, with "tanh" or "relu".

    x (T, B, I) and h (L, D, B, H) give the last layer's outputs (T, B, D * H) and the last `h`.
    `weight_l0` is (D, H, I + H), `weight` (L - 1, D, H, D * H + H) and `bias` (L, D, H).
    If `training`, `dropout` applies between layers.
    """
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    parameters, p = (weight_l0, weight, bias), dropout if training else 0
    return _layers(nonlinearity, x, [h], parameters, num_layers, p, bidirectional)


@operation("LSTM")
def lstm(
    x: Variable,
    h: Variable,
    c: Variable,
    weight_l0: Variable,
    weight: Variable | None = None,
    bias: Variable | None = None,
    num_layers: int = 1,
    dropout: float | None = None,
    bidirectional: bool = False,
    training: bool = True,
) -> Variables:
    """LSTM layers: `c = sigmoid(f) * c + sigmoid(i) * tanh(g); h = sigmoid(o) * tanh(c)`.

    `i, f, g, o = W [x, h] + b`. x (T, B, I), h and c (L, D, B, H) give the last layer's outputs
    (T, B, D * H) and the last `h` and `c`. `weight_l0` is (D, 4, H, I + H), `weight`
    (L - 1, D, 4, H, D * H + H) and `bias` (L, D, 4, H). If `training`, `dropout` applies between
    layers.
    """
    parameters, p = (weight_l0, weight, bias), dropout if training else 0
    return _layers("lstm", x, [h, c], parameters, num_layers, p, bidirectional)


@operation("GRU")
def gru(
    x: Variable,
    h: Variable,
    weight_l0: Variable,
    weight: Variable | None = None,
    bias: Variable | None = None,
    num_layers: int = 1,
    dropout: float | None = None,
    bidirectional: bool = False,
    training: bool = True,
) -> Variables:
    """GRU layers: `h = z * h + (1 - z) * tanh(W_x x + b_2 + r * (W_h h + b_3))`.

    `r, z = sigmoid(W [x, h] + b)`, from the first two rows; the third is `[W_x, W_h]`. x (T, B, I)
    and h (L, D, B, H) give the last layer's outputs (T, B, D * H) and the last `h`. `weight_l0` is
    (D, 3, H, I + H), `weight` (L - 1, D, 3, H, D * H + H) and `bias` (L, D, 4, H). If `training`,
    `dropout` applies between layers.
    """
    parameters, p = (weight_l0, weight, bias), dropout if training else 0
    return _layers("gru", x, [h], parameters, num_layers, p, bidirectional)
