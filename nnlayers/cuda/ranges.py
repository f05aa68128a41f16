"""A formula applied straight to ranges of device arrays, with no graph around it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.generated import KernelCallCuda
from nnlayers.graph.context import Context
from nnlayers.graph.formula import Formula
from nnlayers.graph.spec import ALIGNMENT, Array, Shape
from nnlayers.ir.expression import argument, substitute
from nnlayers.ir.kernel import Access, Axis, KernelIR


def check_on_gpu(gpu: device.Gpu, task: str, *arrays: Array) -> None:
    for array in arrays:
        if not gpu.holds(array):
            raise TypeError(f"{task}: expected a CuPy array on {gpu.name}, got {type(array)}")


def formula_over(
    context: Context,
    formula: Callable[..., Any],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    numbers: dict[str, Any],
) -> Callable[[], None]:
    """A call that queues `outputs = formula(*inputs, **numbers)`, in float64 if any array is."""
    gpu = device.gpu_of(context)
    check_on_gpu(gpu, "transform", *inputs, *outputs)
    if not inputs:
        raise TypeError("transform: the formula needs at least one input")
    formula = formula if isinstance(formula, Formula) else Formula(formula)
    traced = formula(*map(argument, range(len(inputs))), **numbers)
    parts = traced if isinstance(traced, tuple) else (traced,)
    results = substitute(parts, {}, keep_gradients=False)
    shape = outputs[0].shape
    if len(results) != len(outputs) or any(y.shape != shape for y in outputs):
        raise ValueError(f"transform: out must be {len(results)} arrays of one shape")
    if not math.prod(shape):
        return lambda: None

    loads, stores = ([_footprint(gpu, x, shape) for x in side] for side in (inputs, outputs))
    for store in stores:
        others = (x for x in loads + stores if x is not store)
        if any(_overlap_shifted(x, store) for x in others):
            raise ValueError("transform: out may be an input, but must not overlap one otherwise")
    flat = all(x.flags.c_contiguous for x in loads + stores)
    extent = (math.prod(shape),) if flat else shape

    def access(number: int, array: Array, footprint: np.ndarray) -> Access:
        strides = (1,) if flat else tuple(step // array.itemsize for step in footprint.strides)
        return Access(
            number, array.dtype, strides, alignment=math.gcd(gpu.address(array), ALIGNMENT)
        )

    wide = any(x.dtype == np.float64 for x in (*inputs, *outputs))
    accesses = tuple(map(access, itertools.count(), (*inputs, *outputs), loads + stores))
    kernel = KernelIR(
        extent,
        (Axis.MAP,) * len(extent),
        np.dtype(np.float64 if wide else np.float32),
        accesses[: len(inputs)],
        (),
        accesses[len(inputs) :],
        results,
    )
    function = KernelCallCuda([kernel], context)
    function.setup(())
    return functools.partial(function.forward, tuple(inputs), tuple(outputs))


def _footprint(gpu: device.Gpu, array: Array, shape: Shape) -> np.ndarray:
    """A NumPy array over the same addresses, for its geometry alone: it must never be read."""
    interface = {
        "data": (gpu.address(array), True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
        "version": 3,
    }
    try:
        return np.broadcast_to(np.asarray(SimpleNamespace(__array_interface__=interface)), shape)
    except ValueError:
        raise ValueError(f"transform: shape {array.shape} does not broadcast to {shape}") from None


def _overlap_shifted(a: np.ndarray, b: np.ndarray) -> bool:
    return a.__array_interface__ != b.__array_interface__ and np.shares_memory(a, b)
