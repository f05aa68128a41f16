"""Uneven channels are made even before cuDNN sees them, as they are for the own kernels."""

from __future__ import annotations

from nnlayers.cuda import channels
from nnlayers.cuda.cudnn.convolutions import CudnnConvolution
from nnlayers.functions.convolutions.convolution import ConvolutionPart
from nnlayers.graph.function import Specs


class _ForCudnn(ConvolutionPart):
    def _on_tensor_cores(self, inputs: Specs, outputs: Specs) -> bool:
        return self.context.type_config != "float" and CudnnConvolution.suits(self, inputs)


class _Forward(_ForCudnn, channels.EvenForward, extension="cudnn", priority=1):
    pass


class _InputGrad(_ForCudnn, channels.EvenInputGrad, extension="cudnn", priority=1):
    pass


class _WeightGrad(_ForCudnn, channels.EvenWeightGrad, extension="cudnn", priority=1):
    pass
