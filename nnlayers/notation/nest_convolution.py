"""Recognises a nest that is a convolution or one of its gradients, and calls the built-in one.

Of its three arrays, the image has subscripts such as `2 * r + p - 1`. The maps have `r`, the
weights have `p`, and both are whole. Any of the three may be the nest's output.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnlayers.functions.arrays.slicing import padded, part
from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionWeightGrad,
)
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph import views
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.ir.affine import Affine
from nnlayers.ir.nest import Nest
from nnlayers.notation.whole_arrays import WholeArray, whole_axes

#: With fewer channels and filters, a convolution's tiles are mostly empty, and a generated kernel
#: also fuses with its neighbours.
_FEWEST_CHANNELS = 8
_MOST_SPATIAL_AXES = 3
#: The place of the nest's output among its arrays, after the two reads.
_OUTPUT = 2
Variables = list[int]


class _Spatial(NamedTuple):
    """An axis of the image, read at `stride * position + dilation * tap + offset`."""

    axis: int
    #: Each is one loop variable, or none.
    position: Variables
    tap: Variables
    stride: int
    dilation: int
    offset: int


class _Roles(NamedTuple):
    """The loop variables of each role, and the axis of the image that each whole one has."""

    groups: Variables
    batch: Variables
    channels: Variables
    filters: Variables
    spatial: list[_Spatial]
    axes: dict[int, int]


def as_convolution(nest: Nest, inputs: Sequence[Variable]) -> Variable | None:
    """The output of `nest`, which sums the product of its two reads, if it is a convolution."""
    arrays = [(read.subscripts, nest.operands[read.operand]) for read in nest.reads]
    arrays.append((nest.target, nest.shape))
    whole = {i: vs for i, x in enumerate(arrays) if (vs := whole_axes(nest, *x)) is not None}
    if len(whole) != 2 or nest.guards or any(read.padding for read in nest.reads):
        return None
    (image,) = {0, 1, _OUTPUT} - whole.keys()
    options = [
        (roles, maps, weights)
        for maps, weights in (tuple(whole), tuple(whole)[::-1])
        if (roles := _roles(nest, *arrays[image], whole[maps], whole[weights]))
    ]
    if not options:
        return None
    # Positions and taps can trade places, and the kernels expect the taps to be the fewer.
    roles, maps, weights = min(
        options, key=lambda option: nest.count(v for s in option[0].spatial for v in s.tap)
    )
    if max(nest.count(roles.channels), nest.count(roles.filters)) < _FEWEST_CHANNELS:
        return None
    convolution = _Convolution(nest, roles, arrays[image][1])
    given = [inputs[read.operand] for read in nest.reads]
    if image == _OUTPUT:
        return convolution.image(given[maps], whole[maps], given[weights], whole[weights])
    if maps == _OUTPUT:
        return convolution.maps(given[image], given[weights], whole[weights], whole[maps])
    return convolution.weights(given[image], given[maps], whole[maps], whole[weights])


def _roles(
    nest: Nest, subscripts: Sequence[Affine], shape: Shape, maps: Variables, weights: Variables
) -> _Roles | None:
    axes, spatial = {}, []
    used: Variables = []
    for axis, (subscript, size) in enumerate(zip(subscripts, shape, strict=True)):
        terms = {v: c for v, c in subscript.terms if nest.extents[v] > 1}
        used += terms
        if whole_axes(nest, [subscript], (size,)) is not None:
            axes.update(dict.fromkeys(terms, axis))
            continue
        position = [v for v in terms if v in maps and v not in weights]
        tap = [v for v in terms if v in weights and v not in maps]
        if max(len(position), len(tap)) > 1 or len(position + tap) < len(terms):
            return None
        stride, dilation = (terms[vs[0]] if vs else 1 for vs in (position, tap))
        spatial.append(_Spatial(axis, position, tap, stride, dilation, subscript.offset))
    shared = [v for v in maps if v in weights]
    roles = _Roles(
        groups=[v for v in axes if v in shared],
        batch=[v for v in axes if v in maps and v not in shared],
        channels=[v for v in axes if v in weights and v not in shared],
        filters=[v for v in shared if v not in used],
        spatial=spatial,
        axes=axes,
    )
    moving = [v for v, extent in enumerate(nest.extents) if extent > 1]
    all_placed = sorted(used + roles.filters) == moving and {*axes} <= {*maps, *weights}
    fits = 0 < len(spatial) <= _MOST_SPATIAL_AXES and min(s.stride for s in spatial) > 0
    return roles if all_placed and fits else None


class _Convolution:
    """Brings the nest's arrays to (N, C, *spatial) and (K, C / groups, *kernel), and back."""

    def __init__(self, nest: Nest, roles: _Roles, image_shape: Shape) -> None:
        self.nest, self.roles, self.groups = nest, roles, nest.count(roles.groups)
        spatial = roles.spatial
        self._map_axes = [roles.batch, roles.groups + roles.filters, *(s.position for s in spatial)]
        self._weight_axes = [
            roles.groups + roles.filters,
            roles.channels,
            *(s.tap for s in spatial),
        ]
        leading = [roles.axes[v] for v in roles.batch + roles.groups + roles.channels]
        order = leading + [s.axis for s in spatial]
        self._image_order = [axis for axis in range(len(image_shape)) if axis not in order] + order
        kernel = tuple(nest.count(s.tap) for s in spatial)
        self.windows = Windows(
            input=tuple(image_shape[s.axis] for s in spatial),
            output=tuple(nest.count(s.position) for s in spatial),
            kernel=kernel,
            stride=tuple(s.stride for s in spatial),
            # Taps that run backwards are flipped, so the last of them comes first.
            pad=tuple(
                -s.offset - min(s.dilation, 0) * (k - 1)
                for s, k in zip(spatial, kernel, strict=True)
            ),
            dilation=tuple(abs(s.dilation) for s in spatial),
        )

    def maps(self, image: Variable, w: Variable, of_w: Variables, wanted: Variables) -> Variable:
        x, windows = self._images(image)
        w = self._flipped(self._grouped(w, of_w, self._weight_axes))
        y = ConvolutionForward(windows, self.groups)(x, w)
        return self._ungrouped(y, self._map_axes, wanted)

    def weights(self, image: Variable, y: Variable, of_y: Variables, wanted: Variables) -> Variable:
        x, windows = self._images(image)
        w = ConvolutionWeightGrad(windows, self.groups)(x, self._grouped(y, of_y, self._map_axes))
        return self._ungrouped(self._flipped(w), self._weight_axes, wanted)

    def image(self, y: Variable, of_y: Variables, w: Variable, of_w: Variables) -> Variable | None:
        if min(self.windows.pad) < 0:
            return None
        w = self._flipped(self._grouped(w, of_w, self._weight_axes))
        y = self._grouped(y, of_y, self._map_axes)
        x = ConvolutionInputGrad(self.windows, self.groups)(y, w)
        order = self._image_order
        x = views.reshape(x, [self.nest.shape[axis] for axis in order])
        return views.transpose(x, [order.index(axis) for axis in range(len(order))])

    def _images(self, image: Variable) -> tuple[Variable, Windows]:
        """The image with equal padding at both ends of each axis, which libraries need."""
        windows, batch = self.windows, self.nest.count(self.roles.batch)
        x = views.reshape(views.transpose(image, self._image_order), (batch, -1, *windows.input))
        pads, widths = [], []
        axes = zip(windows.input, windows.spans, windows.stride, windows.pad, strict=True)
        for axis, (size, span, stride, pad) in enumerate(axes, 2):
            if pad >= 0 and 0 <= size + 2 * pad - span < stride:
                pads.append(pad)
                widths.append((0, 0))
                continue
            x, before = part(x, axis, max(-pad, 0), max(span - pad, 0)), min(max(pad, 0), span)
            pads.append(0)
            widths.append((before, span - before - x.shape[axis]))
        x = padded(x, widths)
        return x, windows._replace(input=x.shape[2:], pad=tuple(pads))

    def _flipped(self, w: Variable) -> Variable:
        for axis, spatial in enumerate(self.roles.spatial, 2):
            if spatial.dilation < 0:
                w = part(w, axis, None, None, -1)
        return w

    def _grouped(self, x: Variable, variables: Variables, axes: list[Variables]) -> Variable:
        return WholeArray(x, variables, self.nest.extents).grouped(axes)

    def _ungrouped(self, x: Variable, axes: list[Variables], wanted: Variables) -> Variable:
        x = self._grouped(x, [v for group in axes for v in group], [[v] for v in wanted])
        return views.reshape(x, self.nest.shape)
