"""A call's arguments as tensors, numbers and a template. torch.compile traces through this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch

# Arguments are never bytes, so these cannot be taken for one.
_TENSOR, _NUMBER = b"tensor", b"number"
_INTEGERS = (int, torch.SymInt)
#: A mark for each argument, and the names of those that came last, as keywords.
Template = tuple[tuple[Any, ...], tuple[str, ...]]


def flatten(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], list[Any], Template]:
    """The tensors, the numbers, and a template that says where they go."""
    tensors: list[Any] = []
    numbers: list[Any] = []
    marks = _marked([*args, *kwargs.values()] if kwargs else args, tensors, numbers)
    return tensors, numbers, (marks, tuple(kwargs))


def _marked(values: Sequence[Any], tensors: list[Any], numbers: list[Any]) -> tuple[Any, ...]:
    marks: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            marks.append(_TENSOR)
        elif value is None or isinstance(value, (bool, str)):
            marks.append(value)
        elif isinstance(value, (tuple, list)):
            marks.append(_marked(value, tensors, numbers))
        else:
            numbers.append(_as_number(value))
            marks.append(_NUMBER)
    return tuple(marks)


def _as_number(value: Any) -> Any:
    if type(value) in (int, float, torch.SymInt, torch.SymFloat):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    raise TypeError(
        "a layer from nn.to_torch takes tensors, numbers, strings, None and tuples of these, got "
        f"{type(value).__name__}: give other values to the layer itself, as with functools.partial"
    )


def as_text(numbers: Sequence[Any]) -> str:
    """As a key, text keeps 1 apart from 1.0 and 0.0 from -0.0, and NaN is equal to itself."""
    return " ".join([repr(int(n) if isinstance(n, _INTEGERS) else float(n)) for n in numbers])


def bound(layer: Callable[..., Any], template: Template, numbers: str) -> Callable[..., Any]:
    """`layer` as a function of what stands for the tensors."""
    marks, keywords = template
    parsed = [int(n) if n.lstrip("-").isdecimal() else float(n) for n in numbers.split()]

    def call(*inputs: Any) -> Any:
        values = _filled(marks, {_TENSOR: iter(inputs), _NUMBER: iter(parsed)})
        count = len(values) - len(keywords)
        return layer(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    return call


def _filled(mark: Any, sources: Mapping[bytes, Iterator[Any]]) -> Any:
    if isinstance(mark, tuple):
        return tuple(_filled(part, sources) for part in mark)
    return next(sources[mark]) if isinstance(mark, bytes) else mark
