"""Group normalisation of images, whose large loops treat all channels alike.

In a channels-last image a group is a few neighbouring elements, too few for a vector. So sums are
first taken for each channel, and the groups' statistics are copied back to each channel.
"""

from __future__ import annotations

from nnlayers.functions.normalization.normalize import (
    Normalize,
    column_moments,
    input_gradient,
    inverse_deviation,
    row_statistics,
    standardize,
)
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import copier, full
from nnlayers.graph.function import Variables
from nnlayers.graph.reduce import reduce
from nnlayers.graph.variable import Variable


class NormalizeGroups(Normalize):
    """Over the axes `channel` and `pixels`. `gamma` and `beta` have size 1 on the latter."""

    def __init__(self, channel: int, pixels: tuple[int, ...], eps: float) -> None:
        super().__init__(tuple(sorted((channel, *pixels))), eps, center=True)
        self.channel, self.pixels = channel, pixels

    def expand(self, inputs: Variables) -> Variables:
        x, gamma, beta = inputs
        with widened():
            means, squares = column_moments(x, self.pixels)
            mean, between = row_statistics(means, (self.channel,))
            variance = between + self._over_channels(squares) * self._share
            statistics = self._for_channels(x, mean, inverse_deviation(variance, eps=self.eps))
        return standardize(x, *statistics, gamma, beta), mean, variance

    def _through_output(
        self, dy: Variable, x: Variable, gamma: Variable, mean: Variable, variance: Variable
    ) -> Variables:
        with widened():
            mean, scale = self._for_channels(x, mean, inverse_deviation(variance, eps=self.eps))
            one = full((), 1)
            unit = standardize(x, mean, scale, one, full((), 0))
            total, projection = (reduce("sum", terms, self.pixels) for terms in (dy, dy * unit))
            of_groups = (self._over_channels(sums * gamma) for sums in (total, projection))
            sums, g = self._for_channels(x, *of_groups), dy * gamma
        return input_gradient(g, unit, *sums, scale, one, share=self._share), projection, total

    def _over_channels(self, x: Variable) -> Variable:
        return reduce("sum", x, (self.channel,))

    def _for_channels(self, x: Variable, *statistics: Variable) -> list[Variable]:
        shape = [1 if axis in self.pixels else n for axis, n in enumerate(x.shape)]
        return [copier(s.dtype, s.dtype)(views.broadcast(s, shape)) for s in statistics]
