"""Reading images at positions that are themselves computed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from nnlayers.functions.arrays.slicing import check_choice, padded, part
from nnlayers.functions.convolutions.convolution import add_channel_bias, spatial_axes
from nnlayers.functions.convolutions.windows import Sizes, channels_first, over_images, per_axis
from nnlayers.functions.indexing.gathering import take_at
from nnlayers.functions.linalg.products import matmul
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import as_shape, channels_last
from nnlayers.graph.tables import table
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["affine_grid", "deformable_convolution", "warp_by_flow", "warp_by_grid"]


@elementwise
def _cell(position: Expr, *, step: float, last: float) -> Int:
    """The index `step` after that of `position`. It stays in bounds even for NaN."""
    index = s.floor(position) + step
    return s.where(index > 0, s.minimum(index, last), 0)


@elementwise
def _blend(*operands: Expr, axes: int) -> Expr:
    """The positions on each axis, then the values at the corners around them in C order."""
    values = operands[axes:]
    for position in reversed(operands[:axes]):
        share = position - s.floor(position)
        pairs = zip(values[::2], values[1::2], strict=True)
        values = tuple(low * (1 - share) + high * share for low, high in pairs)
    return values[0]


def _sample(
    x: Variable, places: Sequence[Variable], zero_outside: bool, nearest: bool = False
) -> Variable:
    """Images (N, *S, C) at the pixel positions (N, *P) on each axis of S, as (N, *P, C)."""
    if zero_outside:
        x = padded(x, [(1, 1)] * len(places) + [(0, 0)])
    sample = positions(places[0].shape, 0)
    with widened():
        places = [place + 0.5 for place in places] if nearest else places
        cells = [
            [_cell(place, step=zero_outside + i, last=n - 1) for i in range(2 - nearest)]
            for place, n in zip(places, x.shape[1:-1], strict=True)
        ]
    corners = [take_at(x, [sample, *corner]) for corner in itertools.product(*cells)]
    if nearest:
        return corners[0]
    columns = [views.reshape(place, (*place.shape, 1)) for place in places]
    result: Variable = _blend(*columns, *corners, axes=len(places))
    return result


def _component(x: Variable, axis: int, index: int) -> Variable:
    return views.reshape(part(x, axis, index, index + 1), x.shape[:axis] + x.shape[axis + 1 :])


def _ticks(n: int, align_corners: bool) -> np.ndarray:
    return (2 * np.arange(n) + 1 - n) / max(n - align_corners, 1)


@operation("AffineGrid")
def affine_grid(theta: Variable, size: Sequence[int], align_corners: bool = False) -> Variable:
    """`theta @ (x, y, 1)` at each pixel, with x and y from -1 to 1, as `warp_by_grid` takes it.

    (B, 2, 3) and size (H, W) give (B, H, W, 2); (B, 3, 4) and (D, H, W) give (B, D, H, W, 3). The
    values -1 and 1 are the image's edges, or with `align_corners` its outer pixels' centres.
    """
    sizes = as_shape(size, "size")
    count = len(sizes)
    if theta.shape[1:] != (count, count + 1):
        raise ValueError(
            f"theta has shape {theta.shape}, expected (B, {count}, {count + 1}) for size {sizes}"
        )
    rows = views.reshape(theta, (theta.shape[0], *(1,) * count, count, count + 1))
    with widened():
        grid = _component(rows, count + 2, count)
        for column, n in enumerate(reversed(sizes)):
            shape = (n,) + (1,) * (column + 1)
            ticks = table(shape, CONTEXT.get().dtype, _ticks, n, bool(align_corners))
            grid = grid + _component(rows, count + 2, column) * ticks
    return grid


@elementwise
def _in_pixels(place: Expr, *, size: float, span: float, reflect: bool) -> Expr:
    if reflect:
        place = 1 - abs((place + 1) % 4 - 2)
    return (place * span + size - 1) / 2


@operation("WarpByGrid")
def warp_by_grid(
    x: Variable,
    grid: Variable,
    mode: str = "linear",
    padding_mode: str = "zero",
    align_corners: bool = False,
    channel_last: bool = False,
) -> Variable:
    """`x` read at the positions (x, y) or (x, y, z) in `grid`, each from -1 to 1.

    (B, C, *S) and a grid (B, *P, len(S)) give (B, C, *P). `mode` is "linear" or "nearest". Outside
    the image lies "zero", its edge ("repeat") or its mirror image ("reflect"). The values -1 and 1
    are the image's edges, or with `align_corners` its outer pixels' centres.
    """
    check_choice("mode", mode, "linear", "nearest")
    check_choice("padding_mode", padding_mode, "zero", "repeat", "reflect")
    count = x.ndim - 2
    if count < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], count):
        raise ValueError(
            f"x and grid must be (B, C, *S) and (B, *P, len(S)), got {x.shape} and {grid.shape}"
        )
    images = x if channel_last else views.transpose(x, channels_last(x.ndim))
    with widened():
        places = [
            _in_pixels(
                _component(grid, count + 1, count - 1 - axis),
                size=n,
                span=n - bool(align_corners),
                reflect=padding_mode == "reflect",
            )
            for axis, n in enumerate(images.shape[1:-1])
        ]
    y = _sample(images, places, padding_mode == "zero", mode == "nearest")
    return y if channel_last else channels_first(y)


@operation("WarpByFlow")
def warp_by_flow(data: Variable, flow: Variable) -> Variable:
    """`y[n, c, h, w] = data[n, c, h + flow[n, 1, h, w], w + flow[n, 0, h, w]]`, read bilinearly.

    (N, C, H, W) and a flow (N, 2, H, W) give (N, C, H, W). The edge repeats outside the image.
    """
    if data.ndim != 4 or flow.shape != (data.shape[0], 2, *data.shape[2:]):
        raise ValueError(
            f"data and flow must be (N, C, H, W) and (N, 2, H, W), got {data.shape} and "
            f"{flow.shape}"
        )
    with widened():
        places = [_component(flow, 1, 1 - i) + positions(data.shape[2:], i) for i in range(2)]
    return channels_first(_sample(views.transpose(data, channels_last(4)), places, False))


@elementwise
def _met(tap: Int, output: Int, *, dilation: int, stride: int, pad: int) -> Int:
    """The input position that a tap of an output reads before it is moved."""
    return tap * dilation + output * stride - pad


@operation("DeformableConvolution")
def deformable_convolution(
    x: Variable,
    weight: Variable,
    offset: Variable,
    mask: Variable | None = None,
    bias: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    deformable_group: int = 1,
    channel_last: bool = False,
) -> Variable:
    """A 2-D `convolution` whose taps read `x` bilinearly at an `offset`, and are scaled by `mask`.

    (*B, C, H, W) with weight (K, C / group, *kernel) gives (*B, K, H', W'). `offset` is
    (*B, deformable_group * taps * 2, H, W), with the pairs (down, right) innermost, and `mask` is
    (*B, deformable_group * taps, H, W). Output `o` reads both at `o * stride`, or at `o` if they
    have the result's size instead. With `channel_last`, every array's channels come last.
    """
    if spatial_axes(x, weight, base_axis) != 2:
        raise ValueError(f"x must have two spatial axes, got shape {x.shape}")
    w = channels_first(weight) if channel_last else weight
    pads = per_axis(pad, 2, 0, "pad", least=0)
    strides, dilations = per_axis(stride, 2, 1, "stride"), per_axis(dilation, 2, 1, "dilation")
    kernel, taps = w.shape[2:], w.shape[2] * w.shape[3]

    def convolve(images: Variable) -> Variable:
        (n, channels), size = images.shape[:2], images.shape[2:]
        parts = int(deformable_group)
        fits = min(group, parts) > 0 and not (w.shape[0] % group or channels % parts)
        if not fits or w.shape[1] * group != channels:
            raise ValueError(
                f"weight of shape {weight.shape} does not fit the {channels} channels of x "
                f"{x.shape} with group={group} and deformable_group={parts}"
            )
        axes = list(zip(size, kernel, strides, pads, dilations, strict=True))
        output = tuple((m + 2 * p - d * (k - 1) - 1) // step + 1 for m, k, step, p, d in axes)
        if any(m < 1 for m in output):
            raise ValueError(
                f"weight of shape {weight.shape} is larger than the padded x {x.shape}"
            )

        def per_tap(name: str, maps: Variable, width: int) -> Variable:
            """As (N * parts, *kernel, width, *output)."""
            given = maps.shape
            if given[:-3] == x.shape[:-3] and maps.ndim == x.ndim:
                maps = views.reshape(maps, (n, *given[-3:]))
                maps = channels_first(maps) if channel_last else maps
                if maps.shape[2:] == size:
                    for axis, (m, step) in enumerate(zip(output, strides, strict=True), 2):
                        maps = part(maps, axis, 0, m * step, step)
            if maps.shape != (n, parts * taps * width, *output):
                raise ValueError(
                    f"{name} has shape {given}, expected {parts * taps * width} channels of size "
                    f"{output}, or of size {size} if that covers every output"
                )
            return views.reshape(maps, (n * parts, *kernel, width, *output))

        moves = per_tap("offset", offset, 2)
        sizes = (*kernel, *output)
        with widened():
            places = [
                _component(moves, 3, i)
                + _met(positions(sizes, i), positions(sizes, 2 + i), dilation=d, stride=step, pad=p)
                for i, (_, _, step, p, d) in enumerate(axes)
            ]
        grouped = views.reshape(images, (n * parts, channels // parts, *size))
        columns = channels_first(_sample(views.transpose(grouped, channels_last(4)), places, True))
        if mask is not None:
            scales = per_tap("mask", mask, 1)
            columns = columns * views.reshape(scales, (n * parts, 1, *kernel, *output))
        depth = w.shape[1] * taps
        y = matmul(
            views.reshape(w, (int(group), w.shape[0] // int(group), depth)),
            views.reshape(columns, (n, int(group), depth, output[0] * output[1])),
        )
        return add_channel_bias(views.reshape(y, (n, w.shape[0], *output)), bias)

    return over_images(x, 2, channel_last, convolve)
