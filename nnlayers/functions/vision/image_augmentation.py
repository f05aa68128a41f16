"""`image_augmentation`: a random warp and random colours for each image."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnlayers.functions.elementwise.arithmetic import exp
from nnlayers.functions.indexing.gathering import take_at
from nnlayers.functions.sampling.distributions import between, normal
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import cast, full, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.random import Draws
from nnlayers.graph.spec import Shape, as_shape
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["image_augmentation"]


def _within(draws: Draws, shape: Shape, bound: float) -> Variable:
    return between(draws, shape, -abs(bound), abs(bound)) if bound else full(shape, 0)


def _log_uniform(draws: Draws, shape: Shape, *ends: float) -> Variable:
    low, high = sorted(map(math.log, ends))
    y: Variable = exp(between(draws, shape, low, high)) if low < high else full(shape, ends[0])
    return y


@elementwise
def _from_centre(position: Expr, coin: Expr, *, size: float) -> Expr:
    offset = position - (size - 1) / 2
    return s.where(coin < 0.5, -offset, offset)


@elementwise
def _turned(
    row: Expr, column: Expr, angle: Expr, bulge: Expr, *, height: float, width: float
) -> tuple[Expr, Expr]:
    nearness = 1 - (2 * row / height) ** 2 - (2 * column / width) ** 2
    lens = 1 + s.expm1(bulge) * nearness
    cos, sin = lens * s.cos(angle), lens * s.sin(angle)
    return cos * row + sin * column, cos * column - sin * row


@elementwise
def _source(
    offset: Expr, scale: Expr, place: Expr, *, size: float, whole: float, pad: float
) -> tuple[Expr, Expr]:
    start = place * (whole + 2 * pad - size / scale) - pad
    source = s.clip(start + (offset + (size - 1) / 2) / scale, 0, whole - 1)
    return s.floor(source), source - s.floor(source)


@elementwise
def _pixel(before: Int, *, step: int, whole: int) -> Int:
    return s.clip(before + step, 0, whole - 1)


@elementwise
def _blend(a: Expr, b: Expr, share: Expr) -> Expr:
    return s.where(share == 0, a, a + share * (b - a))


def _sample(images: Variable, rows: Sequence[Variable], columns: Sequence[Variable]) -> Variable:
    """Bilinear samples of (N, C, H, W). Each coordinate is (N, h, w) twice: whole and fraction."""
    (top, down), (left, across), (height, width) = rows, columns, images.shape[2:]
    pixels, image = views.transpose(images, (0, 2, 3, 1)), positions(top.shape, 0)
    down, across = (views.reshape(share, (*share.shape, 1)) for share in (down, across))

    def line(step: int) -> Variable:
        row = _pixel(top, step=step, whole=height)
        ends = (take_at(pixels, [image, row, _pixel(left, step=i, whole=width)]) for i in (0, 1))
        blended: Variable = _blend(*ends, across)
        return blended

    return views.transpose(_blend(line(0), line(1), down), (0, 3, 1, 2))


@elementwise
def _recolour(x: Expr, brightness: Expr, contrast: Expr, *, centre: float) -> Expr:
    return (x + brightness - centre) * contrast + centre


def _output_shape(x: Variable, shape: Sequence[int] | None) -> Shape:
    if x.ndim < 2 or 0 in x.shape[-2:]:
        raise ValueError(f"x needs a height and a width, got shape {x.shape}")
    given = () if shape is None else as_shape(shape)
    sizes = x.shape[: max(x.ndim - len(given), 0)] + given
    if sizes[:-2] != x.shape[:-2]:
        raise ValueError(f"shape {given} can differ from x {x.shape} only in height and width")
    return sizes


@operation("ImageAugmentation")
def image_augmentation(
    x: Variable,
    shape: Sequence[int] | None = None,
    pad: Sequence[int] = (0, 0),
    min_scale: float = 1.0,
    max_scale: float = 1.0,
    angle: float = 0.0,
    aspect_ratio: float = 1.0,
    distortion: float = 0.0,
    flip_lr: bool = False,
    flip_ud: bool = False,
    brightness: float = 0.0,
    brightness_each: bool = False,
    contrast: float = 1.0,
    contrast_center: float = 0.0,
    contrast_each: bool = False,
    noise: float = 0.0,
    seed: int = -1,
) -> Variable:
    """Images (*B, C, H, W), each scaled, turned, cropped and recoloured by draws of its own.

    The warp is bilinear, and repeats the edge. The colour is then
    `(x + b - contrast_center) * c + contrast_center`, plus the noise.

    Args:
        shape: the result's last sizes. The crop lies at a uniform place.
        pad: the rows and columns by which the crop may pass the edge.
        min_scale, max_scale: the enlargement is log-uniform between them.
        angle: the rotation, in radians, is uniform within ± this.
        aspect_ratio: the stretch is log-uniform between this and its inverse.
        distortion: a lens enlarges the centre by `exp(d)`, with `d` uniform within ± this.
        flip_lr, flip_ud: mirror half of the images.
        brightness: `b` is uniform within ± this; with `brightness_each`, for each channel.
        contrast: `c` is log-uniform between this and its inverse; likewise `contrast_each`.
        noise: the normal noise's standard deviation is uniform from 0 to this.
    """
    sizes, pads = _output_shape(x, shape), as_shape(pad, "pad")
    if len(pads) != 2:
        raise ValueError(f"pad must be (rows, columns), got {pad}")
    if not (all(v > 0 for v in (min_scale, max_scale, aspect_ratio, contrast)) and noise >= 0):
        raise ValueError(
            "needs min_scale, max_scale, aspect_ratio and contrast above 0 and noise >= 0, "
            f"got {min_scale}, {max_scale}, {aspect_ratio}, {contrast} and {noise}"
        )
    count, channels = math.prod(x.shape[:-3]), math.prod(x.shape[-3:-2])
    y = views.reshape(x, (count, channels, *x.shape[-2:]))
    draws, each, grid = Draws(seed), (count, 1, 1), (count, *sizes[-2:])
    resizes = sizes != x.shape or not min_scale == max_scale == aspect_ratio == 1
    with widened():
        if resizes or any((*pads, angle, distortion, flip_lr, flip_ud)):
            coins = [draws.uniform(each) if flip else full(each, 1) for flip in (flip_ud, flip_lr)]
            offsets = _turned(
                *(_from_centre(positions(grid, i), coins[i - 1], size=grid[i]) for i in (1, 2)),
                *(_within(draws, each, bound) for bound in (angle, distortion)),
                height=grid[1],
                width=grid[2],
            )
            scale = _log_uniform(draws, each, min_scale, max_scale)
            stretch = _log_uniform(draws, each, aspect_ratio**0.5, aspect_ratio**-0.5)
            scales = (scale / stretch, scale * stretch)
            per_axis = zip(offsets, scales, grid[1:], x.shape[-2:], pads, strict=True)
            rows, columns = (
                _source(offset, zoom, draws.uniform(each), size=size, whole=whole, pad=margin)
                for offset, zoom, size, whole, margin in per_axis
            )
            y = _sample(y, rows, columns)
        if brightness or contrast != 1:
            b = _within(draws, (count, channels if brightness_each else 1, 1, 1), brightness)
            per_channel = (count, channels if contrast_each else 1, 1, 1)
            c = _log_uniform(draws, per_channel, contrast, 1 / contrast)
            y = _recolour(y, b, c, centre=contrast_center)
        if noise:
            y = y + between(draws, (count, 1, 1, 1), 0, noise) * normal(draws, y.shape)
    return cast(views.reshape(y, sizes), CONTEXT.get().dtype)
