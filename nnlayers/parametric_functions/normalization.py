"""Normalisation layers.

`param_init` maps a parameter's name to its initializer. `beta` and `mean` start at 0, and `gamma`
and `var` at 1. `no_bias` leaves out `beta`, and `no_scale` leaves out `gamma`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nnlayers.functions as F
from nnlayers.graph.spec import Shape, as_axes, as_axis
from nnlayers.graph.variable import Variable
from nnlayers.initializer import (
    ConstantInitializer,
    NormalInitializer,
    WeightNormalizationScaleInitializer,
)
from nnlayers.parameter import Initializer
from nnlayers.parametric_functions.scoping import (
    Initializers,
    parametric_function_api,
    trainable,
    untrainable,
)
from nnlayers.parametric_functions.weights import or_default

__all__ = [
    "batch_normalization",
    "fused_batch_normalization",
    "group_normalization",
    "instance_normalization",
    "layer_normalization",
    "mean_subtraction",
    "rms_normalization",
    "spectral_norm",
    "weight_normalization",
]

Axes = int | Sequence[int]


def _initializer(param_init: Initializers, name: str) -> Initializer:
    given = (param_init or {}).get(name)
    return ConstantInitializer(name in ("gamma", "var")) if given is None else given


def _shape_on(inp: Variable, axes: Axes, name: str) -> Shape:
    kept = as_axes(axes, inp.ndim, name)
    return tuple(n if axis in kept else 1 for axis, n in enumerate(inp.shape))


def shift_and_scale(
    shape: Shape, param_init: Initializers, fixed: bool, no_scale: bool, no_bias: bool
) -> tuple[Variable | None, Variable | None]:
    """The parameters `beta` and `gamma`."""
    beta, gamma = (
        None if absent else trainable(name, shape, _initializer(param_init, name), fixed)
        for name, absent in (("beta", no_bias), ("gamma", no_scale))
    )
    return beta, gamma


def batch_parameters(
    inp: Variable, axes: Axes, param_init: Initializers, fixed: bool, no_scale: bool, no_bias: bool
) -> tuple[Variable | None, Variable | None, Variable, Variable]:
    """The parameters `beta`, `gamma`, `mean` and `var` of a batch normalisation."""
    shape = _shape_on(inp, axes, "batch_normalization: axes")
    beta, gamma = shift_and_scale(shape, param_init, fixed, no_scale, no_bias)
    mean, variance = (
        untrainable(name, shape, _initializer(param_init, name)) for name in ("mean", "var")
    )
    return beta, gamma, mean, variance


@parametric_function_api("bn")
def batch_normalization(
    inp: Variable,
    axes: Sequence[int] = (1,),
    decay_rate: float = 0.9,
    eps: float = 1e-05,
    batch_stat: bool = True,
    output_stat: bool = False,
    fix_parameters: bool = False,
    param_init: Initializers = None,
    no_scale: bool = False,
    no_bias: bool = False,
) -> Any:
    """`F.batch_normalization` with `beta`, `gamma`, and the untrainable `mean` and `var`.

    Each has the sizes of `inp` on `axes`, and size 1 elsewhere.
    """
    parameters = batch_parameters(inp, axes, param_init, fix_parameters, no_scale, no_bias)
    return F.batch_normalization(inp, *parameters, axes, decay_rate, eps, batch_stat, output_stat)


@parametric_function_api("layer_normalization")
def layer_normalization(
    inp: Variable,
    batch_axis: Axes = 0,
    eps: float = 1e-05,
    output_stat: bool = False,
    fix_parameters: bool = False,
    param_init: Initializers = None,
    no_scale: bool = False,
    no_bias: bool = False,
) -> Any:
    """`F.layer_normalization` with `beta` and `gamma`: `inp`'s shape, but 1 on `batch_axis`."""
    batch = as_axes(batch_axis, inp.ndim, "layer_normalization: batch_axis")
    shape = tuple(1 if axis in batch else n for axis, n in enumerate(inp.shape))
    beta, gamma = shift_and_scale(shape, param_init, fix_parameters, no_scale, no_bias)
    return F.layer_normalization(inp, beta, gamma, batch_axis, eps, output_stat)


@parametric_function_api("rms_normalization")
def rms_normalization(
    inp: Variable,
    axis: Axes = -1,
    eps: float = 1e-6,
    fix_parameters: bool = False,
    param_init: Initializers = None,
    no_scale: bool = False,
) -> Variable:
    """`F.rms_normalization` with `gamma`: the sizes of `inp` on `axis`, and size 1 elsewhere."""
    shape = _shape_on(inp, axis, "rms_normalization: axis")
    _, gamma = shift_and_scale(shape, param_init, fix_parameters, no_scale, no_bias=True)
    return F.rms_normalization(inp, gamma, axis, eps)


