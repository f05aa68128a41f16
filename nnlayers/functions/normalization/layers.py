"""Normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from nnlayers.functions.arrays.control import incremented
from nnlayers.functions.elementwise.activation import elu, leaky_relu, relu, relu6, sigmoid, tanh
from nnlayers.functions.normalization.group_norm import NormalizeGroups
from nnlayers.functions.normalization.normalize import inverse_deviation, normalize, standardize
from nnlayers.graph import views
from nnlayers.graph.composite import overwrite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import cast, full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import as_axes, as_axis
from nnlayers.graph.variable import Variable
from nnlayers.ir.expression import Expr

__all__ = [
    "batch_normalization",
    "fused_batch_normalization",
    "group_normalization",
    "instance_normalization",
    "layer_normalization",
    "mean_subtraction",
    "rms_normalization",
    "tensor_normalization",
]

#: With fewer, sums for each channel would be nearly as large as the image.
_FEWEST_PIXELS = 16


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

    reduced = other_axes(x, kept)
    y, batch_mean, batch_variance = normalize(x, reduced, gamma, beta, eps)
    count = x.size // max(batch_mean.size, 1)
    unbiased = count / max(count - 1, 1)
    with widened():
        for running, batch, factor in ((mean, batch_mean, 1), (variance, batch_variance, unbiased)):
            if running is not None and count:
                weight = (1 - decay_rate) * factor
                overwrite(running, _moving_average(running, batch, decay=decay_rate, weight=weight))
    return (y, batch_mean, batch_variance) if output_stat else y


_NONLINEARITIES: dict[str, Callable[..., Variable]] = {
    "identity": lambda x: x,
    "relu": relu,
    "relu6": relu6,
    "leaky_relu": leaky_relu,
    "elu": elu,
    "sigmoid": sigmoid,
    "tanh": tanh,
}


def add_and_activate(
    y: Variable, z: Variable | None, nonlinearity: str, arguments: Sequence[float] = ()
) -> Variable:
    """The end of a fused layer: `nonlinearity(y + z, *arguments)`."""
    if nonlinearity not in _NONLINEARITIES:
        raise ValueError(
            f"unknown nonlinearity {nonlinearity!r}: choose from {', '.join(_NONLINEARITIES)}"
        )
    if z is not None and z.shape != y.shape:
        raise ValueError(f"z has shape {z.shape}, expected {y.shape}")
    slope = arguments if nonlinearity in ("leaky_relu", "elu") else ()
    return _NONLINEARITIES[nonlinearity](y if z is None else y + z, *slope)


@operation("FusedBatchNormalization")
def fused_batch_normalization(
    x: Variable,
    beta: Variable | None,
    gamma: Variable | None,
    mean: Variable | None,
    variance: Variable | None,
    z: Variable | None = None,
    axes: Sequence[int] = (1,),
    decay_rate: float = 0.9,
    eps: float = 1e-05,
    batch_stat: bool = True,
    nonlinearity: str = "relu",
    output_stat: bool = False,
) -> Any:
    """`nonlinearity(batch_normalization(x, ...) + z)`. `z` has the shape of `x`.

    A plan fuses the three separate calls just as well.
    """
    y, *statistics = batch_normalization(
        x, beta, gamma, mean, variance, axes, decay_rate, eps, batch_stat, output_stat=True
    )
    y = add_and_activate(y, z, nonlinearity)
    return (y, *statistics) if output_stat else y


def other_axes(x: Variable, kept: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis not in kept)


@operation("TensorNormalization")
def tensor_normalization(
    x: Variable,
    axes: int | Sequence[int],
    beta: Variable | None = None,
    gamma: Variable | None = None,
    eps: float = 1e-05,
    output_stat: bool = False,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, over all axes but `axes`.

    `beta` and `gamma` broadcast to `x`. `output_stat` also returns the statistics.
    """
    outputs = normalize(x, other_axes(x, as_axes(axes, x.ndim, "axes")), gamma, beta, eps)
    return outputs if output_stat else outputs[0]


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
    outputs = normalize(x, other_axes(x, batch), gamma, beta, eps)
    return outputs if output_stat else outputs[0]


def _channel_and_batch(
    x: Variable, channel_axis: int, batch_axis: int | Sequence[int]
) -> tuple[int, tuple[int, ...]]:
    channel = as_axis(channel_axis, x.ndim, "channel_axis")
    batch = as_axes(batch_axis, x.ndim, "batch_axis")
    if channel in batch:
        raise ValueError(f"channel_axis {channel_axis} is also a batch_axis")
    return channel, batch


