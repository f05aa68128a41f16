"""Batch normalisation over the batches of several ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nnlayers.functions as F
from nnlayers.graph.variable import Variable
from nnlayers.parametric_functions.normalization import batch_parameters
from nnlayers.parametric_functions.scoping import Initializers, parametric_function_api

__all__ = ["sync_batch_normalization"]


@parametric_function_api("bn")
def sync_batch_normalization(
    inp: Variable,
    comm: Any,
    group: str = "world",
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
    """`F.sync_batch_normalization`, with the parameters of `batch_normalization`."""
    parameters = batch_parameters(inp, axes, param_init, fix_parameters, no_scale, no_bias)
    return F.sync_batch_normalization(
        inp, *parameters, comm, group, axes, decay_rate, eps, batch_stat, output_stat
    )
