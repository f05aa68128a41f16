"""Sketch: an ONNX graph as plain Python values, which can be compared and pruned."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

#: A tensor's number.
Tensor: TypeAlias = int


class ExportError(ValueError, NotImplementedError):
    """A graph holds a function that has no form in ONNX, or that needs a fixed batch size."""


class Call(NamedTuple):
    #: The ONNX operator, or None for a function that has none.
    op: str | None
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: dict[str, Any]
    #: The user's function that it is part of, as errors name it.
    origin: str


class Sketch:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.constants: dict[Tensor, np.ndarray] = {}
        #: The names of the constants that are parameters.
        self.names: dict[Tensor, str] = {}
        self.origin = ""
        self._count = 0

    def tensor(self) -> Tensor:
        self._count += 1
        return self._count

    def constant(self, values: Any, dtype: DTypeLike = np.int64) -> Tensor:
        tensor = self.tensor()
        self.constants[tensor] = np.asarray(values, dtype)
        return tensor

    def several(
        self, op: str | None, count: int, *inputs: Tensor, **attributes: Any
    ) -> list[Tensor]:
        outputs = [self.tensor() for _ in range(count)]
        self.calls.append(Call(op, inputs, tuple(outputs), attributes, self.origin))
        return outputs

    def __call__(self, op: str | None, *inputs: Tensor, **attributes: Any) -> Tensor:
        return self.several(op, 1, *inputs, **attributes)[0]

    def cast(self, tensor: Tensor, source: DTypeLike, target: DTypeLike) -> Tensor:
        same = np.dtype(source) == np.dtype(target)
        return tensor if same else self("Cast", tensor, to=np.dtype(target))

    def reshape(self, tensor: Tensor, shape: Iterable[int]) -> Tensor:
        sizes = list(shape)
        literal_zero = {"allowzero": 1} if 0 in sizes else {}
        return self("Reshape", tensor, self.constant(sizes), **literal_zero)

    def full(self, shape: Iterable[int], value: float, dtype: DTypeLike) -> Tensor:
        return self("Expand", self.constant(value, dtype), self.constant(list(shape)))

    def arange(self, size: int) -> Tensor:
        return self("Range", self.constant(0), self.constant(size), self.constant(1))

    def prune(self, results: Iterable[Tensor]) -> None:
        """Drop what `results` do not need. Raises if they need what has no operator."""
        live, calls = set(results), []
        for call in reversed(self.calls):
            if not live.isdisjoint(call.outputs):
                live.update(call.inputs)
                calls.append(call)
        self.calls = calls[::-1]
        self.constants = {t: values for t, values in self.constants.items() if t in live}
        for call in self.calls:
            if call.op is None:
                raise ExportError(f"{call.origin} cannot be exported: {call.attributes['reason']}")
