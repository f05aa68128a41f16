"""The symbolic shapes of a layer's results, with which torch.compile serves many sizes at once.

A trace has plain sizes. So the layer is traced at several, and a result's size that follows the
inputs' linearly becomes an expression, which holds up to the largest size that was tried. An input
size with any other effect is made a constant, and torch.compile compiles again when it changes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_bool, guard_int

from nnlayers.graph.spec import Shape

Shapes = Sequence[Sequence[Any]]
#: Takes new values for some input sizes. Gives all the results' sizes, or None if it is refused.
Probe = Callable[[dict[int, int]], list[int] | None]

#: How far sizes are tried. A layer may build NumPy arrays of those sizes, so it is not far.
_GROWTH, _LEAST_REACH = 4, 256


def example_of(shape: Sequence[Any]) -> Shape:
    """The sizes in the call that is being compiled. Reading them adds no guard."""
    return tuple(int(n.node.hint) if isinstance(n, torch.SymInt) else n for n in shape)


def result_shapes(inputs: Shapes, traced: Callable[[list[Shape]], list[Shape]]) -> Shapes:
    """`traced` gives the results' shapes for inputs of plain shapes."""
    examples = list(map(example_of, inputs))
    results = traced(examples)
    start = [n for shape in results for n in shape]

    # Sizes that are equal now vary together, since the layer may need them to be equal.
    symbols: dict[int, Any] = {}
    for shape, example in zip(inputs, examples, strict=True):
        for size, value in zip(shape, example, strict=True):
            if isinstance(size, torch.SymInt):
                guard_bool(size == symbols.setdefault(value, size))

    def probe(changes: dict[int, int]) -> list[int] | None:
        shapes = [
            tuple(changes.get(n, n) if isinstance(size, torch.SymInt) else n for size, n in pairs)
            for pairs in map(zip, inputs, examples)
        ]
        try:
            found = traced(shapes)
        except Exception:  # A layer is free to refuse sizes that no caller gave it.
            return None
        same_ranks = list(map(len, found)) == list(map(len, results))
        return [n for shape in found for n in shape] if same_ranks else []

    found = {value: _slopes(value, start, probe) for value in symbols}
    slopes = {value: own for value, own in found.items() if own is not None}
    while len(slopes) > 1:
        doubled = {value: 2 * value for value in slopes}
        if probe(doubled) == _extrapolated(start, slopes, doubled):
            break
        slopes.popitem()  # A result's size is a product of two, as after flattening.
    for value, symbol in symbols.items():
        if value in slopes:
            guard_bool(symbol <= _reach(value))
        else:
            guard_int(symbol)
    sizes = iter(_extrapolated(start, slopes, symbols))
    return [[next(sizes) for _ in shape] for shape in results]


def _reach(value: int) -> int:
    return value * max(_GROWTH, _LEAST_REACH // max(value, 1))


def _slopes(value: int, start: list[int], probe: Probe) -> list[int] | None:
    """By how much each result's size grows with the input size `value`, if that is linear."""
    tried = sorted({2, value + 1, value + 2, 2 * value, _reach(value)} - {value})
    seen = {n: sizes for n in tried if (sizes := probe({value: n})) is not None}
    if len(seen) < 2 or any(len(sizes) != len(start) for sizes in seen.values()):
        return None
    far = max(seen)
    slopes = [(end - n) // (far - value) for n, end in zip(start, seen[far], strict=True)]
    fits = all(_extrapolated(start, {value: slopes}, {value: n}) == seen[n] for n in seen)
    return slopes if fits else None


def _extrapolated(start: list[int], slopes: dict[int, list[int]], new: dict[int, Any]) -> list[Any]:
    return [
        n + sum(own[i] * (new[value] - value) for value, own in slopes.items() if own[i])
        for i, n in enumerate(start)
    ]
