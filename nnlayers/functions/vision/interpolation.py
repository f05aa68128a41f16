"""Resizing by interpolation, one axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnlayers.functions.arrays.slicing import check_choice, extended, part, repeated
from nnlayers.functions.indexing.rows import take
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import INDEX_DTYPE
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Shape, as_shape
from nnlayers.graph.tables import Maker, table
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr
from nnlayers.ir.symbols import as_int, of_numbers, steady
from nnlayers.plan.family import takes_shortcut

__all__ = ["interpolate", "onnx_resize"]

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda source: np.ceil(source - 0.5),
    "round_prefer_ceil": lambda source: np.floor(source + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_WIDEST_BAND = 5


class _Taps(NamedTuple):
    """`y[o] = sum(weights[t, o] * x[sources[t, o]])`. A source past an end stands for that end."""

    sources: np.ndarray
    weights: np.ndarray


#: Gives the taps from an axis's size, its new size and some settings.
_Rule = Callable[..., _Taps]


def _nearest(source: np.ndarray, rounding: str) -> _Taps:
    # A whole number or a half may have come out a little to either side.
    index = _ROUNDINGS[rounding](source.round(9))
    return _Taps(index.astype(int)[None], np.ones((1, len(source))))


def _linear(source: np.ndarray) -> _Taps:
    index = np.floor(source).astype(int) + np.arange(2)[:, None]
    return _Taps(index, 1 - abs(source - index))


def _cubic(source: np.ndarray, a: float) -> _Taps:
    """Keys' kernel."""
    index = np.floor(source).astype(int) + np.arange(-1, 3)[:, None]
    d = abs(source - index)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return _Taps(index, np.where(d <= 1, near, far))


@elementwise
def _weighted_sum(*pairs: Expr) -> Expr:
    """Of weights and values in turn. A weight of 0 also hides inf and NaN."""
    terms = [s.where(w == 0, 0, w * x) for w, x in zip(pairs[::2], pairs[1::2], strict=True)]
    return sum(terms[1:], terms[0])


@elementwise
def _unless_outside(x: Expr, outside: Expr, *, value: float) -> Expr:
    return s.where(outside, value, x)


@functools.lru_cache(4)  # An axis's tables are made one after another.
def _taps(rule: _Rule, n: int, size: int, *settings: Any) -> _Taps:
    sources, weights = rule(n, size, *settings)
    return _Taps(sources.clip(0, n - 1), weights)


def _offsets(rule: _Rule, n: int, size: int, *settings: Any) -> np.ndarray:
    """For a `size` that `n` divides: how far each tap is from the input under its output."""
    offsets: np.ndarray = _taps(rule, n, size, *settings).sources - np.arange(size) // (size // n)
    return offsets


@of_numbers
def _tap_count(*resizing: Any) -> int:
    return len(_taps(*resizing).weights)


@of_numbers
def _reach(*resizing: Any) -> range:
    """The offsets at which there are weights."""
    used = _offsets(*resizing)[_taps(*resizing).weights != 0]
    return range(used.min(), used.max() + 1)


def _is_multiple(size: int, n: int) -> bool:
    return 0 < n <= size and size % n == 0


def _band(rule: _Rule, n: int, size: int, *settings: Any) -> range | None:
    """The neighbours of the input under it that each output mixes, if they are few."""
    if not takes_shortcut(_is_multiple, size, n):
        return None
    band = _reach(rule, n, size, *settings)
    is_narrow = len(band) <= _WIDEST_BAND and _tap_count(rule, n, size, *settings) > 1
    return band if is_narrow or band == range(1) else None


def _tap_sources(tap: int, *resizing: Any) -> Any:
    return _taps(*resizing).sources[tap]


def _tap_weights(tap: int, *resizing: Any) -> Any:
    return _taps(*resizing).weights[tap]


def _band_weights(offset: int, *resizing: Any) -> Any:
    return (_taps(*resizing).weights * (_offsets(*resizing) == offset)).sum(0)


