"""Normalisation layers.

`param_init` maps a parameter's name to its initializer. `beta` and `mean` start at 0, and `gamma`
and `var` at 1. `no_bias` leaves out `beta`, and `no_scale` leaves out `gamma`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import nnlayers.functions as F
from nnlayers.graph.spec import Shape, as_axes
from nnlayers.graph.variable import Variable
from nnlayers.initializer import ConstantInitializer
from nnlayers.parameter import Initializer, get_parameter_or_create
from nnlayers.parametric_functions.scoping import parametric_function_api, trainable

__all__ = ["batch_normalization", "layer_normalization", "rms_normalization"]

Axes = int | Sequence[int]
Initializers = Mapping[str, Initializer] | None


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
        get_parameter_or_create(name, shape, _initializer(param_init, name), need_grad=False)
        for name in ("mean", "var")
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
