"""The input's gradient of a strided 1x1 convolution, without writing the zeros between its values.

The zeros come from a formula instead, which fuses with whatever reads the gradient.
"""

from __future__ import annotations

import math

from nnlayers.cuda.cudnn.convolutions import CudnnConvolution
from nnlayers.functions.convolutions.convolution import ConvolutionInputGrad
from nnlayers.functions.convolutions.windows import Windows, channels_first
from nnlayers.graph import views
from nnlayers.graph.elementwise import positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Specs, Variables
from nnlayers.graph.spec import channels_last
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int
from nnlayers.ir.symbols import is_symbolic


@elementwise
def _at_corners(value: Expr, offset: Int) -> Expr:
    return s.where(offset == 0, value, 0)


def spread_gradient(dy: Variable, w: Variable, windows: Windows) -> Variable:
    """`ConvolutionInputGrad(windows, 1)(dy, w)`, where the strides tile the input exactly."""
    dense = windows._replace(input=windows.output, stride=windows.kernel)
    values = views.transpose(ConvolutionInputGrad(dense, 1)(dy, w), channels_last(dy.ndim))
    batch, channels = dy.shape[0], w.shape[1]
    cells = views.reshape(values, (batch, *(n for m in windows.output for n in (m, 1)), channels))
    within = (1, *(n for step in windows.stride for n in (1, step)), 1)
    offsets = views.reshape(positions((math.prod(within),), 0), within)
    spread = _at_corners(cells, offsets)
    return channels_first(views.reshape(spread, (batch, *windows.input, channels)))


class _InputGrad(ConvolutionInputGrad, extension="cudnn", priority=3):
    def accepts(self, inputs: Specs) -> bool:
        windows = self.windows
        axes = zip(windows.input, windows.output, windows.stride, strict=True)
        pointwise = windows.taps == self.groups == 1 and not any(windows.pad)
        # Images of varying size would need a plan for each mix of remainders.
        if not pointwise or max(windows.stride) == 1 or is_symbolic(*windows.input):
            return False
        return all(n == m * step for n, m, step in axes) and CudnnConvolution.suits(self, inputs)

    def expand(self, inputs: Variables) -> Variables:
        return (spread_gradient(inputs[0], inputs[1], self.windows),)
