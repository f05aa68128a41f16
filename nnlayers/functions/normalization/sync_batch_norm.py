"""Batch normalisation over the batches of several ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnlayers.functions.normalization.layers import batch_normalization
from nnlayers.graph.composite import overwrite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Assemble, reshape, window
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = ["sync_batch_normalization"]


@elementwise
def _moved_towards(running: Expr, batch: Expr, *, decay: float) -> Expr:
    return decay * running + (1 - decay) * batch


@elementwise
def _unbiased(variance: Expr, count: Expr) -> Expr:
    return variance * (count / s.maximum(count - 1, 1))


@operation("SyncBatchNormalization")
def sync_batch_normalization(
    x: Variable,
    beta: Variable | None,
    gamma: Variable | None,
    mean: Variable | None,
    variance: Variable | None,
    comm: Any,
    group: str = "world",
    axes: Sequence[int] = (1,),
    decay_rate: float = 0.9,
    eps: float = 1e-05,
    batch_stat: bool = True,
    output_stat: bool = False,
) -> Any:
    """`batch_normalization` with the statistics of `x` on all ranks of `comm`'s `group` together.

    The ranks' batches may differ in size. Each rank's gradients are those of the sum of all ranks'
    losses. With `comm=None`, as `communicators.world()` gives a lone process, nothing is sent.
    """
    if comm is None or not batch_stat:
        settings = (axes, decay_rate, eps, batch_stat, output_stat)
        return batch_normalization(x, beta, gamma, mean, variance, *settings)
    if not hasattr(comm, "_stacked"):
        raise TypeError(f"comm must come from nnlayers.communicators, got {comm!r}")
    _, own_mean, own_variance = batch_normalization(
        x, None, None, None, None, axes, output_stat=True
    )
    with widened():
        own_count = full((1,), x.size // max(own_mean.size, 1))
        count, batch_mean, batch_variance = _pooled(own_count, own_mean, own_variance, comm, group)
        for running, batch in ((mean, batch_mean), (variance, _unbiased(batch_variance, count))):
            if running is not None:
                overwrite(running, _moved_towards(running, batch, decay=decay_rate))
    statistics = (batch_mean, batch_variance)
    return batch_normalization(
        x, beta, gamma, *statistics, axes, decay_rate, eps, False, output_stat
    )


def _pooled(
    count: Variable, mean: Variable, variance: Variable, comm: Any, group: str
) -> tuple[Variable, Variable, Variable]:
    """The statistics of all ranks, in one exchange. Summed squares would lose a large mean."""
    n = mean.size
    spans = [range(n), range(n, 2 * n), range(2 * n, 2 * n + 1)]
    pack = Assemble((2 * n + 1,), [(span,) for span in spans])
    table = comm._stacked(pack(reshape(mean, (n,)), reshape(variance, (n,)), count), group)
    means, variances, counts = (window(table, slice(None), slice(r.start, r.stop)) for r in spans)
    total = reduce("sum", counts, (0,))
    shares = counts / total
    pooled_mean = reduce("sum", shares * means, (0,))
    pooled_variance = reduce("sum", shares * (variances + (means - pooled_mean) ** 2), (0,))
    return (
        reshape(total, ()),
        reshape(pooled_mean, mean.shape),
        reshape(pooled_variance, mean.shape),
    )
