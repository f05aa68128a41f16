"""Sums of products over named or conventional axes: `dot` and `einsum`."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnlayers.functions.arrays import shaping
from nnlayers.functions.arrays.slicing import part
from nnlayers.functions.linalg.products import affine, matmul
from nnlayers.functions.reductions import reduction
from nnlayers.graph import views
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.operation import operation
from nnlayers.graph.registry import registered
from nnlayers.graph.variable import Variable

__all__ = ["dot", "einsum"]

# A letter, or for an axis under `...` its position from the end.
Label = str | int
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@registered("Dot")
def dot(a: Any, b: Any, out: Any = None) -> Any:
    """`numpy.dot`: (*A, K) by (K,) gives (*A), and by (*B, K, N) gives (*A, *B, N).

    A number or an array of shape () multiplies. `out` becomes the result.
    """
    ours = {type(x) for x in (a, b) if isinstance(x, Variable | NdArray)}
    if not ours:
        return np.dot(a, b, out)
    wrap = NdArray.from_numpy_array if NdArray in ours else Variable.from_numpy_array
    a, b = (x if isinstance(x, Variable | NdArray) else wrap(x) for x in (a, b))
    if a.ndim == 0 or b.ndim == 0:
        y = a * b
    elif a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"dot: a of shape {a.shape} and b of shape {b.shape} cannot be multiplied")
    elif b.ndim == 1:
        y = shaping.reshape(affine(a, shaping.reshape(b, (b.size, 1)), None, -1), a.shape[:-1])
    else:
        axes = [b.ndim - 2, *range(b.ndim - 2), b.ndim - 1]
        y = affine(a, b if b.ndim == 2 else shaping.transpose(b, axes), None, a.ndim - 1)
    if out is None:
        return y
    if type(out) is not type(y) or out.shape != y.shape:
        raise ValueError(f"dot: out must be like the result {y!r}, got {out!r}")
    if isinstance(out, NdArray):
        return out.copy_from(y)
    out.rewire_on(y)
    return out


class _Term(NamedTuple):
    x: Variable
    labels: Sequence[Label]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.x.shape, strict=True))

    def grouped(self, *groups: Sequence[Label]) -> Variable:
        """`x` with one axis for each group of labels."""
        ordered = views.transpose(self.x, [self.labels.index(k) for g in groups for k in g])
        return views.reshape(ordered, [math.prod(self.sizes[k] for k in g) for g in groups])

    def summed_to(self, kept: Collection[Label]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept]
        return _Term(reduction.sum(self.x, axes), labels) if axes else self


def _labels(text: str, ndim: int) -> list[Label]:
    """One for each of `ndim` axes."""
    match = _TERM.fullmatch(text)
    hidden = ndim - len(text.replace("...", ""))
    if match is None or hidden < 0 or (hidden and not match[2]):
        raise ValueError(f"{text!r} must be letters, with at most one `...`, for {ndim} axes")
    return [*match[1], *range(-hidden, 0), *match[3]]


def _diagonals(x: Variable, labels: list[Label]) -> _Term:
    """The elements at which axes with equal labels have equal positions."""
    for label, count in Counter(labels).items():
        if count > 1:
            same = [axis for axis, other in enumerate(labels) if other == label]
            n = x.shape[same[0]]
            if any(x.shape[axis] != n for axis in same):
                raise ValueError(f"the axes {label!r} of shape {x.shape} differ in size")
            step = sum(n**power for power in range(count))
            x = part(reduction.as_rows(x, tuple(same)), -1, None, None, step)
            labels = [*(other for other in labels if other != label), label]
    return _Term(x, labels)


def _contracted(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    a, b = a.summed_to(needed | {*b.labels}), b.summed_to(needed | {*a.labels})
    batch = [k for k in a.labels if k in b.labels and k in needed]
    inner = [k for k in a.labels if k in b.labels and k not in needed]
    left = [k for k in a.labels if k not in b.labels]
    right = [k for k in b.labels if k not in a.labels]
    x, y = a.grouped(batch, left, inner), b.grouped(batch, inner, right)
    labels, sizes = batch + left + right, a.sizes | b.sizes
    product = matmul(x, y) if inner else x * y
    return _Term(views.reshape(product, [sizes[k] for k in labels]), labels)


def _output_labels(text: str | None, inputs: list[list[Label]]) -> list[Label]:
    counts = Counter(label for labels in inputs for label in labels)
    if text is None:
        once = (k for k, n in counts.items() if isinstance(k, str) and n == 1)
        text = "..." + "".join(sorted(once))
    hidden = sum(isinstance(label, int) for label in counts) if "..." in text else 0
    labels = _labels(text, len(text.replace("...", "")) + hidden)
    if len(set(labels)) < len(labels) or not counts.keys() >= set(labels):
        raise ValueError(f"the output {text!r} must name axes of the inputs, each once")
    return labels


def einsum(*x: Any, equation: str = "") -> Variable:
    """`numpy.einsum(equation, *x)`: "bij,bjk->bik" sums `x[0][b, i, j] * x[1][b, j, k]` over j.

    The equation may also come first, as in NumPy. The inputs are multiplied in pairs, the pair with
    the smallest result first.
    """
    if x and isinstance(x[0], str):
        if equation:
            raise TypeError(f"einsum: got two equations, {x[0]!r} and {equation!r}")
        return _einsum(*x[1:], equation=x[0])
    return _einsum(*x, equation=equation)


@operation("Einsum")
def _einsum(*x: Variable, equation: str = "") -> Variable:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    texts = given.split(",")
    if len(texts) != len(x):
        raise ValueError(f"equation {equation!r} has {len(texts)} inputs, but got {len(x)}")
    named = [_labels(text, v.ndim) for text, v in zip(texts, x, strict=True)]
    output = _output_labels(wanted if arrow else None, named)
    terms = list(map(_diagonals, x, named))
    sizes = {}
    for label in {label for labels in named for label in labels}:
        found = {term.sizes.get(label, 1) for term in terms} - {1}
        if len(found) > 1:
            raise ValueError(f"shapes {[v.shape for v in x]} do not fit equation {equation!r}")
        sizes[label] = max(found, default=1)
    for i, term in enumerate(terms):  # An axis that broadcasts is simply absent.
        labels = [label for label, n in term.sizes.items() if n == sizes[label]]
        terms[i] = _Term(views.reshape(term.x, [sizes[label] for label in labels]), labels)

    def needed_after(pair: tuple[int, int]) -> set[Label]:
        own = {label for i in pair for label in terms[i].labels}
        return own & {*output, *(k for i, t in enumerate(terms) if i not in pair for k in t.labels)}

    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(sizes[k] for k in needed_after(pair)))
        terms[i] = _contracted(terms[i], terms[j], needed_after((i, j)))
        del terms[j]
    return terms[0].summed_to(output).grouped(*([label] for label in output))
