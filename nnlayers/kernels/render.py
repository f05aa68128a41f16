"""Expression trees as scalar statements that are both C and CUDA."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from nnlayers.kernels import faults
from nnlayers.kernels.expression import Expr, Kind, walk
from nnlayers.kernels.operators import OPERATORS, REDUCTIONS

C_TYPES = {Kind.BOOL: "bool", Kind.INT: "long long", Kind.FLOAT: "real"}
_LARGEST_INT = 2**63 - 1


def literal(value: float, kind: Kind) -> str:
    if kind is Kind.BOOL:
        return "1" if value else "0"
    if kind is Kind.INT:
        if value < -_LARGEST_INT:  # C has no literal for the least integer.
            return f"(-{_LARGEST_INT}LL - 1)"
        return f"({int(min(value, _LARGEST_INT))}LL)"
    if math.isnan(value):
        return "((real)NAN)"
    if math.isinf(value):
        return "((real)INFINITY)" if value > 0 else "(-(real)INFINITY)"
    return f"((real){float(value)!r})"


def identity(reduction: Expr) -> str:
    """The value that a `reduce` node's accumulator starts from."""
    return literal(REDUCTIONS[reduction.payload].identity, reduction.kind)


def combine(reduction: Expr, a: str, b: str) -> str:
    """Two partial results of a `reduce` node as one. Each text may be evaluated twice."""
    return OPERATORS[REDUCTIONS[reduction.payload].operator].c.format(a, b)


def numbers_of(roots: Iterable[Expr]) -> list[Expr]:
    """The `number` leaves, which a kernel takes as parameters."""
    return [e for e in walk(roots) if e.op == "number"]


def statements(roots: Sequence[Expr], names: dict[Expr, str], prefix: str = "v") -> list[str]:
    """Declarations that compute `roots`.

    `names` holds the text of every argument, number and reduction in use, and of whatever else
    is already computed. It gains the text of each new node.
    """
    lines: list[str] = []
    for e in walk(roots, stop=names.__contains__):
        if e in names:
            continue
        if e.op == "constant":
            names[e] = literal(e.payload, e.kind)
            continue
        operands = [names[arg] for arg in e.args]
        if e.op == "convert":
            text = f"({C_TYPES[e.kind]}){operands[0]}"
        elif e.op == "narrow":
            text = f"nl_as_{e.payload.name}({operands[0]})"
        elif e.op == "abs" and e.kind is Kind.FLOAT:
            text = f"nl_fabs({operands[0]})"  # Compilers do not find this in the general form.
        elif e.op == "checked":
            text = OPERATORS[e.op].c.format(*operands, faults.code(e.payload))
        else:
            text = OPERATORS[e.op].c.format(*operands)
        names[e] = f"{prefix}{len(lines)}"
        lines.append(f"const {C_TYPES[e.kind]} {names[e]} = {text};")
    return lines
