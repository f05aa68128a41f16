"""Layers whose weight is a product of thin factors.

When the factors are first made, they approximate a whole weight: the one that the initializer
gives, which may be a trained array.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import nnlayers.functions as F
from nnlayers import random
from nnlayers.functions.convolutions.windows import Sizes
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.initializer import Rng
from nnlayers.parameter import Initializer, get_parameter
from nnlayers.parametric_functions.scoping import parametric_function_api, trainable
from nnlayers.parametric_functions.weights import (
    Kernel,
    Weights,
    affine_weights,
    channels_of,
    convolution_weights,
    kernel_of,
)

__all__ = ["cpd3_convolution", "svd_affine", "svd_convolution"]


def _factors(
    weights: Weights,
    shapes: Mapping[str, Shape],
    factorize: Callable[[np.ndarray], Sequence[np.ndarray]],
    fixed: bool,
) -> list[Variable]:
    starts: Sequence[Any] = [None] * len(shapes)
    if any(get_parameter(name) is None for name in shapes):
        source = weights.initializer
        whole = np.asarray(source(weights.shape) if callable(source) else source, np.float64)
        if whole.shape != weights.shape:
            raise ValueError(
                f"the weight to factorise has shape {whole.shape}, expected {weights.shape}"
            )
        starts = [x.reshape(s) for x, s in zip(factorize(whole), shapes.values(), strict=True)]
    pairs = zip(shapes.items(), starts, strict=True)
    return [trainable(name, shape, start, fixed) for (name, shape), start in pairs]


def _check_rank(r: int, highest: float = math.inf) -> None:
    if not 1 <= r <= highest:
        raise ValueError(f"the rank r must be between 1 and {highest}, got {r}")


def _truncated(matrices: np.ndarray, r: int) -> tuple[np.ndarray, np.ndarray]:
    """The best factors of rank `r`. The left one carries the singular values."""
    left, values, right = np.linalg.svd(matrices, full_matrices=False)
    return left[..., :r] * values[..., None, :r], right[..., :r, :]


@parametric_function_api("svd_affine")
def svd_affine(
    inp: Variable,
    n_outmaps: int | Sequence[int],
    r: int,
    base_axis: int = 1,
    uv_init: Initializer = None,
    b_init: Initializer = None,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`affine` with the weight `U @ V`: `U` is (inputs, r) and `V` (r, *n_outmaps)."""
    weights = affine_weights(inp, n_outmaps, base_axis, rng).starting_at(uv_init)
    inputs = weights.shape[0]
    _check_rank(r, min(inputs, math.prod(weights.outputs)))
    shapes = {"U": (inputs, r), "V": (r, *weights.outputs)}
    u, v = _factors(weights, shapes, lambda w: _truncated(w.reshape(inputs, -1), r), fix_parameters)
    b = weights.bias(with_bias, b_init, fix_parameters)
    return F.affine(F.affine(inp, u, None, base_axis), v, b, base_axis=-1)


@parametric_function_api("svd_conv")
def svd_convolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    r: int,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    uv_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
) -> Variable:
    """`convolution` of rank `r` in each input channel: a depthwise one, then a pointwise one.

    `U` is (channels * r, *kernel), and `V` (outmaps, channels * r, 1, ...).
    """
    channels, kernel = channels_of(inp, base_axis), kernel_of(inp, base_axis, kernel)
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng).starting_at(uv_init)
    _check_rank(r, min(outmaps, math.prod(kernel)))

    def factorize(w: np.ndarray) -> Sequence[np.ndarray]:
        filters, mixes = _truncated(w.reshape(outmaps, channels, -1).transpose(1, 2, 0), r)
        return filters.transpose(0, 2, 1), mixes.transpose(2, 0, 1)

    shapes = {"U": (channels * r, *kernel), "V": (outmaps, channels * r, *(1,) * len(kernel))}
    u, v = _factors(weights, shapes, factorize, fix_parameters)
    filtered = F.depthwise_convolution(inp, u, None, base_axis, pad, stride, dilation, r)
    return F.convolution(filtered, v, weights.bias(with_bias, b_init, fix_parameters), base_axis)


def _alternating_least_squares(
    w: np.ndarray, r: int, rounds: int, tolerance: float, ridge: float, rng: Rng
) -> list[np.ndarray]:
    """Three matrices of `r` columns, whose columns' outer products sum to about `w`."""
    factors = [(rng or random._generator()).standard_normal((n, r)) for n in w.shape]
    error = math.inf
    for _ in range(rounds):
        for axis in range(3):
            a, b = factors[:axis] + factors[axis + 1 :]
            basis = (a[:, None] * b).reshape(-1, r)
            rows = np.moveaxis(w, axis, 0).reshape(w.shape[axis], -1)
            gram = (a.T @ a) * (b.T @ b) + ridge * np.eye(r)
            factors[axis] = rows @ basis @ np.linalg.pinv(gram, hermitian=True)
        previous, error = error, float(np.linalg.norm(rows - factors[2] @ basis.T))
        if abs(previous - error) <= tolerance * np.linalg.norm(w):
            break
    # Equal norms train best, and leave the product as it is.
    norms = [np.linalg.norm(x, axis=0) for x in factors]
    common = np.cbrt(np.prod(norms, axis=0))
    return [x * common / np.where(n > 0, n, 1) for x, n in zip(factors, norms, strict=True)]


@parametric_function_api("cpd3_conv")
def cpd3_convolution(
    inp: Variable,
    outmaps: int,
    kernel: Kernel,
    r: int,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    oik_init: Initializer = None,
    b_init: Initializer = None,
    base_axis: int = 1,
    fix_parameters: bool = False,
    rng: Rng = None,
    with_bias: bool = True,
    max_iter: int = 500,
    stopping_criterion: float = 1e-05,
    lambda_reg: float = 0.0,
) -> Variable:
    """`convolution` of rank `r`: a pointwise one `I`, a depthwise one `K`, a pointwise one `O`.

    `I` is (r, channels, 1, ...), `K` (r, *kernel) and `O` (outmaps, r, 1, ...). They start from
    alternating least squares with the ridge `lambda_reg`, which stops after `max_iter` rounds or
    when the relative error changes by less than `stopping_criterion`.
    """
    channels, kernel = channels_of(inp, base_axis), kernel_of(inp, base_axis, kernel)
    weights = convolution_weights(inp, base_axis, outmaps, kernel, rng).starting_at(oik_init)
    _check_rank(r)

    def factorize(w: np.ndarray) -> Sequence[np.ndarray]:
        search = (max_iter, stopping_criterion, lambda_reg, rng)
        outs, ins, taps = _alternating_least_squares(w.reshape(outmaps, channels, -1), r, *search)
        return ins.T, outs, taps.T

    point = (1,) * len(kernel)
    shapes = {"I": (r, channels, *point), "O": (outmaps, r, *point), "K": (r, *kernel)}
    narrow, widen, filters = _factors(weights, shapes, factorize, fix_parameters)
    y = F.convolution(inp, narrow, None, base_axis)
    y = F.depthwise_convolution(y, filters, None, base_axis, pad, stride, dilation)
    return F.convolution(y, widen, weights.bias(with_bias, b_init, fix_parameters), base_axis)
