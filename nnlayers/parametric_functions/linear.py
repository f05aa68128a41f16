"""Affine, convolution and embedding layers.

By default `W` starts uniform within ±sqrt(6 / (kernel volume * (inputs + outputs))), and `b` at 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import nnlayers.functions as F
from nnlayers.functions.convolutions.windows import Sizes
from nnlayers.graph.variable import Variable
from nnlayers.initializer import ConstantInitializer, Rng, UniformInitializer
from nnlayers.parameter import Initializer
from nnlayers.parametric_functions.scoping import Transform, parametric_function_api, trainable
from nnlayers.parametric_functions.weights import (
    Kernel,
    Weights,
    affine_weights,
    channels_of,
    convolution_weights,
    glorot,
    kernel_of,
    or_default,
)

__all__ = [
    "affine",
    "convolution",
    "deconvolution",
    "deformable_convolution",
    "depthwise_convolution",
    "depthwise_deconvolution",
    "embed",
    "prelu",
]


@parametric_function_api("affine")
def affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    base_axis: int = 1,
    w_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    apply_w: Transform = None,
    apply_b: Transform = None,
) -> Variable:
    """`F.affine` with parameters `W` (inputs, *n_outmaps) and `b` (*n_outmaps)."""
    weights = affine_weights(inp, n_outmaps, base_axis, rng).starting_at(w_init)
    w = weights.weight(fix_parameters, apply_w)
    return F.affine(inp, w, weights.bias(with_bias, b_init, fix_parameters, apply_b), base_axis)


@parametric_function_api("conv")
def convolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    channel_last: bool = False,
    w_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    apply_w: Transform = None,
    apply_b: Transform = None,
) -> Variable:
    """`F.convolution` with parameters `W` (outmaps, channels / group, *kernel) and `b`."""
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group, channel_last)
    w = weights.starting_at(w_init).weight(fix_parameters, apply_w)
    b = weights.bias(with_bias, b_init, fix_parameters, apply_b)
    return F.convolution(inp, w, b, base_axis, pad, stride, dilation, group, channel_last)


@parametric_function_api("deconv")
def deconvolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    channel_last: bool = False,
    output_padding: Sizes = None,
    w_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    apply_w: Transform = None,
    apply_b: Transform = None,
) -> Variable:
    """`F.deconvolution` with parameters `W` (channels, outmaps / group, *kernel) and `b`."""
    weights = convolution_weights(
        inp, base_axis, outmaps, kernel, rng, group, channel_last, transposed=True
    )
    w = weights.starting_at(w_init).weight(fix_parameters, apply_w)
    b = weights.bias(with_bias, b_init, fix_parameters, apply_b)
    return F.deconvolution(
        inp, w, b, base_axis, pad, stride, dilation, group, channel_last, output_padding
    )


@parametric_function_api("deformable_conv")
def deformable_convolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    offset: Variable,
    mask: Variable | None = None,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    deformable_group: int = 1,
    channel_last: bool = False,
    w_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    apply_w: Transform = None,
    apply_b: Transform = None,
) -> Variable:
    """`F.deformable_convolution` with the parameters of `convolution`."""
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group, channel_last)
    w = weights.starting_at(w_init).weight(fix_parameters, apply_w)
    b = weights.bias(with_bias, b_init, fix_parameters, apply_b)
    geometry = (base_axis, pad, stride, dilation, group, deformable_group, channel_last)
    return F.deformable_convolution(inp, w, offset, mask, b, *geometry)


@parametric_function_api("depthwise_conv")
def depthwise_convolution(
    inp: Variable,
    kernel: Kernel,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    multiplier: int = 1,
    w_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`F.depthwise_convolution` with parameters `W` (channels * multiplier, *kernel) and `b`."""
    channels, kernel = channels_of(inp, base_axis), kernel_of(inp, base_axis, kernel)
    outmaps = channels * multiplier
    weights = Weights((outmaps, *kernel), (outmaps,), glorot(channels, outmaps, rng, kernel))
    w = weights.starting_at(w_init).weight(fix_parameters)
    b = weights.bias(with_bias, b_init, fix_parameters)
    return F.depthwise_convolution(inp, w, b, base_axis, pad, stride, dilation, multiplier)


@parametric_function_api("depthwise_deconv")
def depthwise_deconvolution(
    inp: Variable,
    kernel: Kernel,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    divisor: int = 1,
    w_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`F.depthwise_deconvolution` with `W` (channels, *kernel) and `b` (channels / divisor)."""
    channels, kernel = channels_of(inp, base_axis), kernel_of(inp, base_axis, kernel)
    if divisor < 1 or channels % divisor:
        raise ValueError(
            f"depthwise_deconvolution: divisor {divisor} must divide {channels} channels"
        )
    default = glorot(channels, channels, rng, kernel)
    weights = Weights((channels, *kernel), (channels // divisor,), or_default(w_init, default))
    w, b = weights.weight(fix_parameters), weights.bias(with_bias, b_init, fix_parameters)
    return F.depthwise_deconvolution(inp, w, b, base_axis, pad, stride, dilation, divisor)


@parametric_function_api("embed")
def embed(
    inp: Variable,
    n_inputs: int,
    n_features: int,
    initializer: Initializer = None,
    fix_parameters: bool = False,
    apply_w: Transform = None,
) -> Variable:
    """`F.embed` with the table `W` (n_inputs, n_features), by default uniform within ±sqrt(3)."""
    initializer = or_default(initializer, UniformInitializer((-math.sqrt(3), math.sqrt(3))))
    return F.embed(
        inp, trainable("W", (n_inputs, n_features), initializer, fix_parameters, apply_w)
    )


@parametric_function_api("prelu")
def prelu(
    inp: Variable,
    base_axis: int = 1,
    shared: bool = True,
    fix_parameters: bool = False,
    slope_init: Initializer = None,
) -> Variable:
    """`F.prelu` with `slope`, which starts at 0.25: one if `shared`, or else one per channel."""
    shape = () if shared else (channels_of(inp, base_axis),)
    slope = trainable(
        "slope", shape, or_default(slope_init, ConstantInitializer(0.25)), fix_parameters
    )
    return F.prelu(inp, slope, base_axis)
