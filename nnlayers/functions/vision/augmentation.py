"""Random changes to training data. Each sample draws its own, anew at every forward."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnlayers.functions.arrays.slicing import check_choice, part
from nnlayers.functions.elementwise.arithmetic import choose
from nnlayers.functions.indexing.gathering import take_at
from nnlayers.functions.sampling.distributions import between, integers
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.random import Draws
from nnlayers.graph.spec import Shape, as_axes, as_axis, as_shape
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["random_crop", "random_erase", "random_flip", "random_shift"]


def _batch_rank(x: Variable, base_axis: int) -> int:
    return x.ndim if base_axis == x.ndim else as_axis(base_axis, x.ndim, "base_axis")


def _per_sample(shape: Shape, batch_rank: int, axis: int) -> Shape:
    """One draw for each sample. The samples that a change on a batch axis moves share it."""
    rank = min(batch_rank, axis)
    return shape[:rank] + (1,) * (len(shape) - rank)


def _for_all_axes(x: Variable, name: str, sizes: Sequence[int] | None, default: Shape) -> Shape:
    """`sizes`, which are for the last axes, led by `default`'s for the others."""
    given = () if sizes is None else as_shape(sizes, name)
    if len(given) > x.ndim:
        raise ValueError(f"{name} {given} has more axes than x {x.shape}")
    return default[: x.ndim - len(given)] + given


@elementwise
def _moved(position: Int, offset: Int) -> Int:
    return position + offset


@operation("RandomCrop")
def random_crop(
    x: Variable, shape: Sequence[int] | None = None, base_axis: int = 1, seed: int = -1
) -> Variable:
    """A block of each sample at a uniform place. `shape` gives the result's last sizes."""
    sizes = _for_all_axes(x, "shape", shape, x.shape)
    if any(n > whole for n, whole in zip(sizes, x.shape, strict=True)):
        raise ValueError(f"shape {shape} does not fit in x {x.shape}")
    draws, batch_rank = Draws(seed), _batch_rank(x, base_axis)
    indices = [positions(sizes, axis) for axis in range(x.ndim)]
    for axis, (n, whole) in enumerate(zip(sizes, x.shape, strict=True)):
        if n < whole:
            start = integers(draws, _per_sample(sizes, batch_rank, axis), 0, whole - n + 1)
            indices[axis] = _moved(indices[axis], start)
    return x if sizes == x.shape else take_at(x, indices)


@operation("RandomFlip")
def random_flip(
    x: Variable, axes: Sequence[int] | None = None, base_axis: int = 1, seed: int = -1
) -> Variable:
    """`x`, with each sample reversed half of the time along each of `axes`, by default the last."""
    draws, batch_rank = Draws(seed), _batch_rank(x, base_axis)
    for axis in as_axes(-1 if axes is None else axes, x.ndim, "axes"):
        with widened():
            flips = draws.uniform(_per_sample(x.shape, batch_rank, axis)) < 0.5
        x = choose(flips, part(x, axis, None, None, -1), x)
    return x


@elementwise
def _inside(position: Int, *, size: int, reflect: bool) -> Int:
    if reflect:
        return s.minimum(position % (2 * size), (-1 - position) % (2 * size))
    return s.clip(position, 0, size - 1)


@elementwise
def _unless_outside(x: Expr, position: Int, *, size: int, outside: float) -> Expr:
    return s.where((position < 0) | (position >= size), outside, x)


@operation("RandomShift")
def random_shift(
    x: Variable,
    shifts: Sequence[int] | None = None,
    border_mode: str = "nearest",
    constant_value: float = 0,
    base_axis: int = 1,
    seed: int = -1,
) -> Variable:
    """`x`, with each sample moved along its last axes by whole steps uniform within ±`shifts`.

    Past the edge lies the "nearest" element, the mirror image with the edge element repeated
    ("reflect"), or `constant_value` ("constant").
    """
    check_choice("border_mode", border_mode, "nearest", "reflect", "constant")
    draws, batch_rank = Draws(seed), _batch_rank(x, base_axis)
    indices = [positions(x.shape, axis) for axis in range(x.ndim)]
    sources = {}
    for axis, most in enumerate(_for_all_axes(x, "shifts", shifts, (0,) * x.ndim)):
        if most and x.size:
            steps = integers(draws, _per_sample(x.shape, batch_rank, axis), -most, most + 1)
            sources[axis] = source = _moved(indices[axis], steps)
            indices[axis] = _inside(source, size=x.shape[axis], reflect=border_mode == "reflect")
    y = take_at(x, indices) if sources else x
    if border_mode == "constant":
        for axis, source in sources.items():
            y = _unless_outside(y, source, size=x.shape[axis], outside=constant_value)
    return y


