"""Quicker operators for formulas on 16-bit arrays, whose rounding hides the difference."""

from __future__ import annotations

from collections.abc import Sequence

from nnlayers.ir.expression import Expr, is_constant, node, walk


def coarsened(roots: Sequence[Expr], to_bfloat16: bool) -> tuple[Expr, ...]:
    """`roots` right to about 18 bits, or to 11 if they are all rounded `to_bfloat16`."""
    made: dict[Expr, Expr] = {}
    for e in walk(roots):
        args = tuple(made[arg] for arg in e.args)
        if _is_logistic(e):
            made[e] = node("coarse_reciprocal", args[1:], e.kind, e.payload)
        else:
            is_coarse = e.op == "exp" or (e.op == "tanh" and to_bfloat16)
            made[e] = node(f"coarse_{e.op}" if is_coarse else e.op, args, e.kind, e.payload)
    return tuple(made[root] for root in roots)


def _is_logistic(e: Expr) -> bool:
    """Whether it is `1 / (1 + exp(x))`.

    Other quotients may be exact, or may be large where the divisor's reciprocal is flushed to 0.
    """
    if e.op != "div" or not is_constant(e.args[0], 1) or e.args[1].op != "add":
        return False
    one, power = sorted(e.args[1].args, key=lambda term: term.op == "exp")
    return power.op == "exp" and is_constant(one, 1)
