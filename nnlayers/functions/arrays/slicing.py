"""Cutting, padding and repeating: the same elements at other, fixed positions."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from nnlayers.functions.arrays.shaping import concatenate
from nnlayers.functions.indexing.gathering import take_on_axis
from nnlayers.graph import views
from nnlayers.graph.function import INDEX_DTYPE
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Shape, as_axes, as_shape
from nnlayers.graph.tables import table
from nnlayers.graph.variable import Variable
from nnlayers.ir.spans import span
from nnlayers.ir.symbols import as_int, least

__all__ = [
    "broadcast_to",
    "flip",
    "meshgrid",
    "pad",
    "shape",
    "shift",
    "slice",
    "tile",
    "unpooling",
]

Bounds = Sequence[int | None] | None
Border = Literal["edge", "reflect", "symmetric"]
_WHOLE = builtins.slice(None)


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def part(x: Variable, axis: int, start: int | None, stop: int | None, step: int = 1) -> Variable:
    """`x[start:stop:step]` on one axis."""
    return views.window(x, *[_WHOLE] * (axis % x.ndim), builtins.slice(start, stop, step))


def _extended_places(n: int, before: int, after: int, border: Border) -> np.ndarray:
    places = np.pad(np.arange(n), (max(before, 0), max(after, 0)), border)
    return places[max(-before, 0) :][: before + n + after]


def extended_places(n: int, before: int, after: int, border: Border) -> Variable:
    """Where each element of `extended` lies on an axis of size `n`."""
    if n == 0 and (before > 0 or after > 0):
        raise ValueError("an axis of size 0 has no border to extend")
    return table((before + n + after,), INDEX_DTYPE, _extended_places, n, before, after, border)


def extended(x: Variable, axis: int, before: int, after: int, border: Border) -> Variable:
    """`x`, longer at both ends of `axis` as `numpy.pad` makes it. A negative width cuts instead."""
    n, skipped = x.shape[axis], int(border == "reflect")
    is_mirrored_twice = border != "edge" and (before > n - skipped or after > n - skipped)
    if is_mirrored_twice or n == 0 or before <= -n or after <= -n:
        return take_on_axis(x, extended_places(n, before, after, border), axis)

    # A margin takes in the edge that it repeats, since a plan stores `x` twice if pieces share one.
    edge = int(border == "edge" and n > 1)

    def margin(width: int, end: int, mirrored: int) -> Variable:
        if border != "edge":
            return part(part(x, axis, mirrored, mirrored + width), axis, None, None, -1)
        shape = (*x.shape[:axis], width + edge, *x.shape[axis + 1 :])
        return views.broadcast(part(x, axis, end, end + 1), shape)

    pieces = [margin(before, 0, skipped)] if before > 0 else []
    pieces += [part(x, axis, edge if before > 0 else -before, n - edge if after > 0 else n + after)]
    pieces += [margin(after, n - 1, n - skipped - after)] if after > 0 else []
    return pieces[0] if len(pieces) == 1 else concatenate(*pieces, axis=axis)


def padded(x: Variable, widths: Sequence[tuple[int, int]], value: float = 0) -> Variable:
    """`x` with `value` before and after each of its last axes."""
    if not any(before or after for before, after in widths):
        return x
    axes = list(zip(x.shape, [(0, 0)] * (x.ndim - len(widths)) + list(widths), strict=True))
    region = tuple(span(before, before + n) for n, (before, _) in axes)
    result: Variable = views.Assemble(tuple(n + sum(w) for n, w in axes), [region], value)(x)
    return result


def repeated(x: Variable, counts: Shape, whole: bool) -> Variable:
    """Repeat each axis: as a `whole`, or else element by element."""
    pairs = list(zip(x.shape, counts, strict=True))
    order = -1 if whole else 1
    spaced = views.reshape(x, [size for n, _ in pairs for size in (n, 1)[::order]])
    spread = views.broadcast(spaced, [size for pair in pairs for size in pair[::order]])
    return views.reshape(spread, [math.prod(pair) for pair in pairs])


def _last_axes(x: Variable, count: int, name: str) -> range:
    if count > x.ndim:
        raise ValueError(f"{name} covers {count} axes, but x has shape {x.shape}")
    return range(x.ndim - count, x.ndim)


@operation("Slice")
def _slice(
    x: Variable, start: Shape, stop: Shape, step: Shape, whole: tuple[bool | None, ...] = ()
) -> Variable:
    """`whole` is for those who store the graph for other sizes: see `_takes_all`."""
    return views.window(
        x, *[_WHOLE] * (x.ndim - len(start)), *map(builtins.slice, start, stop, step)
    )


def _takes_all(size: int, start: int | None, stop: int | None, step: int | None) -> bool | None:
    """Whether the bounds would take a longer axis whole. None if they may come from its size."""
    if step not in (None, 1, -1) or start not in (None, -1 if step == -1 else 0):
        return None if (start, stop, step) == (size - 1, None, -1) else False
    return True if stop is None else None if stop in (size, -size - 1) else False


def slice(x: Variable, start: Bounds = None, stop: Bounds = None, step: Bounds = None) -> Variable:
    """`x[..., start[0]:stop[0]:step[0], start[1]:stop[1]:step[1], ...]`, by Python's rules."""
    counts = {len(given) for given in (start, stop, step) if given is not None} or {x.ndim}
    if len(counts) > 1 or max(counts) > x.ndim:
        raise ValueError(
            f"slice: start {start}, stop {stop} and step {step} must cover the same last axes of "
            f"shape {x.shape}"
        )
    (count,) = counts
    columns = ([None] * count if given is None else given for given in (start, stop, step))
    bounds, whole = [], []
    for n, *given in zip(x.shape[x.ndim - count :], *columns, strict=True):
        first, last, by = builtins.slice(*(v if v is None else int(v) for v in given)).indices(n)
        whole.append(_takes_all(n, *given))
        # Going backwards, -1 stands for the place before the first element.
        bounds.append((first if first >= 0 else -n - 1, last if last >= 0 else -n - 1, by))
    starts, stops, steps = (tuple(bound[i] for bound in bounds) for i in range(3))
    return _slice(x, starts, stops, steps, tuple(whole))


