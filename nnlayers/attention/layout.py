"""How the kernels lay out attention's results."""

from __future__ import annotations

from nnlayers.graph.spec import Order, Spec


def heads_together(q: Spec) -> Order:
    """Such as (B, T, H, D) for (B, H, T, D), so that joining the heads moves nothing.

    The heads are the axes that lie so in `q`, or else all leading axes but the first.
    """
    *leading, queries, features = range(q.ndim)
    inside = [a for a in leading if q.shape[a] > 1 and 0 < q.strides[a] < q.strides[queries]]
    heads = inside if inside and q.strides[features] == 1 else leading[1:]
    return (*(axis for axis in leading if axis not in heads), queries, *heads, features)