def _resample(x: Variable, axis: int, size: int, rule: _Rule, *settings: Any) -> Variable:
    n, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if n == 0 or size == 0:
        raise ValueError(f"axis {axis} of x {x.shape} cannot be resized to {size}")
    resizing = (rule, n, size, *settings)

    def weighed(values: dict[int, Variable], shape: Shape, weights: Maker) -> Variable:
        dtype = CONTEXT.get().wide_dtype
        pairs = ((table(shape, dtype, weights, i, *resizing), v) for i, v in values.items())
        result: Variable = _weighted_sum(*(item for pair in pairs for item in pair))
        return result

    band = _band(rule, n, size, *settings)
    if band is None:
        count = int(_tap_count(*resizing))
        rows = views.transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)])
        sources = (table((size,), INDEX_DTYPE, _tap_sources, i, *resizing) for i in range(count))
        taken = {i: take(rows, index) for i, index in enumerate(sources)}
        y = weighed(taken, (size,) + (1,) * (x.ndim - 1), _tap_weights) if count > 1 else taken[0]
        return views.transpose(y, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
    # Each output then mixes one input's neighbours, which fuses and needs no gather.
    factor = steady(size // n)
    if band == range(1):
        return repeated(x, (1,) * axis + (factor,) + (1,) * len(after), whole=False)
    wide = extended(x, axis, -band[0], band[-1], "edge")
    shifted = {
        offset: views.reshape(part(wide, axis, i, i + n), (*before, n, 1, *after))
        for i, offset in enumerate(band)
    }
    y = weighed(shifted, (n, factor) + (1,) * len(after), _band_weights)
    return views.reshape(y, (*before, size, *after))


def _interpolation_taps(
    n: int, size: int, mode: str, align_corners: bool, half_pixel: bool, half_pixel_for_nn: bool
) -> _Taps:
    target = np.arange(size)
    if mode == "nearest" and half_pixel_for_nn:
        source = (target + 0.5) * n / size
    elif align_corners:
        source = target * (n - 1) / max(size - 1, 1)
    elif half_pixel and size > 1:
        source = (target + 0.5) * n / size - 0.5
    else:
        source = target * n / size
    return _linear(source) if mode == "linear" else _nearest(source, "floor")


@operation("Interpolate")
def _interpolate(
    x: Variable,
    output_size: Shape,
    mode: str,
    align_corners: bool,
    half_pixel: bool,
    half_pixel_for_nn: bool,
    channel_last: bool,
) -> Variable:
    check_choice("mode", mode, "linear", "nearest")
    if align_corners and half_pixel:
        raise ValueError("align_corners and half_pixel exclude each other")
    first = x.ndim - bool(channel_last) - len(output_size)
    settings = mode, align_corners, half_pixel, half_pixel_for_nn
    repeats = [1] * x.ndim  # They are made together, since a plan copies once for each call.
    for axis, size in reversed(list(enumerate(output_size, first))):
        n = x.shape[axis]
        if _band(_interpolation_taps, n, size, *settings) == range(1):
            repeats[axis] = steady(size // n)
        else:
            x = _resample(x, axis, size, _interpolation_taps, *settings)
    return repeated(x, tuple(repeats), whole=False) if any(n > 1 for n in repeats) else x


def interpolate(
    x: Variable,
    scale: Sequence[float] | None = None,
    output_size: Sequence[int] | None = None,
    mode: str = "linear",
    align_corners: bool = False,
    half_pixel: bool = False,
    half_pixel_for_nn: bool = False,
    channel_last: bool = False,
) -> Variable:
    """Resize the last axes to `output_size`, or else to `floor(scale * size)`.

    From size n to m, output `o` reads position `o * n / m`, or with `align_corners`
    `o * (n - 1) / (m - 1)`, or with `half_pixel` `(o + 0.5) * n / m - 0.5`. A single output reads
    position 0. `mode` "linear" mixes both neighbours. "nearest" rounds down, and with
    `half_pixel_for_nn` reads `(o + 0.5) * n / m`.
    """
    given = scale if output_size is None else output_size
    spatial = x.shape[:-1] if channel_last else x.shape
    if given is None or not np.iterable(given) or not 0 < len(given) <= len(spatial):
        raise ValueError(
            f"interpolate: scale or output_size must list the last axes of x {x.shape}, got {given}"
        )
    if output_size is None:
        pairs = zip(given, spatial[-len(given) :], strict=True)
        output_size = [math.floor(factor * n) for factor, n in pairs]
    sizes = as_shape(output_size, "interpolate: the output size")
    return _interpolate(x, sizes, mode, align_corners, half_pixel, half_pixel_for_nn, channel_last)


def _onnx_sources(n: int, size: int, transformation: str, scale: float, *roi: float) -> np.ndarray:
    target = np.arange(size)
    share = target / (size - 1) if size > 1 else np.full(size, 0.5)
    centres = (target + 0.5) / scale
    sources = {
        "half_pixel": centres - 0.5,
        "pytorch_half_pixel": (centres - 0.5) * (size > 1),
        "align_corners": share * (n - 1) * (size > 1),
        "asymmetric": target / scale,
        "tf_half_pixel_for_nn": centres,
        "tf_crop_and_resize": (roi[0] + share * (roi[1] - roi[0])) * (n - 1),
    }
    check_choice("coordinate_transformation_mode", transformation, *sources)
    return sources[transformation].round(12)


@of_numbers
def _scaled_size(n: int, scale: float) -> int:
    return int(np.float32(scale) * np.float32(n))


@of_numbers
def _moves_nothing(n: int, *mapping: Any) -> bool:
    return np.array_equal(_onnx_sources(n, *mapping), np.arange(n))


def _is_outside(n: int, *mapping: Any) -> np.ndarray:
    source = _onnx_sources(n, *mapping)
    return (source < 0) | (source > n - 1)


@of_numbers
def _reaches_outside(*mapping: Any) -> bool:
    return bool(_is_outside(*mapping).any())


def _onnx_taps(
    n: int, size: int, mode: str, rounding: str, a: float, exclude_outside: bool, *mapping: Any
) -> _Taps:
    source = _onnx_sources(n, size, *mapping)
    if mapping[0] == "tf_crop_and_resize":
        source = source.clip(0, n - 1)
    if mode != "cubic":
        return _linear(source) if mode == "linear" else _nearest(source, rounding)
    taps = _cubic(source, a)
    if not exclude_outside:
        return taps
    inside = taps.weights * ((taps.sources >= 0) & (taps.sources < n))
    return taps._replace(weights=inside / inside.sum(0))


@operation("ONNXResize")
def onnx_resize(
    x: Variable,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float | None = None,
    exclude_outside: int | None = None,
    extrapolation_value: float | None = None,
    nearest_mode: str = "round_prefer_floor",
) -> Variable:
    """ONNX's Resize: every axis goes to its entry of `sizes`, or to `floor(scale * size)`.

    `mode` is "nearest", "linear" or "cubic", whose `cubic_coeff_a` defaults to -0.75.
    `exclude_outside` drops the taps past an edge, and scales the others to sum to 1. For
    "tf_crop_and_resize", `roi` lists each axis's start and then each one's end, from 0 to 1, and
    positions outside `x` give `extrapolation_value`. Otherwise a scale of 1 leaves its axis alone.
    """
    check_choice("mode", mode, "nearest", "linear", "cubic")
    check_choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    if sorted([len(scales), len(sizes)]) != [0, x.ndim] or any(n <= 0 for n in (*scales, *sizes)):
        raise ValueError(
            f"either scales {scales} or sizes {sizes} must be positive, one for each axis of x "
            f"{x.shape}"
        )
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops and len(roi) != 2 * x.ndim:
        raise ValueError(f"roi must have {2 * x.ndim} entries for x {x.shape}, got {roi}")
    a = -0.75 if cubic_coeff_a is None else cubic_coeff_a
    settings, outside = (mode, nearest_mode, a, bool(exclude_outside)), []
    for axis, n in reversed(list(enumerate(x.shape))):
        size = as_int(sizes[axis]) if len(sizes) else _scaled_size(n, scales[axis])
        scale = size / (n or 1) if len(sizes) else scales[axis]
        if scale == 1 and not crops:
            continue
        mapping = (
            coordinate_transformation_mode,
            scale,
            *(roi[axis :: x.ndim] if crops else (0, 1)),
        )
        if _moves_nothing(n, size, *mapping):
            continue
        if crops and _reaches_outside(n, size, *mapping):
            shape = (size,) + (1,) * (x.ndim - 1 - axis)
            outside.append(table(shape, bool, _is_outside, n, size, *mapping))
        x = _resample(x, axis, size, _onnx_taps, *settings, *mapping)
    for beyond in outside:
        x = _unless_outside(x, beyond, value=extrapolation_value or 0.0)
    return x
