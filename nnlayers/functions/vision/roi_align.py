"""RoI align: pooling over boxes whose corners are not whole pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnlayers.functions.arrays.slicing import part
from nnlayers.functions.convolutions.windows import channels_first, per_axis
from nnlayers.functions.indexing.rows import checked_index
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.function import Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Shape, Spec, channels_last
from nnlayers.graph.variable import Variable
from nnlayers.plan.choose import ZeroOnEmpty
from nnlayers.plan.fallback import FastReference

__all__ = ["roi_align"]


class OverRegions(FastReference, ZeroOnEmpty, Function):
    """Joins `images` (N, C, H, W) and `bins` (K, C, h, w), linearly.

    The second and third inputs give each box's image (K,) and its corners (K, 4) in pixels, as
    left, top, right and bottom. A box that is not finite meets no pixel.
    """

    roles = (Role.VALUE, Role.INDEX, Role.STORED)

    def __init__(self, images: Shape, bins: Shape, samples: int) -> None:
        self.images, self.bins, self.samples = images, bins, samples

    def _weights(self, start: float, stop: float, axis: int) -> tuple[slice, np.ndarray]:
        """The pixels that a box covers on one axis, and each bin's weights for them."""
        n, bins = self.images[axis], self.bins[axis]
        count = self.samples if self.samples > 0 else max(math.ceil((stop - start) / bins), 1)
        step = (stop - start) / bins / count
        first, last = 0.0, float(bins) * count
        if step > 0:  # A box may be far larger than the image.
            first, last = max(first, (-1 - start) // step - 1), min(last, (n - start) // step + 1)
        sample = first + np.arange(max(last - first, 0))
        place = start + (sample + 0.5) * step
        inside = (place >= -1) & (place <= n)
        owner, place = np.minimum(sample[inside] // count, bins - 1), place[inside].clip(0, n - 1)
        pixels = np.arange(int(place.min(initial=n)), min(int(place.max(initial=0)) + 2, n))
        weights = np.zeros((bins, len(pixels)))
        np.add.at(weights, owner.astype(int), np.maximum(1 - abs(place[:, None] - pixels), 0))
        return slice(pixels.min(initial=n), pixels.max(initial=0) + 1), weights / count

    def _boxes(self, inputs: Arrays) -> Iterator[tuple[int, Any, np.ndarray, np.ndarray]]:
        """Each box's number, its crop of the images, and the weights of its rows and columns."""
        values, images, corners = inputs
        for box in np.flatnonzero(np.isfinite(corners).all(1)):
            left, top, right, bottom = corners[box].tolist()
            (rows, down), (columns, across) = (
                self._weights(top, bottom, 2),
                self._weights(left, right, 3),
            )
            crop = (images[box], ..., rows, columns)
            yield int(box), crop, down.astype(values.dtype), across.astype(values.dtype)


class PoolRegions(OverRegions):
    """The bins from the images."""

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(self.bins, inputs[0].dtype),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        outputs[0][...] = 0
        for box, crop, down, across in self._boxes(inputs):
            outputs[0][box] = down @ inputs[0][crop] @ across.T

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        spread = SpreadRegions(self.images, self.bins, self.samples)
        return spread(grads[0], *inputs[1:]), None, None


class SpreadRegions(OverRegions):
    """The images' gradient from that of the bins."""

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(self.images, self.context.wide_dtype),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        outputs[0][...] = 0
        for box, crop, down, across in self._boxes(inputs):
            outputs[0][crop] += down.T @ inputs[0][box] @ across

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return PoolRegions(self.images, self.bins, self.samples)(grads[0], *inputs[1:]), None, None


@operation("RoiAlign")
def roi_align(
    input: Variable,
    boxes: Variable,
    output_size: Sequence[int],
    spatial_scale: Sequence[float] = (1.0, 1.0),
    sampling_ratio: int | None = None,
    channel_last: bool | None = None,
) -> Variable:
    """Each box cut into `output_size` bins, and each bin's mean over bilinear samples.

    (N, C, H, W) and boxes (K, 5) give (K, C, *output_size). A box is (image, left, top, right,
    bottom), and has no gradient. `spatial_scale` (vertical, horizontal) turns it into pixels, of
    which the first spans 0 to 1. A bin has `sampling_ratio` samples along each axis, by default its
    size rounded up. A sample over half a pixel outside the image counts as 0.
    """
    if input.ndim != 4 or boxes.shape[1:] != (5,):
        raise ValueError(
            f"input must have 4 axes and boxes be (K, 5), got {input.shape} and {boxes.shape}"
        )
    if np.shape(spatial_scale) not in ((), (2,)):
        raise ValueError(f"spatial_scale must be one number or two, got {spatial_scale}")
    x = channels_first(input) if channel_last else input
    bins = (boxes.shape[0], x.shape[1], *per_axis(output_size, 2, 1, "output_size"))
    first_column = views.reshape(part(boxes, 1, 0, 1), bins[:1])
    image = checked_index(first_column, size=x.shape[0], what="roi_align: image")
    with widened():
        scales = np.resize(np.flip(spatial_scale), 4).astype(CONTEXT.get().dtype)
        corners = part(boxes, 1, 1, None) * scales - 0.5
    y: Variable = PoolRegions(x.shape, bins, int(sampling_ratio or 0))(x, image, corners)
    return views.transpose(y, channels_last(4)) if channel_last else y
