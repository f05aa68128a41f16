"""Layers that quantise or prune their weights.

`W` and `b` keep the real values that are trained. After each forward, the untrainable `W_q` and
`b_q` hold the values that were used. An argument that ends in `_w` or `_b` goes to the quantiser of
`W` or of `b`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import nnlayers.functions as F
from nnlayers.functions.convolutions.windows import Sizes
from nnlayers.graph.context import AUTO_FORWARD
from nnlayers.graph.variable import Variable
from nnlayers.initializer import Rng
from nnlayers.parameter import Initializer
from nnlayers.parametric_functions.scoping import Transform, parametric_function_api, untrainable
from nnlayers.parametric_functions.weights import (
    Kernel,
    Weights,
    affine_weights,
    convolution_weights,
)

__all__ = [
    "fixed_point_quantized_affine",
    "fixed_point_quantized_convolution",
    "pow2_quantized_affine",
    "pow2_quantized_convolution",
    "pruned_affine",
    "pruned_convolution",
]


def using(function: Callable[..., Variable], enabled: bool, *arguments: Any) -> Transform:
    return (lambda x: function(x, *arguments)) if enabled else None


def _recorded(name: str, initializer: Initializer, rounding: Transform, x: Variable) -> Variable:
    if rounding is None:
        return x
    record = untrainable(name, x.shape, initializer)
    used = rounding(x)
    if AUTO_FORWARD.get():
        record.data.copy_from(used.data)
    used.data = record.data
    return used


def rounded(
    weights: Weights,
    with_bias: bool,
    b_init: Initializer,
    fixed: bool,
    round_w: Transform,
    round_b: Transform,
) -> tuple[Variable, Variable | None]:
    w = weights.weight(fixed, partial(_recorded, "W_q", weights.initializer, round_w))
    return w, weights.bias(with_bias, b_init, fixed, partial(_recorded, "b_q", b_init, round_b))


@parametric_function_api("fp_quantized_affine")
def fixed_point_quantized_affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    base_axis: int = 1,
    w_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    quantize_w: bool = True,
    sign_w: bool = True,
    n_w: int = 8,
    delta_w: float = 0.0625,
    ste_fine_grained_w: bool = True,
    quantize_b: bool = True,
    sign_b: bool = True,
    n_b: int = 8,
    delta_b: float = 0.0625,
    ste_fine_grained_b: bool = True,
) -> Variable:
    """`affine`, with its parameters passed through `F.fixed_point_quantize`."""
    round_w = using(
        F.fixed_point_quantize, quantize_w, sign_w, n_w, delta_w, True, ste_fine_grained_w
    )
    round_b = using(
        F.fixed_point_quantize, quantize_b, sign_b, n_b, delta_b, True, ste_fine_grained_b
    )
    weights = affine_weights(inp, n_outmaps, base_axis, rng).starting_at(w_init)
    w, b = rounded(weights, with_bias, b_init, fix_parameters, round_w, round_b)
    return F.affine(inp, w, b, base_axis)


@parametric_function_api("fp_quantized_conv")
def fixed_point_quantized_convolution(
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
    quantize_w: bool = True,
    sign_w: bool = True,
    n_w: int = 8,
    delta_w: float = 0.0625,
    ste_fine_grained_w: bool = True,
    quantize_b: bool = True,
    sign_b: bool = True,
    n_b: int = 8,
    delta_b: float = 0.0625,
    ste_fine_grained_b: bool = True,
) -> Variable:
    """`convolution`, with its parameters passed through `F.fixed_point_quantize`."""
    round_w = using(
        F.fixed_point_quantize, quantize_w, sign_w, n_w, delta_w, True, ste_fine_grained_w
    )
    round_b = using(
        F.fixed_point_quantize, quantize_b, sign_b, n_b, delta_b, True, ste_fine_grained_b
    )
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group, channel_last)
    weights = weights.starting_at(w_init)
    w, b = rounded(weights, with_bias, b_init, fix_parameters, round_w, round_b)
    return F.convolution(inp, w, b, base_axis, pad, stride, dilation, group, channel_last)


@parametric_function_api("pow2_quantized_affine")
def pow2_quantized_affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    base_axis: int = 1,
    w_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    quantize_w: bool = True,
    sign_w: bool = True,
    with_zero_w: bool = False,
    n_w: int = 8,
    m_w: int = 2,
    ste_fine_grained_w: bool = True,
    quantize_b: bool = True,
    sign_b: bool = True,
    with_zero_b: bool = False,
    n_b: int = 8,
    m_b: int = 2,
    ste_fine_grained_b: bool = True,
) -> Variable:
    """`affine`, with its parameters passed through `F.pow2_quantize`."""
    round_w = using(
        F.pow2_quantize, quantize_w, sign_w, with_zero_w, n_w, m_w, True, ste_fine_grained_w
    )
    round_b = using(
        F.pow2_quantize, quantize_b, sign_b, with_zero_b, n_b, m_b, True, ste_fine_grained_b
    )
    weights = affine_weights(inp, n_outmaps, base_axis, rng).starting_at(w_init)
    w, b = rounded(weights, with_bias, b_init, fix_parameters, round_w, round_b)
    return F.affine(inp, w, b, base_axis)


@parametric_function_api("pow2_quantized_conv")
def pow2_quantized_convolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    w_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    quantize_w: bool = True,
    with_zero_w: bool = False,
    sign_w: bool = True,
    n_w: int = 8,
    m_w: int = 2,
    ste_fine_grained_w: bool = True,
    quantize_b: bool = True,
    with_zero_b: bool = False,
    sign_b: bool = True,
    n_b: int = 8,
    m_b: int = 2,
    ste_fine_grained_b: bool = True,
) -> Variable:
    """`convolution`, with its parameters passed through `F.pow2_quantize`."""
    round_w = using(
        F.pow2_quantize, quantize_w, sign_w, with_zero_w, n_w, m_w, True, ste_fine_grained_w
    )
    round_b = using(
        F.pow2_quantize, quantize_b, sign_b, with_zero_b, n_b, m_b, True, ste_fine_grained_b
    )
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group)
    weights = weights.starting_at(w_init)
    w, b = rounded(weights, with_bias, b_init, fix_parameters, round_w, round_b)
    return F.convolution(inp, w, b, base_axis, pad, stride, dilation, group)


@parametric_function_api("pruned_affine")
def pruned_affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    base_axis: int = 1,
    w_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    prune_w: bool = True,
    rate_w: float = 0.9,
    prune_b: bool = True,
    rate_b: float = 0.9,
) -> Variable:
    """`affine`, with its parameters passed through `F.prune`."""
    round_w, round_b = using(F.prune, prune_w, rate_w), using(F.prune, prune_b, rate_b)
    weights = affine_weights(inp, n_outmaps, base_axis, rng).starting_at(w_init)
    w, b = rounded(weights, with_bias, b_init, fix_parameters, round_w, round_b)
    return F.affine(inp, w, b, base_axis)


@parametric_function_api("pruned_conv")
def pruned_convolution(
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
    prune_w: bool = True,
    rate_w: float = 0.9,
    prune_b: bool = True,
    rate_b: float = 0.9,
) -> Variable:
    """`convolution`, with its parameters passed through `F.prune`."""
    round_w, round_b = using(F.prune, prune_w, rate_w), using(F.prune, prune_b, rate_b)
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group, channel_last)
    weights = weights.starting_at(w_init)
    w, b = rounded(weights, with_bias, b_init, fix_parameters, round_w, round_b)
    return F.convolution(inp, w, b, base_axis, pad, stride, dilation, group, channel_last)