@operation("Pad")
def pad(
    x: Variable, pad_width: Sequence[int], mode: str = "constant", constant_value: float = 0
) -> Variable:
    """`x`, longer on its last axes by the pairs (before, after) that `pad_width` lists in order.

    The new elements are `constant_value`, or with `mode` "reflect" the mirror image about the edge
    element, or with "repeat" the edge element.
    """
    check_choice("mode", mode, "constant", "reflect", "repeat")
    sizes = as_shape(pad_width, "pad_width")
    if len(sizes) % 2:
        raise ValueError(f"pad_width must hold pairs (before, after), got {sizes}")
    widths = list(zip(sizes[::2], sizes[1::2], strict=True))
    axes = _last_axes(x, len(widths), "pad_width")
    if mode == "constant":
        return padded(x, widths, constant_value)
    for axis, width in zip(axes, widths, strict=True):
        x = extended(x, axis, *width, "reflect" if mode == "reflect" else "edge")
    return x


@operation("Shift")
def shift(
    x: Variable, shifts: Sequence[int] | None = None, border_mode: str = "nearest"
) -> Variable:
    """`y[i] = x[i - shift]` on each of the last axes, in the shape of `x`.

    Past the edge lies the "nearest" element, the mirror image with the edge element repeated
    ("reflect"), or 0 ("constant").
    """
    check_choice("border_mode", border_mode, "nearest", "reflect", "constant")
    amounts = [] if shifts is None else [as_int(amount) for amount in shifts]
    for axis, amount in zip(_last_axes(x, len(amounts), "shifts"), amounts, strict=True):
        n = x.shape[axis]
        if border_mode != "constant" and n:
            x = extended(
                x, axis, amount, -amount, "edge" if border_mode == "nearest" else "symmetric"
            )
        else:
            before, after = (least(amount, n), 0) if amount > 0 else (0, least(-amount, n))
            widths = [(before, after)] + [(0, 0)] * (x.ndim - axis - 1)
            x = padded(part(x, axis, after, n - before), widths)
    return x


@operation("Flip")
def flip(x: Variable, axes: Sequence[int] | None = None) -> Variable:
    """`x` in reverse order along `axes`, by default the last."""
    for axis in as_axes(-1 if axes is None else axes, x.ndim):
        x = part(x, axis, None, None, -1)
    return x


@operation("Tile")
def tile(x: Variable, reps: int | Sequence[int]) -> Variable:
    """`reps[i]` copies of `x` along each of the last axes, as `numpy.tile` makes them."""
    counts = as_shape(reps, "reps")
    x = views.reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return repeated(x, (1,) * (x.ndim - len(counts)) + counts, whole=True)


@operation("Unpooling")
def unpooling(x: Variable, kernel: Sequence[int], channel_last: bool = False) -> Variable:
    """`y[i] = x[i // kernel]` on the last axes, each of which grows `kernel` times."""
    if not np.iterable(kernel):
        raise ValueError(f"kernel {kernel} must list the factors of the last axes of x {x.shape}")
    counts = as_shape(kernel, "kernel") + (1,) * bool(channel_last)
    leading = _last_axes(x, len(counts), "kernel").start
    return repeated(x, (1,) * leading + counts, whole=False)


@operation("BroadcastTo")
def broadcast_to(x: Variable, y: Variable, axis: int | None = None) -> Variable:
    """`y` repeated to the shape of `x`. Its first axis meets `axis`; by default the last meet."""
    after = 0 if axis is None or axis < 0 else x.ndim - axis - y.ndim
    if after < 0:
        raise ValueError(f"y of shape {y.shape} does not fit x {x.shape} from axis {axis}")
    return views.broadcast(views.reshape(y, y.shape + (1,) * after), x.shape)


@operation("Meshgrid")
def meshgrid(*x: Variable, ij_indexing: bool = False) -> Variable | tuple[Variable, ...]:
    """Each of the vectors (N1,), (N2,), ... repeated along the others' axes.

    Every result is (N2, N1, N3, ...), or with `ij_indexing` (N1, N2, N3, ...).
    """
    if {v.ndim for v in x} != {1}:
        raise ValueError(f"needs vectors, got shapes {[v.shape for v in x]}")
    axes = list(range(len(x)))
    if not ij_indexing:
        axes[:2] = axes[1::-1]
    sizes = [x[axis].size for axis in axes]
    return tuple(
        views.broadcast(views.reshape(v, v.shape + (1,) * (len(x) - 1 - axis)), sizes)
        for v, axis in zip(x, axes, strict=True)
    )


@operation("Shape")
def shape(x: Variable, start: int | None = None, end: int | None = None) -> Variable:
    """`x.shape[start:end]` as a vector of integers. An `end` of 0 stands for None."""
    sizes = x.shape[start : end or None]
    return views.detach(table((len(sizes),), np.int64, lambda *sizes: sizes, *sizes))
