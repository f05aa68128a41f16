"""Affine, convolution and embedding layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import nnlayers.functions as F
from nnlayers.graph.spec import as_axis, as_shape
from nnlayers.graph.variable import Variable
from nnlayers.initializer import Rng, UniformInitializer, calc_uniform_lim_glorot
from nnlayers.parameter import Initializer
from nnlayers.parametric_functions.scoping import Transform, parametric_function_api, trainable

__all__ = ["affine", "convolution", "embed"]

Sizes = Sequence[int] | None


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
    outputs = as_shape(n_outmaps, "affine: n_outmaps")
    inputs = math.prod(inp.shape[as_axis(base_axis, inp.ndim, "affine: base_axis") :])
    if w_init is None:
        w_init = UniformInitializer(calc_uniform_lim_glorot(inputs, math.prod(outputs)), rng)
    w = trainable("W", (inputs, *outputs), w_init, fix_parameters, apply_w)
    b = trainable("b", outputs, b_init, fix_parameters, apply_b) if with_bias else None
    return F.affine(inp, w, b, base_axis)


@parametric_function_api("conv")
def convolution(
    inp: Variable,
    outmaps: int,
    kernel: Sequence[int],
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
    channels = inp.shape[as_axis(-1 if channel_last else base_axis, inp.ndim, "convolution: axis")]
    kernel = as_shape(kernel, "convolution: kernel")
    if w_init is None:
        w_init = UniformInitializer(calc_uniform_lim_glorot(channels, outmaps, kernel), rng)
    shape = (*kernel, channels // group) if channel_last else (channels // group, *kernel)
    w = trainable("W", (outmaps, *shape), w_init, fix_parameters, apply_w)
    b = trainable("b", (outmaps,), b_init, fix_parameters, apply_b) if with_bias else None
    return F.convolution(inp, w, b, base_axis, pad, stride, dilation, group, channel_last)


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
    if initializer is None:
        initializer = UniformInitializer((-math.sqrt(3), math.sqrt(3)))
    w = trainable("W", (n_inputs, n_features), initializer, fix_parameters, apply_w)
    return F.embed(inp, w)