@operation("InstanceNormalization")
def instance_normalization(
    x: Variable,
    beta: Variable | None,
    gamma: Variable | None,
    channel_axis: int = 1,
    batch_axis: int | Sequence[int] = 0,
    eps: float = 1e-05,
    output_stat: bool = False,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, for each sample and channel.

    With `x` (N, C, H, W), `beta` and `gamma` are (1, C, 1, 1) or (N, C, 1, 1). `output_stat` also
    returns the statistics, (N, C, 1, 1).
    """
    channel, batch = _channel_and_batch(x, channel_axis, batch_axis)
    return tensor_normalization(x, (channel, *batch), beta, gamma, eps, output_stat)


@operation("GroupNormalization")
def group_normalization(
    x: Variable,
    beta: Variable | None,
    gamma: Variable | None,
    num_groups: int,
    channel_axis: int = 1,
    batch_axis: int | Sequence[int] = 0,
    eps: float = 1e-05,
    output_stat: bool = False,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, for each sample and group of channels.

    With `x` (N, C, H, W), `beta` and `gamma` are (1, C, 1, 1). `output_stat` also returns the
    statistics, (N, num_groups, 1, 1, 1).
    """
    channel, batch = _channel_and_batch(x, channel_axis, batch_axis)
    channels, groups = x.shape[channel], int(num_groups)
    if groups < 1 or channels % groups:
        raise ValueError(f"num_groups {num_groups} does not divide the {channels} channels")

    def grouped(name: str, v: Variable) -> Variable:
        if v.ndim != x.ndim or any(n not in (1, m) for n, m in zip(v.shape, x.shape, strict=True)):
            raise ValueError(f"{name} of shape {v.shape} does not match the axes of x {x.shape}")
        split = (groups, channels // groups) if v.shape[channel] == channels else (1, 1)
        return views.reshape(v, (*v.shape[:channel], *split, *v.shape[channel + 1 :]))

    kept = (channel, *(axis + (axis > channel) for axis in batch))
    beta, gamma = beta and grouped("beta", beta), gamma and grouped("gamma", gamma)
    split = grouped("x", x)
    pixels = other_axes(split, (*kept, channel + 1))
    by_pixel = any(v.shape[axis] > 1 for v in (beta, gamma) if v for axis in pixels)
    if by_pixel or not x.size or math.prod(split.shape[axis] for axis in pixels) < _FEWEST_PIXELS:
        y, *statistics = tensor_normalization(split, kept, beta, gamma, eps, output_stat=True)
    else:
        layer = NormalizeGroups(channel + 1, pixels, eps)
        y, *statistics = layer(split, gamma or full((), 1), beta or full((), 0))
    y = views.reshape(y, x.shape)
    return (y, *statistics) if output_stat else y


@operation("RMSNormalization")
def rms_normalization(
    x: Variable, gamma: Variable | None = None, axis: int | Sequence[int] = -1, eps: float = 1e-6
) -> Variable:
    """`x / sqrt(mean(x ** 2) + eps) * gamma` over `axis`. `gamma` broadcasts to `x`."""
    return normalize(x, as_axes(axis, x.ndim), gamma, None, eps, center=False)[0]


@operation("MeanSubtraction")
def mean_subtraction(
    x: Variable, mean: Variable, t: Variable, base_axis: int = 1, update_running_mean: bool = True
) -> Variable:
    """`x - mean`, for `x` (*B, *D) split at `base_axis`, and `mean` (*D).

    With `update_running_mean`, every forward first adds 1 to the count `t`, of size 1, and moves
    `mean` by `(batch mean - mean) / t`.
    """
    base_axis = as_axis(base_axis, x.ndim, "base_axis")
    shape, samples = x.shape[base_axis:], math.prod(x.shape[:base_axis])
    if mean.shape != shape or t.size != 1:
        raise ValueError(
            f"mean and t have shapes {mean.shape} and {t.shape}, expected {shape} and (1,)"
        )
    if not (update_running_mean and samples):
        return x - mean
    count = incremented(t)
    with widened():
        batch = views.reshape(reduce("sum", x, tuple(range(base_axis))), shape) / samples
        moved = mean + (batch - mean) / views.reshape(count, ())
    overwrite(t, cast(count, t.dtype))
    overwrite(mean, moved)
    return x - moved
