"""Convolution and its gradients through cuDNN, channels-last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nnlayers.cuda.cudnn.call import CudnnCall
from nnlayers.cuda.kernel import VECTOR_BYTES
from nnlayers.functions import convolutions
from nnlayers.functions.windows import Windows
from nnlayers.graph import views
from nnlayers.graph.function import Function, Layouts, Specs, Variables
from nnlayers.graph.spec import Spec, channels_last, dense_strides
from nnlayers.graph.variable import Variable

# Below this many multiplications the own kernel, which fuses its neighbours, is faster.
_SMALL_PRODUCTS = 1 << 27
_LARGEST_ARRAY = 2**31 - 1


class _Convolution(CudnnCall, convolutions.ConvolutionPart):
    candidates = 8

    def accepts(self, inputs: Specs) -> bool:
        x, w, y = self.roles_of(inputs, self._definition.setup(self, inputs))
        large = y.size * math.prod(w.shape[1:]) >= _SMALL_PRODUCTS or self.groups > 1
        fits = max(x.size, y.size) <= _LARGEST_ARRAY and len(self.windows.kernel) <= 3
        return large and fits and self.context.type_config != "double" and _is_whole(self.windows)

    def layouts(self, inputs: Specs) -> Layouts:
        order = channels_last(inputs[0].ndim)
        return Layouts([order, order], [order])

    def setup(self, inputs: Specs) -> Specs:
        outputs = super().setup(inputs)
        images = tuple(map(_as_image, inputs)), tuple(map(_as_image, outputs))
        return (*outputs, self._prepare(*images, self.windows))

    def _geometry(self) -> dict[str, list[int]]:
        windows, keep = self.windows.in_3d(), max(len(self.windows.kernel), 2)
        sizes = {"padding": windows.pad, "stride": windows.stride, "dilation": windows.dilation}
        return {name: list(values[-keep:]) for name, values in sizes.items()}


def _is_whole(windows: Windows) -> bool:
    """Whether the output has the size that cuDNN infers, as a deconvolution's need not."""
    axes = zip(*windows, strict=True)
    return all(m == (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, m, k, s, p, d in axes)


def _as_image(x: Spec) -> Spec:
    """cuDNN needs two spatial axes or three."""
    shape = x.shape if x.ndim > 3 else (*x.shape[:2], 1, *x.shape[2:])
    return Spec(shape, x.dtype, dense_strides(shape, channels_last(len(shape))))


class ConvolutionForwardCudnn(_Convolution, convolutions.ConvolutionForward, extension="cudnn"):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        return [graph.conv_fprop(image=tensors[0], weight=tensors[1], **self._geometry())]


class ConvolutionInputGradCudnn(_Convolution, convolutions.ConvolutionInputGrad, extension="cudnn"):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        return [graph.conv_dgrad(loss=tensors[0], filter=tensors[1], **self._geometry())]


class ConvolutionWeightGradCudnn(
    _Convolution, convolutions.ConvolutionWeightGrad, extension="cudnn"
):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        return [graph.conv_wgrad(image=tensors[0], loss=tensors[1], **self._geometry())]


class PaddedConvolution(convolutions.ConvolutionForward, extension="cudnn"):
    """Tensor cores want whole vectors of channels, so other counts are padded with zeros."""

    def _multiple(self) -> int:
        return VECTOR_BYTES // self.context.dtype.itemsize

    def accepts(self, inputs: Specs) -> bool:
        uneven = any(n % self._multiple() for n in inputs[1].shape[:2])
        on_tensor_cores = self.context.type_config != "float" and self.groups == 1
        return uneven and on_tensor_cores and self._copy(ConvolutionForwardCudnn).accepts(inputs)

    def _padded(self, x: Variable, *axes: int) -> Variable:
        step = self._multiple()
        shape = tuple(-(-n // step) * step if i in axes else n for i, n in enumerate(x.shape))
        if shape == x.shape:
            return x
        whole = views.Assemble(shape, [tuple(map(range, x.shape))], order=channels_last(x.ndim))
        padded: Variable = whole(x)
        return padded

    def expand(self, inputs: Variables) -> Variables:
        x, w = inputs
        y = convolutions.ConvolutionForward(self.windows, 1)(
            self._padded(x, 1), self._padded(w, 0, 1)
        )
        return (views.window(y, slice(None), slice(w.shape[0])) if y.shape[1] > w.shape[0] else y,)

    # The expansion is differentiated, so that both gradients are padded too.
    backward = Function.backward
