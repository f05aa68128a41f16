"""Convolution and its gradients through cuDNN, channels-last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nnlayers.cuda import device
from nnlayers.cuda.cudnn.call import CudnnCall
from nnlayers.cuda.tensor_cores.problems import HasRival, has_tensor_cores
from nnlayers.functions.convolutions import convolution
from nnlayers.functions.convolutions.patches import ProductOfPatches
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.context import Context
from nnlayers.graph.function import Specs
from nnlayers.graph.spec import Spec, channels_last, dense_strides
from nnlayers.ir.symbols import estimate, most
from nnlayers.plan.layout import Layouts
from nnlayers.plan.stage import ComputeBound

# Below this many multiplications the own kernel, which fuses its neighbours, is faster.
_SMALL_PRODUCTS = 1 << 27
_LARGEST_ARRAY = 2**31 - 1


class CudnnConvolution(HasRival, ComputeBound, CudnnCall, convolution.ConvolutionPart):
    by_library = True

    @property
    def candidates(self) -> int:
        """Where our kernel on tensor cores competes, cuDNN's further guesses seldom win."""
        return 10 if self.groups == 1 and has_tensor_cores(self.context) else 30

    @staticmethod
    def suits(part: convolution.ConvolutionPart, inputs: Specs) -> bool:
        x, w, y = part.roles_of(inputs, part._definition.setup(part, inputs))
        large = estimate(y.size) * math.prod(w.shape[1:]) >= _SMALL_PRODUCTS or part.groups > 1
        fits = most(x.size, y.size) <= _LARGEST_ARRAY and len(part.windows.kernel) <= 3
        return large and fits and _has_type(part.context) and _is_whole(part.windows)

    def accepts(self, inputs: Specs) -> bool:
        return self.suits(self, inputs)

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


def _has_type(context: Context) -> bool:
    if context.type_config == "bfloat16":
        return device.gpu_of(context).capability >= 80
    return context.type_config != "double"


def _is_whole(windows: Windows) -> bool:
    """Whether the output has the size that cuDNN infers, as a deconvolution's need not."""
    axes = zip(*windows, strict=True)
    return all(m == (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, m, k, s, p, d in axes)


def _as_image(x: Spec) -> Spec:
    """cuDNN needs two spatial axes or three."""
    shape = x.shape if x.ndim > 3 else (*x.shape[:2], 1, *x.shape[2:])
    return Spec(shape, x.dtype, dense_strides(shape, channels_last(len(shape))))


class ConvolutionForwardCudnn(CudnnConvolution, convolution.ConvolutionForward, extension="cudnn"):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        return [graph.conv_fprop(image=tensors[0], weight=tensors[1], **self._geometry())]


class ConvolutionInputGradCudnn(
    CudnnConvolution, convolution.ConvolutionInputGrad, extension="cudnn"
):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        return [graph.conv_dgrad(loss=tensors[0], filter=tensors[1], **self._geometry())]


class ConvolutionWeightGradCudnn(
    CudnnConvolution, convolution.ConvolutionWeightGrad, extension="cudnn"
):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        return [graph.conv_wgrad(image=tensors[0], loss=tensors[1], **self._geometry())]


class PatchesCudnn(ProductOfPatches, convolution.ConvolutionForward, extension="cudnn", priority=3):
    pass
