"""A convolution's weight gradient for each sample of a `vmap`, with no sum over the samples."""

from __future__ import annotations

from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionPart,
    ConvolutionWeightGrad,
)
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.function import Arrays, Gradients, Specs, Variables
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable
from nnlayers.transforms.batch import Batch, unmerged


class SampleWeightGrads(ConvolutionPart):
    """From x and y's gradient, w's gradient over each of `samples` equal parts of the batch.

    It is also one gradient with groups of its own for each sample. That form must copy
    channels-last images, and its groups are many and thin, so a backend does better with a kernel.
    """

    def __init__(self, windows: Windows, groups: int, samples: int) -> None:
        super().__init__(windows, groups)
        self.samples = samples

    def setup(self, inputs: Specs) -> Specs:
        x, dy = inputs
        shape = (self.samples * dy.shape[1], x.shape[1] // self.groups, *self.windows.kernel)
        return (Spec(shape, x.dtype),)

    def roles_of(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return inputs[0], outputs[0], inputs[1]

    def expand(self, inputs: Variables) -> Variables:
        grouped = ConvolutionWeightGrad(self.windows, self.groups * self.samples)
        return (grouped(*map(self._in_channels, inputs)),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (ddw,), (x, dy) = grads, map(self._in_channels, inputs)
        geometry = self.windows, self.groups * self.samples
        grouped = ConvolutionInputGrad(*geometry)(dy, ddw), ConvolutionForward(*geometry)(x, ddw)
        return tuple(Batch(unmerged(g, 1, self.samples), self.samples).merged() for g in grouped)

    def _in_channels(self, x: Variable) -> Variable:
        """With the samples moved from the batch to the channels."""
        return Batch(unmerged(x, 0, self.samples), self.samples).merged(1)
