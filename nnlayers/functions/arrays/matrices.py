"""Diagonals and triangles."""

from __future__ import annotations

from nnlayers.functions.arrays.slicing import part
from nnlayers.graph import views
from nnlayers.graph.elementwise import full, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["eye_like", "matrix_diag", "matrix_diag_part", "trilu"]


@elementwise
def _within(x: Expr, row: Int, column: Int, low: Int, high: Int) -> Expr:
    return s.where((low <= column - row) & (column - row <= high), x, 0)


def band(x: Variable, low: int | None, high: int | None) -> Variable:
    """The diagonals `low` to `high` of matrices, with 0 elsewhere. None sets no limit."""
    if x.ndim < 2:
        raise ValueError(f"x needs two axes or more, got shape {x.shape}")
    limits = (-x.shape[-2] if low is None else low, x.shape[-1] if high is None else high)
    places = positions(x.shape, -2), positions(x.shape, -1)
    result: Variable = _within(x, *places, *(full((), limit, int) for limit in limits))
    return result


def square_size(x: Variable) -> int:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"x must hold square matrices (..., N, N), got shape {x.shape}")
    return x.shape[-1]


@operation("MatrixDiag")
def matrix_diag(x: Variable) -> Variable:
    """`y[..., i, i] = x[..., i]`, and 0 elsewhere: (*B, N) gives (*B, N, N)."""
    if x.ndim == 0:
        raise ValueError("x needs an axis, got shape ()")
    return band(views.broadcast(views.reshape(x, (*x.shape, 1)), (*x.shape, x.shape[-1])), 0, 0)


@operation("MatrixDiagPart")
def matrix_diag_part(x: Variable) -> Variable:
    """`y[..., i] = x[..., i, i]`: (*B, N, N) gives (*B, N)."""
    n = square_size(x)
    return part(views.reshape(x, (*x.shape[:-2], n * n)), -1, None, None, n + 1)


@operation("Trilu")
def trilu(x: Variable, k: int = 0, upper: bool = True) -> Variable:
    """`x[..., i, j]` where `j - i >= k`, or without `upper` where `j - i <= k`, and else 0.

    `x` and the result are (*B, M, N).
    """
    return band(x, k, None) if upper else band(x, None, k)


@operation("EyeLike")
def eye_like(x: Variable, k: int = 0) -> Variable:
    """1 where `j - i == k` and 0 elsewhere, in the shape (..., M, N) of `x`."""
    return band(full(x.shape, 1), k, k)
