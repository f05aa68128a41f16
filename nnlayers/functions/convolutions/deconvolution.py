"""Transposed and depthwise convolutions, on the three convolution classes."""

from __future__ import annotations

from nnlayers.functions.convolutions.convolution import (
    ConvolutionInputGrad,
    add_channel_bias,
    convolution,
    spatial_axes,
)
from nnlayers.functions.convolutions.windows import (
    Sizes,
    Windows,
    channels_first,
    over_images,
    per_axis,
)
from nnlayers.graph import views
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import as_axis
from nnlayers.graph.variable import Variable

__all__ = ["deconvolution", "depthwise_convolution", "depthwise_deconvolution"]


@operation("Deconvolution")
def deconvolution(
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    channel_last: bool = False,
    output_padding: Sizes = None,
) -> Variable:
    """`y[k, i * stride + t * dilation - pad] += weight[c, k, t] * x[c, i]`, plus `bias[k]`.

    (*B, C, *S) with weight (C, K / group, *kernel) gives (*B, K, *S'), where S' is
    `stride * (S - 1) + dilation * (kernel - 1) + 1 - 2 * pad + output_padding`. With
    `channel_last`, the second axis of `weight` comes last, as do the channels.
    """
    count = spatial_axes(x, weight, base_axis)
    w = channels_first(weight) if channel_last else weight
    pads = per_axis(pad, count, 0, "pad", least=0)
    strides = per_axis(stride, count, 1, "stride")
    dilations = per_axis(dilation, count, 1, "dilation")
    extras = per_axis(output_padding, count, 0, "output_padding", least=0)
    if any(extra >= step for extra, step in zip(extras, strides, strict=True)):
        raise ValueError(f"output_padding {extras} must be less than stride {strides}")

    def spread(images: Variable) -> Variable:
        if group < 1 or w.shape[0] % group or w.shape[0] != images.shape[1]:
            raise ValueError(
                f"weight of shape {weight.shape} does not fit the {images.shape[1]} channels of "
                f"x {x.shape} with group={group}"
            )
        sizes = zip(images.shape[2:], w.shape[2:], strides, pads, dilations, extras, strict=True)
        result = tuple(s * (n - 1) + d * (k - 1) + 1 - 2 * p + e for n, k, s, p, d, e in sizes)
        if any(n < 1 for n in result):
            raise ValueError(f"pad {pads} leaves nothing of the result for x {x.shape}")
        windows = Windows(result, images.shape[2:], w.shape[2:], strides, pads, dilations)
        return add_channel_bias(ConvolutionInputGrad(windows, int(group))(images, w), bias)

    return over_images(x, count, channel_last, spread)


def _one_per_channel(x: Variable, weight: Variable, base_axis: int, filters: int) -> Variable:
    """Depthwise weights as those of a grouped convolution."""
    if weight.ndim != x.ndim - base_axis or weight.shape[0] != filters:
        raise ValueError(
            f"weight has shape {weight.shape}, expected {filters} filters of "
            f"{x.ndim - base_axis - 1} axes for x of shape {x.shape}"
        )
    return views.reshape(weight, (filters, 1, *weight.shape[1:]))


@operation("DepthwiseConvolution")
def depthwise_convolution(
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    multiplier: int = 1,
) -> Variable:
    """`convolution` in which output channel `k` reads only input channel `k // multiplier`.

    (*B, C, *S) with weight (C * multiplier, *kernel) gives (*B, C * multiplier, *S').
    """
    axis = as_axis(base_axis, x.ndim, "base_axis")
    w = _one_per_channel(x, weight, axis, x.shape[axis] * int(multiplier))
    return convolution(x, w, bias, axis, pad, stride, dilation, x.shape[axis])


@operation("DepthwiseDeconvolution")
def depthwise_deconvolution(
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    divisor: int = 1,
) -> Variable:
    """`deconvolution` in which input channel `c` adds only to output channel `c // divisor`.

    (*B, C, *S) with weight (C, *kernel) gives (*B, C / divisor, *S').
    """
    axis = as_axis(base_axis, x.ndim, "base_axis")
    channels = x.shape[axis]
    if divisor < 1 or channels % divisor:
        raise ValueError(f"divisor {divisor} must divide the {channels} channels of x {x.shape}")
    w = _one_per_channel(x, weight, axis, channels)
    return deconvolution(x, w, bias, axis, pad, stride, dilation, channels // divisor)
