"""What loops and epilogues share: elements and launch-time numbers as C."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from nnlayers.graph.spec import DType, is_float
from nnlayers.kernels.expression import Expr, Kind
from nnlayers.kernels.render import C_TYPES, numbers_of


def loaded(element: str, dtype: DType, kind: Kind) -> str:
    """The value of a stored `element`."""
    if is_float(dtype) and dtype.itemsize == 2:
        element = f"from_{dtype.name}({element})"
    return f"({C_TYPES[kind]}){element}"


def stored(value: str, dtype: DType) -> str:
    if dtype.kind == "b":
        return f"(bool){value}"
    return f"to_{dtype.name}({value})" if is_float(dtype) and dtype.itemsize == 2 else value


def offset(indices: Sequence[str], strides: Sequence[int]) -> str:
    terms = zip(indices, strides, strict=True)
    return " + ".join(i if step == 1 else f"{i} * {step}" for i, step in terms if step) or "0"


class Numbers:
    """The `number` leaves of some formulas, which reach a kernel in one more array."""

    def __init__(self, roots: Iterable[Expr]) -> None:
        leaves = numbers_of(roots)
        self.names = {e: f"n{i}" for i, e in enumerate(leaves)}
        self.array = np.zeros(len(leaves), np.int64)
        for i, e in enumerate(leaves):
            (self.array.view(np.float64) if e.kind is Kind.FLOAT else self.array)[i] = e.payload

    def declarations(self, pointer: str) -> list[str]:
        return [
            f"const {C_TYPES[e.kind]} {name} = "
            f"((const {'double' if e.kind is Kind.FLOAT else 'long long'} *){pointer})[{i}];"
            for i, (e, name) in enumerate(self.names.items())
        ]


def indented(lines: Iterable[str]) -> str:
    """Lines of C as text, indented by their braces."""
    depth, text = 0, []
    for line in lines:
        depth -= line.startswith("}")
        text.append("  " * depth + line + "\n")
        depth += line.endswith("{")
    return "".join(text)
