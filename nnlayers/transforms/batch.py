"""Batch: the values that one Variable takes over all samples of a `vmap`."""

from __future__ import annotations

from typing import NamedTuple

from nnlayers.graph import views
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable


class Batch(NamedTuple):
    """If `mapped`, `value` holds the `size` samples on its first axis. Else they all share it."""

    value: Variable
    size: int
    mapped: bool = True

    @property
    def shape(self) -> Shape:
        """That of one sample."""
        return self.value.shape[self.mapped :]

    def stacked(self) -> Variable:
        """With the samples on the first axis, even if they are all the same."""
        return views.broadcast(self.value, (self.size, *self.shape))

    def aligned(self, ndim: int) -> Variable:
        """Ready to broadcast against stacked samples of `ndim` axes."""
        if not self.mapped:
            return self.value
        return views.reshape(self.value, (self.size, *(1,) * (ndim - len(self.shape)), *self.shape))

    def merged(self, axis: int = 0) -> Variable:
        """The samples, concatenated along `axis`."""
        shape = list(self.shape)
        shape[axis] *= self.size
        return views.reshape(move_axis(self.stacked(), 0, axis), shape)


def unmerged(x: Variable, axis: int, size: int) -> Variable:
    """Undo `Batch.merged`: the `size` equal parts of `axis`, stacked."""
    shape = (*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :])
    return move_axis(views.reshape(x, shape), axis, 0)


def move_axis(x: Variable, source: int, destination: int) -> Variable:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return views.transpose(x, axes)