@elementwise
def _patch_sides(area: Expr, aspect: Expr) -> tuple[Expr, Expr]:
    return s.sqrt(area * aspect), s.sqrt(area / aspect)


@elementwise
def _in_span(position: Expr, side: Expr, place: Expr, *, size: float) -> Expr:
    length = s.minimum(s.rint(side), size)
    start = s.floor(place * (size - length + 1))
    return (position >= start) & (position < start + length)


@elementwise
def _with_patch(erased: Expr, rows: Expr, columns: Expr, chance: Expr, *, prob: float) -> Expr:
    return erased | (rows & columns & (chance < prob))


@elementwise
def _erase(x: Expr, erased: Expr, replacement: Expr, *, blocks_gradient: bool) -> Expr:
    y = s.where(erased, replacement, x)
    return y if blocks_gradient else s.straight_through(y, x)


def _as_range(name: str, bounds: Sequence[float], least: float = -math.inf) -> tuple[float, float]:
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1]:
        raise ValueError(f"{name} must be (low, high) with {least} <= low <= high, got {bounds}")
    return bounds[0], bounds[1]


@operation("RandomErase")
def random_erase(
    x: Variable,
    prob: float = 0.5,
    area_ratios: Sequence[float] = (0.02, 0.4),
    aspect_ratios: Sequence[float] = (0.3, 3.3333),
    replacements: Sequence[float] = (0.0, 255.0),
    n: int | None = None,
    share: bool = True,
    inplace: bool = False,
    base_axis: int = 1,
    seed: int = -1,
    channel_last: bool = False,
    ste_fine_grained: bool = True,
) -> Variable:
    """Images (*B, C, H, W), with `n` rectangles, by default 1, each erased with the chance `prob`.

    A rectangle's share of the image, its height over its width, and each new pixel are uniform
    within `area_ratios`, `aspect_ratios` and `replacements`. Without `share` each channel has its
    own rectangles. With `ste_fine_grained` an erased pixel has gradient 0, and otherwise 1.
    """
    if x.ndim - _batch_rank(x, base_axis) != 3:
        raise ValueError(f"x {x.shape} needs three axes from base_axis={base_axis} on")
    n = 1 if n is None else int(n)
    if not 0 <= prob <= 1 or n < 0:
        raise ValueError(f"needs prob from 0 to 1 and n of 0 or more, got {prob} and {n}")
    areas = _as_range("area_ratios", area_ratios, 0)
    aspects = _as_range("aspect_ratios", aspect_ratios, 0)
    channel, *plane = (-1, -3, -2) if channel_last else (-3, -2, -1)
    pixels = math.prod(x.shape[axis] for axis in plane)
    sizes = [*x.shape[:-3], 1, 1, 1]
    sizes[channel] = 1 if share else x.shape[channel]
    draws, each = Draws(seed), tuple(sizes)
    with widened():
        erased = full((), 0)
        for _ in range(n):
            area, aspect = between(draws, each, *areas) * pixels, between(draws, each, *aspects)
            spans = [
                _in_span(positions(x.shape, axis), side, draws.uniform(each), size=x.shape[axis])
                for axis, side in zip(plane, _patch_sides(area, aspect), strict=True)
            ]
            erased = _with_patch(erased, *spans, draws.uniform(each), prob=prob)
    noise = between(draws, x.shape, *_as_range("replacements", replacements))
    y: Variable = _erase(x, erased, noise, blocks_gradient=bool(ste_fine_grained))
    return y
