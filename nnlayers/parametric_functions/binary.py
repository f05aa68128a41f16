"""Layers whose weights are signs or powers of two. `W` keeps the real values that are trained."""

from __future__ import annotations

from collections.abc import Sequence

import nnlayers.functions as F
from nnlayers.functions.convolutions.windows import Sizes
from nnlayers.graph.variable import Variable
from nnlayers.initializer import Rng
from nnlayers.parameter import Initializer
from nnlayers.parametric_functions.scoping import parametric_function_api, untrainable
from nnlayers.parametric_functions.weights import (
    Kernel,
    Weights,
    affine_weights,
    convolution_weights,
    or_default,
)

__all__ = [
    "binary_connect_affine",
    "binary_connect_convolution",
    "binary_weight_affine",
    "binary_weight_convolution",
    "inq_affine",
    "inq_convolution",
]


def _real_and_binary(
    weights: Weights, w_init: Initializer, wb_init: Initializer, fixed: bool
) -> tuple[Variable, Variable]:
    w = weights.starting_at(w_init).weight(fixed)
    return w, untrainable("Wb", weights.shape, or_default(wb_init, weights.initializer))


@parametric_function_api("bicon_affine")
def binary_connect_affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    base_axis: int = 1,
    quantize_zero_to: float = 1.0,
    w_init: Initializer = None,
    wb_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`F.binary_connect_affine` with `W` and `b` as in `affine`, and the untrainable signs `Wb`."""
    weights = affine_weights(inp, n_outmaps, base_axis, rng)
    w, signs = _real_and_binary(weights, w_init, wb_init, fix_parameters)
    b = weights.bias(with_bias, b_init, fix_parameters)
    return F.binary_connect_affine(inp, w, signs, b, base_axis, quantize_zero_to)


@parametric_function_api("bicon_conv")
def binary_connect_convolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    quantize_zero_to: float = 1.0,
    w_init: Initializer = None,
    wb_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`F.binary_connect_convolution` with `W`, `b` and the untrainable signs `Wb`."""
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group)
    w, signs = _real_and_binary(weights, w_init, wb_init, fix_parameters)
    b = weights.bias(with_bias, b_init, fix_parameters)
    geometry = (base_axis, pad, stride, dilation, group)
    return F.binary_connect_convolution(inp, w, signs, b, *geometry, quantize_zero_to)


@parametric_function_api("bwn_affine")
def binary_weight_affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    base_axis: int = 1,
    quantize_zero_to: float = 1.0,
    w_init: Initializer = None,
    wb_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`F.binary_weight_affine` with `W`, `b`, and the untrainable signs `Wb` and scales `alpha`."""
    weights = affine_weights(inp, n_outmaps, base_axis, rng)
    w, signs = _real_and_binary(weights, w_init, wb_init, fix_parameters)
    alpha = untrainable("alpha", weights.outputs)
    b = weights.bias(with_bias, b_init, fix_parameters)
    return F.binary_weight_affine(inp, w, signs, alpha, b, base_axis, quantize_zero_to)


@parametric_function_api("bwn_conv")
def binary_weight_convolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    quantize_zero_to: float = 1.0,
    w_init: Initializer = None,
    wb_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`F.binary_weight_convolution` with `W`, `b`, and the untrainable `Wb` and `alpha`."""
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group)
    w, signs = _real_and_binary(weights, w_init, wb_init, fix_parameters)
    alpha = untrainable("alpha", weights.outputs)
    b = weights.bias(with_bias, b_init, fix_parameters)
    geometry = (base_axis, pad, stride, dilation, group)
    return F.binary_weight_convolution(inp, w, signs, alpha, b, *geometry, quantize_zero_to)


@parametric_function_api("inq_affine")
def inq_affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    base_axis: int = 1,
    num_bits: int = 4,
    inq_iterations: Sequence[int] = (),
    selection_algorithm: str = "random",
    seed: int = -1,
    w_init: Initializer = None,
    i_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`F.inq_affine` with `W`, `b` and the untrainable `I`, which is 1 where `W` is fixed."""
    weights = affine_weights(inp, n_outmaps, base_axis, rng).starting_at(w_init)
    w, fixed = weights.weight(fix_parameters), untrainable("I", weights.shape, i_init)
    b = weights.bias(with_bias, b_init, fix_parameters)
    schedule = (num_bits, inq_iterations, selection_algorithm, seed)
    return F.inq_affine(inp, w, fixed, b, base_axis, *schedule)


@parametric_function_api("inq_conv")
def inq_convolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    num_bits: int = 4,
    inq_iterations: Sequence[int] = (),
    selection_algorithm: str = "random",
    seed: int = -1,
    w_init: Initializer = None,
    i_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`F.inq_convolution` with `W`, `b` and the untrainable `I`, which is 1 where `W` is fixed."""
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group)
    w = weights.starting_at(w_init).weight(fix_parameters)
    fixed = untrainable("I", weights.shape, i_init)
    b = weights.bias(with_bias, b_init, fix_parameters)
    schedule = (num_bits, inq_iterations, selection_algorithm, seed)
    return F.inq_convolution(inp, w, fixed, b, base_axis, pad, stride, dilation, group, *schedule)
