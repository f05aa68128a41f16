"""Quicker operators for formulas on 16-bit arrays, whose rounding hides the difference."""

from __future__ import annotations

from collections.abc import Sequence

from nnlayers.ir.expression import Expr, node, walk


def coarsened(roots: Sequence[Expr], to_bfloat16: bool) -> tuple[Expr, ...]:
    """`roots` right to about 18 bits, or to 11 if they are all rounded `to_bfloat16`."""
    made: dict[Expr, Expr] = {}
    for e in walk(roots):
        args = tuple(made[arg] for arg in e.args)
        is_coarse = e.op == "exp" or (e.op == "tanh" and to_bfloat16) or _is_logistic(e)
        made[e] = node(f"coarse_{e.op}" if is_coarse else e.op, args, e.kind, e.payload)
    return tuple(made[root] for root in roots)


def _is_logistic(e: Expr) -> bool:
    """Whether it divides by `1 + exp(x)`. Other quotients may be exact, and must stay so."""
    if e.op != "div" or e.args[1].op != "add":
        return False
    one, power = sorted(e.args[1].args, key=lambda term: term.op == "exp")
    return power.op == "exp" and one.op == "constant" and bool(one.payload == 1)
