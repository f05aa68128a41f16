"""Layers that compare or blend video frames, through the neighbours of each pixel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnlayers.functions.arrays.shaping import split, stack
from nnlayers.functions.arrays.slicing import padded, part
from nnlayers.functions.convolutions.pooling import sum_pooling
from nnlayers.functions.convolutions.windows import channels_first, per_axis
from nnlayers.functions.elementwise.arithmetic import add_n
from nnlayers.functions.indexing.gathering import take_on_axis
from nnlayers.functions.reductions import reduction
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.function import INDEX_DTYPE
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Shape, as_shape
from nnlayers.graph.tables import table
from nnlayers.graph.variable import Variable

__all__ = ["adaptive_separable_convolution", "patch_correlation"]

Sizes = int | Sequence[int]


def _shifted_places(shifts: range, width: int) -> np.ndarray:
    return np.add.outer(shifts, np.arange(width))


def _neighbours(x: Variable, down: range, across: range, size: Shape) -> list[Variable]:
    """For each `j` in `down`, `y[n, c, i, h, w] = x[n, c, h + j, w + across[i]]` of `size`."""
    height, width = size
    places = table((len(across), width), INDEX_DTYPE, _shifted_places, across, width)
    columns = take_on_axis(x, places, 3)
    columns = views.transpose(columns, (0, 1, 3, 2, 4))
    return [part(columns, 3, j, j + height) for j in down]


def _with_axis(x: Variable, axis: int) -> Variable:
    return views.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@operation("AdaptiveSeparableConvolution")
def adaptive_separable_convolution(
    x: Variable, vertical_kernel: Variable, horizontal_kernel: Variable
) -> Variable:
    """`y[c, h, w] = sum(vertical[j, h, w] * horizontal[i, h, w] * x[c, h + j, w + i])`.

    (B, C, H, W) with kernels (B, J, H', W') and (B, I, H', W') gives (B, C, H', W'), where H' is
    `H - J + 1` and W' is `W - I + 1`. Of larger kernel maps, the top left corner is read.
    """
    kernels = (vertical_kernel, horizontal_kernel)

    def misfit(reason: str) -> ValueError:
        shapes = f"x {x.shape} and the kernels {kernels[0].shape} and {kernels[1].shape}"
        return ValueError(f"{shapes} {reason}")

    if any(v.ndim != 4 or v.shape[0] != x.shape[0] for v in (x, *kernels)):
        raise misfit("must have four axes and one batch size")
    rows, columns = (kernel.shape[1] for kernel in kernels)
    size = (x.shape[2] - rows + 1, x.shape[3] - columns + 1)
    too_small = (have < n for k in kernels for have, n in zip(k.shape[2:], size, strict=True))
    if any(n < 1 for n in (rows, columns, *size)) or any(too_small):
        raise misfit(f"do not fit: each of {size} outputs needs its own kernels")
    corner = (slice(None), slice(None), *map(slice, size))
    vertical, horizontal = (_with_axis(views.window(kernel, *corner), 1) for kernel in kernels)
    lines = _neighbours(x, range(rows), range(columns), size)
    with widened():
        pairs = zip(split(vertical, 2), lines, strict=True)
        terms = [weight * reduction.sum(line * horizontal, 2) for weight, line in pairs]
    return add_n(*terms)


@operation("PatchCorrelation")
def patch_correlation(
    x1: Variable,
    x2: Variable,
    patch: Sizes = (1, 1),
    shift: Sizes = (0, 0),
    patch_step: Sizes = (1, 1),
    shift_step: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    channel_last: bool = False,
) -> Variable:
    """`y[s, o] = sum(x1[c, o * patch_step + k] * x2[c, o * patch_step + k + s])` over c and k.

    (N, C, H, W) twice gives (N, *S, H', W'), or with `channel_last` (N, H', W', *S). `k` covers a
    `patch`, and `s` goes from `-shift` up to `shift` by `shift_step`. Each of these is one number
    or (vertical, horizontal), as is `padding`, which may also be (top, bottom, left, right).
    Outside the images lie zeros.
    """
    if x1.ndim != 4 or x1.shape != x2.shape:
        raise ValueError(f"x1 and x2 must have one shape of 4 axes, got {x1.shape} and {x2.shape}")
    margins = as_shape(padding, "padding")
    if len(margins) not in (1, 2, 4):
        raise ValueError(f"padding must have 1, 2 or 4 entries, got {padding}")
    widths = np.repeat(margins, 4 // len(margins)).reshape(2, 2)
    reach, steps = per_axis(shift, 2, 0, "shift", least=0), per_axis(shift_step, 2, 1, "shift_step")
    if channel_last:
        x1, x2 = channels_first(x1), channels_first(x2)
    x1, x2 = padded(x1, widths.tolist()), padded(x2, (widths.T + reach).T.tolist())
    down, across = (range(0, 2 * n + 1, step) for n, step in zip(reach, steps, strict=True))
    with widened():
        lines = _neighbours(x2, down, across, x1.shape[2:])
        products = stack(*(reduction.sum(_with_axis(x1, 2) * line, 1) for line in lines), axis=1)
    y = sum_pooling(
        products, per_axis(patch, 2, 1, "patch"), per_axis(patch_step, 2, 1, "patch_step")
    )
    return views.transpose(y, (0, 3, 4, 1, 2)) if channel_last else y
