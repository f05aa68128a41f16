"""Operands as Hopper's copy engine is told about them."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from nnlayers.cuda.kernel import by_value
from nnlayers.cuda.tensor_cores.problems import LINE_BYTES, Gather, Operand, Problem
from nnlayers.graph.spec import DType, Shape

#: float32 is rounded to tf32 on its way.
_DATA_TYPES = {"bfloat16": "BFLOAT16", "float16": "FLOAT16", "float32": "TFLOAT32"}
_LARGEST_STRIDE = 8
_MAP_BYTES = 128


def can_fetch(problem: Problem) -> bool:
    """Whether the copy engine reaches both operands, and wgmma takes them as they lie."""
    operands, gather = (problem.a, problem.b), problem.gather
    if not all(x.aligned and (x.along_k or problem.dtype.itemsize == 2) for x in operands):
        return False
    if gather is None:
        return True
    bits = 5 if has_depth(gather) else 8
    corners = all(-(1 << bits - 1) <= n < 1 << bits - 1 for n in gather.start + _ends(gather))
    shifts = max(map(max, gather.shifts)) < 1 << bits
    return corners and shifts and max(gather.stride) <= _LARGEST_STRIDE


def has_depth(gather: Gather) -> bool:
    flat = gather.frame[0] == gather.grid[0] == 1 and gather.start[0] == 0
    return not flat or any(shift[0] for shift in gather.shifts)


def _ends(gather: Gather) -> Shape:
    """Where the last window starts, counted from the frame's last pixel."""
    axes = zip(gather.start, gather.grid, gather.stride, gather.frame, strict=True)
    return tuple(start + (count - 1) * step - (n - 1) for start, count, step, n in axes)


@functools.lru_cache(maxsize=4096)
def tensor_map(
    address: int, dtype: DType, x: Operand, gather: Gather | None, side: int
) -> np.ndarray:
    """The argument for a `TensorMap`, whose boxes serve tiles with `side` rows or columns."""
    from cuda.bindings import driver

    def longs(values: Iterable[int]) -> list[Any]:
        return [driver.cuuint64_t(n) for n in values]

    def ints(values: Iterable[int]) -> list[Any]:
        return [driver.cuuint32_t(n) for n in values]

    kind = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[dtype.name]}")
    depth = LINE_BYTES // dtype.itemsize
    lines = side if x.along_k else depth
    modes = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if gather is None:
        strides = (n * dtype.itemsize for n in (x.line_stride, x.layer_stride or x.line_stride))
        array = longs((x.inner, x.lines, x.layers)), longs(strides)
        box = ints((depth, lines, 1)), ints((1, 1, 1))
        status, encoded = driver.cuTensorMapEncodeTiled(kind, 3, address, *array, *box, *modes)
    else:
        axes = slice(None, None if has_depth(gather) else 0, -1)  # The driver starts with x.
        extents = (x.inner, *gather.frame[axes], x.lines // math.prod(gather.grid))
        strides = (math.prod(extents[:i]) * dtype.itemsize for i in range(1, len(extents)))
        status, encoded = driver.cuTensorMapEncodeIm2col(
            *(kind, len(extents), address, longs(extents), longs(strides)),
            *(list(gather.start[axes]), list(_ends(gather)[axes]), depth, lines),
            *(ints((1, *gather.stride[axes], 1)), *modes),
        )
    if status:
        raise RuntimeError(f"CUDA could not describe {x} to the copy engine: {status.name}")
    return by_value(
        np.frombuffer(ctypes.string_at(encoded.getPtr(), _MAP_BYTES), np.uint64).tolist()
    )