@parametric_function_api("bn")
def fused_batch_normalization(
    inp: Variable,
    z: Variable | None = None,
    axes: Sequence[int] = (1,),
    decay_rate: float = 0.9,
    eps: float = 1e-05,
    batch_stat: bool = True,
    nonlinearity: str = "relu",
    output_stat: bool = False,
    fix_parameters: bool = False,
    param_init: Initializers = None,
    no_scale: bool = False,
    no_bias: bool = False,
) -> Any:
    """`F.fused_batch_normalization` with the parameters of `batch_normalization`."""
    parameters = batch_parameters(inp, axes, param_init, fix_parameters, no_scale, no_bias)
    return F.fused_batch_normalization(
        inp, *parameters, z, axes, decay_rate, eps, batch_stat, nonlinearity, output_stat
    )


@parametric_function_api("instance_normalization")
def instance_normalization(
    inp: Variable,
    channel_axis: int = 1,
    batch_axis: Axes = 0,
    eps: float = 1e-05,
    output_stat: bool = False,
    fix_parameters: bool = False,
    param_init: Initializers = None,
    no_scale: bool = False,
    no_bias: bool = False,
) -> Any:
    """`F.instance_normalization` with `beta` and `gamma`, of size 1 but on `channel_axis`."""
    shape = _shape_on(inp, channel_axis, "instance_normalization: channel_axis")
    beta, gamma = shift_and_scale(shape, param_init, fix_parameters, no_scale, no_bias)
    return F.instance_normalization(inp, beta, gamma, channel_axis, batch_axis, eps, output_stat)


@parametric_function_api("group_normalization")
def group_normalization(
    inp: Variable,
    num_groups: int,
    channel_axis: int = 1,
    batch_axis: Axes = 0,
    eps: float = 1e-05,
    output_stat: bool = False,
    fix_parameters: bool = False,
    param_init: Initializers = None,
    no_scale: bool = False,
    no_bias: bool = False,
) -> Any:
    """`F.group_normalization` with `beta` and `gamma`, of size 1 but on `channel_axis`."""
    shape = _shape_on(inp, channel_axis, "group_normalization: channel_axis")
    beta, gamma = shift_and_scale(shape, param_init, fix_parameters, no_scale, no_bias)
    return F.group_normalization(
        inp, beta, gamma, num_groups, channel_axis, batch_axis, eps, output_stat
    )


@parametric_function_api("mean_subtraction")
def mean_subtraction(
    inp: Variable,
    base_axis: int = 1,
    update_running_mean: bool = True,
    fix_parameters: bool = False,
) -> Variable:
    """`F.mean_subtraction` with the untrainable `mean`, of one sample's shape, and count `t`."""
    shape = inp.shape[as_axis(base_axis, inp.ndim, "mean_subtraction: base_axis") :]
    mean, count = untrainable("mean", shape), untrainable("t", (1,))
    return F.mean_subtraction(inp, mean, count, base_axis, update_running_mean)


@parametric_function_api("spectral-norm")
def spectral_norm(
    w: Variable,
    dim: int = 0,
    itr: int = 1,
    eps: float = 1e-12,
    test: bool = False,
    u_init: Initializer = None,
    fix_parameters: bool = True,
) -> Any:
    """`F.spectral_norm` with the untrainable `u`, of the size of axis `dim`: for `apply_w`."""
    shape = (w.shape[as_axis(dim, w.ndim, "spectral_norm: dim")],)
    u = untrainable("u", shape, or_default(u_init, NormalInitializer()))
    return F.spectral_norm(w, u, dim, itr, eps, test)


@parametric_function_api("wn")
def weight_normalization(
    w: Variable,
    dim: int = 0,
    eps: float = 1e-12,
    g_init: Initializer = None,
    fix_parameters: bool = False,
) -> Variable:
    """`F.weight_normalization` with `g`, which starts at the norms of `w`: for `apply_w`."""
    shape = (w.shape[as_axis(dim, w.ndim, "weight_normalization: dim")],)
    initializer = or_default(g_init, WeightNormalizationScaleInitializer(w, dim, eps))
    return F.weight_normalization(w, trainable("g", shape, initializer, fix_parameters), dim, eps)
