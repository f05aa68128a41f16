"""Quantisation to evenly spaced levels within a range, which is measured or trained."""

from __future__ import annotations

from collections.abc import Sequence

import nnlayers.functions as F
from nnlayers.functions.convolutions.windows import Sizes
from nnlayers.graph.variable import Variable
from nnlayers.initializer import ConstantInitializer, Rng
from nnlayers.parameter import Initializer, get_parameter_or_create
from nnlayers.parametric_functions.quantized import rounded, using
from nnlayers.parametric_functions.scoping import parametric_function_api, untrainable
from nnlayers.parametric_functions.weights import (
    Kernel,
    affine_weights,
    convolution_weights,
    or_default,
)

__all__ = ["min_max_quantize", "min_max_quantized_affine", "min_max_quantized_convolution"]


@parametric_function_api("min_max_quantize")
def min_max_quantize(
    x: Variable,
    ql_min: int = 0,
    ql_max: int = 255,
    decay: float = 0.999,
    x_min_max: bool = False,
    ema: bool = False,
    ste_fine_grained: bool = True,
    eps: float = 0.01,
    qr_min_init: Initializer = None,
    qr_max_init: Initializer = None,
    fix_parameters: bool = False,
) -> Variable:
    """`F.min_max_quantize` with the levels `ql_min` and `ql_max` as untrainable parameters.

    The range, `qr_min` and `qr_max`, starts at ±6. It is trainable unless it is a moving average
    of the input's, with both `x_min_max` and `ema`.
    """
    shape, trained = (1,) * x.ndim, not (x_min_max and ema)
    first = untrainable("ql_min", shape, ConstantInitializer(ql_min))
    last = untrainable("ql_max", shape, ConstantInitializer(ql_max))
    low, high = (
        get_parameter_or_create(
            name,
            shape,
            or_default(given, ConstantInitializer(end)),
            trained,
            trained and not fix_parameters,
        )
        for name, given, end in (("qr_min", qr_min_init, -6), ("qr_max", qr_max_init, 6))
    )
    return F.min_max_quantize(
        x, low, high, first, last, decay, x_min_max, ema, ste_fine_grained, eps
    )


def _in_range(
    x: Variable,
    which: str,
    first: int,
    last: int,
    measured: bool,
    fine_grained: bool,
    low: Initializer,
    high: Initializer,
    eps: float,
    fixed: bool,
) -> Variable:
    if which == "w":
        low, high = (
            or_default(low, ConstantInitializer(-2)),
            or_default(high, ConstantInitializer(2)),
        )
    return min_max_quantize(
        x,
        first,
        last,
        x_min_max=measured,
        ste_fine_grained=fine_grained,
        eps=eps,
        qr_min_init=low,
        qr_max_init=high,
        fix_parameters=fixed,
        name=f"min_max_quantize_{which}",
    )


@parametric_function_api("min_max_quantized_affine")
def min_max_quantized_affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    base_axis: int = 1,
    w_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    quantize_w: bool = True,
    ql_min_w: int = 0,
    ql_max_w: int = 255,
    w_min_max: bool = False,
    qr_min_w_init: Initializer = None,
    qr_max_w_init: Initializer = None,
    ste_fine_grained_w: bool = True,
    quantize_b: bool = True,
    ql_min_b: int = 0,
    ql_max_b: int = 255,
    b_min_max: bool = False,
    qr_min_b_init: Initializer = None,
    qr_max_b_init: Initializer = None,
    ste_fine_grained_b: bool = True,
    eps: float = 0.01,
) -> Variable:
    """`affine`, with its parameters passed through `min_max_quantize`; for `W`, from ±2."""
    shared = (eps, fix_parameters)
    for_w = (ql_min_w, ql_max_w, w_min_max, ste_fine_grained_w, qr_min_w_init, qr_max_w_init)
    for_b = (ql_min_b, ql_max_b, b_min_max, ste_fine_grained_b, qr_min_b_init, qr_max_b_init)
    round_w = using(_in_range, quantize_w, "w", *for_w, *shared)
    round_b = using(_in_range, quantize_b, "b", *for_b, *shared)
    weights = affine_weights(inp, n_outmaps, base_axis, rng).starting_at(w_init)
    w, b = rounded(weights, with_bias, b_init, fix_parameters, round_w, round_b)
    return F.affine(inp, w, b, base_axis)


@parametric_function_api("min_max_quantized_conv")
def min_max_quantized_convolution(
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
    ql_min_w: int = 0,
    ql_max_w: int = 255,
    w_min_max: bool = False,
    qr_min_w_init: Initializer = None,
    qr_max_w_init: Initializer = None,
    ste_fine_grained_w: bool = True,
    quantize_b: bool = True,
    ql_min_b: int = 0,
    ql_max_b: int = 255,
    b_min_max: bool = False,
    qr_min_b_init: Initializer = None,
    qr_max_b_init: Initializer = None,
    ste_fine_grained_b: bool = True,
    eps: float = 0.01,
) -> Variable:
    """`convolution`, with its parameters passed through `min_max_quantize`; for `W`, from ±2."""
    shared = (eps, fix_parameters)
    for_w = (ql_min_w, ql_max_w, w_min_max, ste_fine_grained_w, qr_min_w_init, qr_max_w_init)
    for_b = (ql_min_b, ql_max_b, b_min_max, ste_fine_grained_b, qr_min_b_init, qr_max_b_init)
    round_w = using(_in_range, quantize_w, "w", *for_w, *shared)
    round_b = using(_in_range, quantize_b, "b", *for_b, *shared)
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng, group, channel_last)
    weights = weights.starting_at(w_init)
    w, b = rounded(weights, with_bias, b_init, fix_parameters, round_w, round_b)
    return F.convolution(inp, w, b, base_axis, pad, stride, dilation, group, channel_last)
