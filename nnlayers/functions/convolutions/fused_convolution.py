"""A convolution with the layers that usually follow it, as one node."""

from __future__ import annotations

from collections.abc import Sequence

from nnlayers.functions.arrays import slicing
from nnlayers.functions.convolutions.convolution import convolution, spatial_axes
from nnlayers.functions.convolutions.windows import Sizes
from nnlayers.functions.normalization.layers import add_and_activate, batch_normalization
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import as_shape
from nnlayers.graph.variable import Variable

__all__ = ["fused_convolution"]


@operation("FusedConvolution")
def fused_convolution(
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    beta: Variable | None = None,
    gamma: Variable | None = None,
    mean: Variable | None = None,
    variance: Variable | None = None,
    z: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    channel_last: bool = False,
    decay_rate: float = 0.9,
    eps: float = 1e-05,
    batch_stat: bool = True,
    nonlinearity: str = "relu",
    nonlinearity_args: Sequence[float] = (),
    pad_mode: str = "constant",
    constant_value: float = 0,
) -> Variable:
    """`nonlinearity(batch_normalization(convolution(pad(x))) + z)`, with those functions' shapes.

    It normalises if any of `beta`, `gamma`, `mean` and `variance` is given. `pad` has one size or a
    pair (before, after) for each spatial axis. `nonlinearity` is "identity", "relu", "relu6",
    "sigmoid" or "tanh", or "leaky_relu" or "elu" with its `alpha` in `nonlinearity_args`.
    """
    count = spatial_axes(x, weight, base_axis)
    widths = (0,) * count if pad is None else as_shape(pad, "pad")
    if len(widths) not in (count, 2 * count):
        raise ValueError(f"pad must hold {count} or {2 * count} sizes, got {widths}")
    if len(widths) > count or pad_mode != "constant" or constant_value != 0:
        pairs = widths if len(widths) > count else tuple(n for n in widths for _ in range(2))
        x = slicing.pad(x, (*pairs, 0, 0) if channel_last else pairs, pad_mode, constant_value)
        widths = (0,) * count
    y = convolution(x, weight, bias, base_axis, widths, stride, dilation, group, channel_last)
    if any(v is not None for v in (beta, gamma, mean, variance)):
        axes = [-1 if channel_last else base_axis]
        y = batch_normalization(y, beta, gamma, mean, variance, axes, decay_rate, eps, batch_stat)
    return add_and_activate(y, z, nonlinearity, nonlinearity_args)
