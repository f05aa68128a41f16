"""Normalisations of a layer's weights. Each keeps their shape."""

from __future__ import annotations

from typing import Any

from nnlayers.functions.elementwise.arithmetic import choose
from nnlayers.functions.elementwise.logic import maximum_scalar
from nnlayers.functions.normalization.layers import other_axes, tensor_normalization
from nnlayers.functions.reductions.norms import rescale
from nnlayers.graph import views
from nnlayers.graph.composite import overwrite
from nnlayers.graph.context import widened
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import as_axis
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = ["spectral_norm", "weight_normalization", "weight_standardization"]


def _along(w: Variable, dim: int, name: str, vector: Variable) -> Variable:
    """`vector` laid along the axis `dim` of `w`."""
    if vector.size != w.shape[dim]:
        raise ValueError(f"{name} has shape {vector.shape}, expected ({w.shape[dim]},)")
    return views.reshape(vector, [n if axis == dim else 1 for axis, n in enumerate(w.shape)])


@elementwise
def _unscaled_inverse(squares: Expr, scale: Expr, *, eps: float) -> Expr:
    return 1 / (scale * s.sqrt(squares + eps / scale / scale))


def _inverse_length(x: Variable, axes: tuple[int, ...], eps: float) -> Variable:
    # Scaled down, no square overflows. Any scale gives the same result, so it needs no gradient.
    scale = maximum_scalar(reduce("max", abs(x), axes), 1)
    inverse: Variable = _unscaled_inverse(reduce("sum", (x / scale) ** 2, axes), scale, eps=eps)
    return inverse


@operation("WeightNormalization")
def weight_normalization(w: Variable, g: Variable, dim: int = 0, eps: float = 1e-12) -> Variable:
    """`g * w / sqrt(sum(w ** 2) + eps)`, summed over all axes but `dim`, whose size `g` has."""
    dim = as_axis(dim, w.ndim, "dim")
    with widened():
        scale = _along(w, dim, "g", g) * _inverse_length(w, other_axes(w, [dim]), eps)
    return w * scale


@operation("WeightStandardization")
def weight_standardization(
    w: Variable, channel_axis: int = 0, eps: float = 1e-05, output_stat: bool = False
) -> Any:
    """`(w - mean) / sqrt(variance + eps)`, over all axes but `channel_axis`.

    `output_stat` also returns the statistics, which have size 1 on those axes.
    """
    channel = as_axis(channel_axis, w.ndim, "channel_axis")
    return tensor_normalization(w, channel, eps=eps, output_stat=output_stat)


@operation("SpectralNorm")
def spectral_norm(
    w: Variable,
    u: Variable,
    dim: int = 0,
    itr: int = 1,
    eps: float = 1e-12,
    test: bool = False,
    output_u: bool = False,
) -> Any:
    """`w / (u @ W @ v)`, where `W` is `w` as a matrix with the axis `dim` for its rows.

    The singular vectors come from `itr` steps of power iteration from `u`, of that axis's size,
    and are constants to the gradient. Every forward stores the new `u`, unless `test` is set.
    `output_u` also returns the `u` from before. Zero weights give zeros, and leave `u` as it is.
    """
    if itr < 1:
        raise ValueError(f"itr must be at least 1, got {itr}")
    dim = as_axis(dim, w.ndim, "dim")
    columns, before = other_axes(w, [dim]), views.detach(u)
    left = _along(w, dim, "u", before)
    with widened():
        for _ in range(itr):
            right = reduce("sum", w * left, (dim,))
            right = views.detach(right * _inverse_length(right, columns, eps))
            image = reduce("sum", w * right, columns)
            left = views.detach(image * _inverse_length(image, (dim,), eps))
        sigma = reduce("sum", left * image, (dim,))
        if not test:
            overwrite(u, choose(views.reshape(sigma, ()), views.reshape(left, u.shape), before))
    y = rescale(w, sigma)
    return (y, before) if output_u else y
