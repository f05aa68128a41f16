"""The shapes and default values of the weights of affine and convolution layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnlayers.functions.convolutions.windows import per_axis
from nnlayers.graph.spec import Shape, as_axis, as_shape
from nnlayers.graph.variable import Variable
from nnlayers.initializer import Rng, UniformInitializer, calc_uniform_lim_glorot
from nnlayers.parameter import Initializer
from nnlayers.parametric_functions.scoping import Transform, trainable

Kernel = int | Sequence[int]


def or_default(given: Initializer, default: Initializer) -> Initializer:
    return default if given is None else given


def glorot(inputs: int, outputs: int, rng: Rng, kernel: Sequence[int] = ()) -> UniformInitializer:
    return UniformInitializer(calc_uniform_lim_glorot(inputs, outputs, kernel), rng)


class Weights(NamedTuple):
    """How to make a layer's `W` and `b`."""

    shape: Shape
    outputs: Shape
    initializer: Initializer

    def weight(self, fixed: bool, apply: Transform = None) -> Variable:
        return trainable("W", self.shape, self.initializer, fixed, apply)

    def bias(
        self, wanted: bool, initializer: Initializer, fixed: bool, apply: Transform = None
    ) -> Variable | None:
        return trainable("b", self.outputs, initializer, fixed, apply) if wanted else None

    def starting_at(self, initializer: Initializer) -> Weights:
        """These weights with `initializer`, unless that is None."""
        return self._replace(initializer=or_default(initializer, self.initializer))


def affine_weights(
    inp: Variable, n_outmaps: int | Sequence[int], base_axis: int, rng: Rng
) -> Weights:
    outputs = as_shape(n_outmaps, "affine: n_outmaps")
    inputs = math.prod(inp.shape[as_axis(base_axis, inp.ndim, "affine: base_axis") :])
    return Weights((inputs, *outputs), outputs, glorot(inputs, math.prod(outputs), rng))


def channels_of(inp: Variable, base_axis: int, channel_last: bool = False) -> int:
    return inp.shape[as_axis(-1 if channel_last else base_axis, inp.ndim, "base_axis")]


def kernel_of(inp: Variable, base_axis: int, kernel: Kernel) -> Shape:
    """One size for each spatial axis of `inp`. A number serves for all."""
    count = inp.ndim - as_axis(base_axis, inp.ndim, "base_axis") - 1
    if count < 1:
        raise ValueError(
            f"inp of shape {inp.shape} has no spatial axis after base_axis={base_axis}"
        )
    return per_axis(kernel, count, 1, f"kernel, for inp of shape {inp.shape},")


def convolution_weights(
    inp: Variable,
    base_axis: int,
    outmaps: int,
    kernel: Kernel,
    rng: Rng,
    group: int = 1,
    channel_last: bool = False,
    transposed: bool = False,
) -> Weights:
    """If `transposed`, as for a deconvolution, the inputs and the outputs change places in `W`."""
    kernel, channels = kernel_of(inp, base_axis, kernel), channels_of(inp, base_axis, channel_last)
    (outmaps,) = as_shape((outmaps,), "outmaps")
    if group < 1 or channels % group or outmaps % group:
        raise ValueError(f"group {group} must divide both {channels} and {outmaps} channels")
    rows, columns = (channels, outmaps) if transposed else (outmaps, channels)
    depth = columns // int(group)
    shape = (rows, *kernel, depth) if channel_last else (rows, depth, *kernel)
    return Weights(shape, (outmaps,), glorot(channels, outmaps, rng, kernel))
