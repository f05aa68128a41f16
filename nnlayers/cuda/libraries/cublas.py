"""Matrix products through cuBLASLt, which unlike `cupy.matmul` can be captured in a graph."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvmath.bindings import cublas, cublasLt

from nnlayers import forks
from nnlayers.cuda import device
from nnlayers.cuda.libraries import tuning
from nnlayers.functions.linalg.products import leading_stride
from nnlayers.graph.context import Context
from nnlayers.graph.spec import Spec
from nnlayers.plan.decline import Declined

_WORKSPACE_BYTES = 32 << 20
_CANDIDATES = 8
# The values of cudaDataType_t.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
# The other schemes keep partial sums in the result's type, which may have 16 bits.
_REDUCTION_SCHEMES = cublasLt.ReductionScheme.COMPUTE_TYPE
_NO_ALGORITHM = (cublas.Status.NOT_SUPPORTED, cublas.Status.ARCH_MISMATCH)


@functools.cache
def _handle(gpu: device.Gpu) -> int:
    return int(cublasLt.create())


def _set(kind: str, target: int, attribute: Any, value: Any) -> None:
    dtype = getattr(cublasLt, f"get_{kind}_attribute_dtype")(attribute)
    buffer = np.array([value], dtype)
    getattr(cublasLt, f"{kind}_set_attribute")(target, attribute, buffer.ctypes.data, buffer.nbytes)


def product(context: Context, *operands: Any) -> Product:
    """The `Product` with these arguments, tuned if it may be."""
    return _product(context, *operands, tuning.may_tune(context))


@functools.lru_cache(maxsize=512)
def _product(context: Context, *problem: Any) -> Product:
    with device.gpu_of(context).current():
        return Product(context, *problem)


class Product:
    """`y = a @ b + bias`. cuBLASLt is column-major, so it computes y's transpose from b and a."""

    def __init__(
        self, context: Context, a: Spec, b: Spec, y: Spec, has_bias: bool, tunes: bool = False
    ) -> None:
        self._gpu = device.gpu_of(context)
        self._lock = forks.lock()
        self._scales = np.array([1, 0], context.wide_dtype)
        compute = {
            "tf32": cublas.ComputeType.COMPUTE_32F_FAST_TF32,
            "double": cublas.ComputeType.COMPUTE_64F,
        }.get(context.type_config, cublas.ComputeType.COMPUTE_32F)
        self._descriptor = cublasLt.matmul_desc_create(
            compute, _DATA_TYPES[context.wide_dtype.name]
        )
        weakref.finalize(self, cublasLt.matmul_desc_destroy, self._descriptor).atexit = False
        attributes = cublasLt.MatmulDescAttribute
        (b_transposed, self._b), (a_transposed, self._a), (_, self._y) = map(
            self._layout, (b, a, y)
        )
        _set("matmul_desc", self._descriptor, attributes.TRANSA, int(b_transposed))
        _set("matmul_desc", self._descriptor, attributes.TRANSB, int(a_transposed))
        if has_bias:
            _set("matmul_desc", self._descriptor, attributes.EPILOGUE, cublasLt.Epilogue.BIAS)

        results, count = self._heuristics(a, b, _CANDIDATES if tunes else 1)
        if not count:
            raise Declined(f"cuBLASLt has no algorithm for {a} by {b}")
        self._results, chosen = results, 0
        workspaces = [int(results[i].workspace_size) for i in range(count)]
        if count > 1:
            operands = [a, b, *([Spec(y.shape[-1:], y.dtype)] if has_bias else []), y]
            fastest = tuning.fastest(
                self._gpu,
                count,
                lambda i: (functools.partial(self._run, i, workspaces[i]), workspaces[i]),
                operands,
                f"cuBLASLt {cublasLt.get_version()} {context.type_config}",
                *(f"{x} {x.strides} {x.alignment}" for x in operands),
            )
            chosen = max(fastest, 0)
        self.workspace_bytes = workspaces[chosen]
        self.run: tuning.Run = functools.partial(self._run, chosen, self.workspace_bytes)

    def _layout(self, x: Spec) -> tuple[bool, int]:
        found = leading_stride(x)
        assert found is not None
        transposed, leading = found
        inner, outer = x.shape[-2:] if transposed else x.shape[:-3:-1]
        layout = cublasLt.matrix_layout_create(_DATA_TYPES[x.dtype.name], inner, outer, leading)
        weakref.finalize(self, cublasLt.matrix_layout_destroy, layout).atexit = False
        if x.ndim == 3:
            attributes = cublasLt.MatrixLayoutAttribute
            _set("matrix_layout", layout, attributes.BATCH_COUNT, x.shape[0])
            _set("matrix_layout", layout, attributes.STRIDED_BATCH_OFFSET, x.strides[0])
        return transposed, layout

    def _heuristics(self, a: Spec, b: Spec, wanted: int) -> tuple[Any, int]:
        preference, attributes = (
            cublasLt.matmul_preference_create(),
            cublasLt.MatmulPreferenceAttribute,
        )
        try:
            for attribute, value in (
                (attributes.MAX_WORKSPACE_BYTES, _WORKSPACE_BYTES),
                (attributes.REDUCTION_SCHEME_MASK, _REDUCTION_SCHEMES),
                (attributes.MIN_ALIGNMENT_A_BYTES, _alignment(b)),
                (attributes.MIN_ALIGNMENT_B_BYTES, _alignment(a)),
            ):
                _set("matmul_preference", preference, attribute, value)
            results, count = cublasLt.MatmulHeuristicResult(wanted), np.zeros(1, np.int32)
            cublasLt.matmul_algo_get_heuristic(
                *(_handle(self._gpu), self._descriptor, self._b, self._a, self._y, self._y),
                *(preference, wanted, results.ptr, count.ctypes.data),
            )
        except cublasLt.cuBLASLtError as error:
            if error.status in _NO_ALGORITHM:
                return None, 0
            raise
        finally:
            cublasLt.matmul_preference_destroy(preference)
        return results, int(count[0])

    def _run(self, algorithm: int, workspace_bytes: int, addresses: Sequence[int]) -> None:
        a, b, *bias, y, workspace = addresses
        one = self._scales.ctypes.data
        with self._lock:
            if bias:
                pointer = cublasLt.MatmulDescAttribute.BIAS_POINTER
                _set("matmul_desc", self._descriptor, pointer, bias[0])
            cublasLt.matmul(
                *(_handle(self._gpu), self._descriptor, one, b, self._b, a, self._a),
                *(one + self._scales.itemsize, y, self._y, y, self._y),
                *(self._results[algorithm].ptr, workspace, workspace_bytes, self._gpu.stream),
            )


def _alignment(x: Spec) -> int:
    batch_step = x.strides[0] * x.dtype.itemsize if x.ndim == 3 else 0
    return math.gcd(x.alignment, batch_step)
