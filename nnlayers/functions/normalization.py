"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnlayers.functions.moments import inverse_deviation, normalize, standardize
from nnlayers.graph.composite import overwrite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import as_axes
from nnlayers.graph.variable import Variable
from nnlayers.kernels.expression import Expr

__all__ = ["batch_normalization", "layer_normalization", "rms_normalization"]


@elementwise
def _moving_average(running: Expr, batch: Expr, *, decay: float, weight: float) -> Expr:
    return decay * running + weight * batch


@operation("BatchNormalization")
def batch_normalization(
    x: Variable,
    beta: Variable | None,
    gamma: Variable | None,
    mean: Variable | None,
    variance: Variable | None,
    axes: Sequence[int] = (1,),
    decay_rate: float = 0.9,
    eps: float = 1e-05,
    batch_stat: bool = True,
    output_stat: bool = False,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, with statistics for each of `axes`.

    The other inputs have size 1 on the other axes. With `batch_stat`, the statistics are those of
    `x`, and every forward moves `mean` and `variance` towards them by `1 - decay_rate`.
    `output_stat` also returns them.
    """
    kept = as_axes(axes, x.ndim, "axes")
    shape = tuple(n if axis in kept else 1 for axis, n in enumerate(x.shape))
    for name, given in (("beta", beta), ("gamma", gamma), ("mean", mean), ("variance", variance)):
        if given is not None and given.shape != shape:
            raise ValueError(f"{name} has shape {given.shape}, expected {shape} for x {x.shape}")
    if not batch_stat:
        if mean is None or variance is None:
            raise ValueError("batch_stat=False needs mean and variance")
        with widened():
            scale = inverse_deviation(variance, eps=eps)
        y = standardize(x, mean, scale, gamma or full((), 1), beta or full((), 0))
        return (y, mean, variance) if output_stat else y

    reduced = tuple(axis for axis in range(x.ndim) if axis not in kept)
    y, batch_mean, batch_variance = normalize(x, reduced, gamma, beta, eps)
    count = x.size // max(batch_mean.size, 1)
    unbiased = count / max(count - 1, 1)
    with widened():
        for running, batch, factor in ((mean, batch_mean, 1), (variance, batch_variance, unbiased)):
            if running is not None and count:
                weight = (1 - decay_rate) * factor
                overwrite(running, _moving_average(running, batch, decay=decay_rate, weight=weight))
    return (y, batch_mean, batch_variance) if output_stat else y


@operation("LayerNormalization")
def layer_normalization(
    x: Variable,
    beta: Variable | None,
    gamma: Variable | None,
    batch_axis: int | Sequence[int] = 0,
    eps: float = 1e-05,
    output_stat: bool = False,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, over all axes but `batch_axis`.

    `beta` and `gamma` have size 1 on the batch axes. `output_stat` also returns the statistics.
    """
    batch = as_axes(batch_axis, x.ndim, "batch_axis")
    outputs = normalize(x, tuple(i for i in range(x.ndim) if i not in batch), gamma, beta, eps)
    return outputs if output_stat else outputs[0]


@operation("RMSNormalization")
def rms_normalization(
    x: Variable, gamma: Variable | None = None, axis: int | Sequence[int] = -1, eps: float = 1e-6
) -> Variable:
    """`x / sqrt(mean(x ** 2) + eps) * gamma` over `axis`. `gamma` broadcasts to `x`."""
    return normalize(x, as_axes(axis, x.ndim), gamma, None, eps, center=False)[0]
