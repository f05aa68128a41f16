"""Follows attention's axes through reshapes and transposes, which split, join and reorder them."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnlayers.graph import views
from nnlayers.graph.function import Function
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable


class Mismatch(Exception):
    """Why a program that is much like attention cannot be fused."""


class Axis(enum.IntEnum):
    """The axes of the second product, and the one that the first product sums over."""

    BATCH = enum.auto()
    QUERY = enum.auto()
    KEY = enum.auto()
    DEPTH = enum.auto()
    WIDTH = enum.auto()


class Factor(NamedTuple):
    """A part of an axis. Its index is `i // step % size`, if that of the axis is `i`."""

    axis: Axis
    step: int
    size: int

    @property
    def span(self) -> int:
        return self.step * self.size


#: The factors of one axis of an array, from the outermost. None has size 1.
Factors = tuple[Factor, ...]
#: The factors of each axis of an array.
Labels = tuple[Factors, ...]


def whole(axis: Axis, size: int) -> Factors:
    return (Factor(axis, 1, size),) if size > 1 else ()


def flat(labels: Iterable[Factors]) -> Factors:
    return tuple(itertools.chain(*labels))


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def joined(factors: Iterable[Factor]) -> Factors:
    """The same, with each run of neighbouring parts of one axis as one factor."""
    result: list[Factor] = []
    for factor in factors:
        if result and (result[-1].axis, result[-1].step) == (factor.axis, factor.span):
            factor = factor._replace(size=factor.size * result.pop().size)
        result.append(factor)
    return tuple(result)


def reshaped(labels: Labels, shape: Shape) -> Labels | None:
    """The labels after a reshape, unless that cuts a factor unevenly."""
    left, result = list(joined(flat(labels))), []
    for n in reversed(shape):
        factors: Factors = ()
        while n > 1:
            factor = left.pop()
            size = min(factor.size, n)
            if factor.size % size or n % size:
                return None
            if size < factor.size:
                left.append(Factor(factor.axis, factor.step * size, factor.size // size))
            factors, n = (factor._replace(size=size), *factors), n // size
        result.append(factors)
    return tuple(reversed(result))


def unbroadcast(labels: Labels, shape: Shape) -> Labels:
    """The labels of an array of `shape` that broadcasts to one with `labels`."""
    own = labels[len(labels) - len(shape) :]
    return tuple(factors if n > 1 else () for factors, n in zip(own, shape, strict=True))


def before_view(view: Function, shape: Shape, labels: Labels) -> Labels | None:
    """The labels of a view's input, which has `shape`, from those of its output."""
    if isinstance(view, views.Reshape):
        return reshaped(labels, shape)
    if isinstance(view, views.Transpose):
        return tuple(labels[view.axes.index(axis)] for axis in range(len(shape)))
    return unbroadcast(labels, shape) if isinstance(view, views.Broadcast) else None


def after_view(view: Function, shape: Shape, labels: Labels) -> Labels | None:
    """The labels of a reshape's or a transpose's output, which has `shape`."""
    if isinstance(view, views.Transpose):
        return tuple(labels[axis] for axis in view.axes)
    return reshaped(labels, shape) if isinstance(view, views.Reshape) else None


class Labelled(NamedTuple):
    array: Variable
    labels: Labels


class Grid:
    """Cuts the axes into the coarsest factors of which all `factors` are made."""

    def __init__(self, factors: Iterable[Factor]) -> None:
        cuts = sorted({(f.axis, cut) for f in factors for cut in (f.step, f.span)}, reverse=True)
        self.factors: list[Factor] = []
        for (axis, span), (other, step) in itertools.pairwise(cuts):
            if axis is other and span % step:
                raise Mismatch("its reshapes split one axis in two different ways")
            if axis is other:
                self.factors.append(Factor(axis, step, span // step))

    def along(self, axis: Axis) -> Factors:
        return tuple(factor for factor in self.factors if factor.axis is axis)

    def parts(self, factors: Iterable[Factor]) -> Factors:
        return tuple(
            part for f in factors for part in self.along(f.axis) if f.step <= part.step < f.span
        )

    def arranged(self, x: Labelled, labels: Sequence[Factors]) -> Variable:
        """`x` with the given labels. An axis of which it has no part gets size 1."""
        have = self.parts(flat(x.labels))
        wanted = [self.parts(factors) for factors in labels]
        wanted = [parts if set(parts) & set(have) else () for parts in wanted]
        y = self.transposed(x, wanted)
        if len(flat(wanted)) > len(have):
            y = views.reshape(y, [part.size if part in have else 1 for part in flat(wanted)])
            y = views.broadcast(y, [part.size for part in flat(wanted)])
        return views.reshape(y, [size_of(parts) for parts in wanted])

    def transposed(self, x: Labelled, labels: Sequence[Factors]) -> Variable:
        """`x` with its elements in the order that `labels` have, under any shape."""
        have = self.parts(flat(x.labels))
        order = [have.index(part) for part in self.parts(flat(labels)) if part in have]
        if order == sorted(order):
            return x.array
        return views.transpose(views.reshape(x.array, [part.size for part in have]), order)
