"""Cheaper forms of the selections in ReLU and its gradient, which C compilers do not find."""

from __future__ import annotations

import math
from dataclasses import replace

from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, node
from nnlayers.ir.kernel import KernelIR


def with_cheaper_selections(kernel: KernelIR) -> KernelIR:
    """`kernel` with the same bits, since a maximum with a constant needs no test for NaN."""
    if not any(map(_is_floor, kernel.nodes)):
        return kernel
    made: dict[Expr, Expr] = {}
    for e in kernel.nodes:
        args = tuple(made[arg] for arg in e.args)
        if _is_floor(e):
            made[e] = s.where(args[0] <= args[1], args[1], args[0])
        elif e.op == "less" and _is_floor(e.args[1]) and e.args[1].args[1] is e.args[0]:
            made[e] = args[0] < made[e.args[1].args[0]]
        else:
            made[e] = node(e.op, args, e.kind, e.payload) if args else e
    return replace(kernel, results=tuple(made[e] for e in kernel.results))


def _is_floor(e: Expr) -> bool:
    return e.op == "maximum" and e.args[1].op == "constant" and not math.isnan(e.args[1].payload)
