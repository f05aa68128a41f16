"""Matrix products through cuBLASLt, which unlike `cupy.matmul` can be captured in a graph."""

from __future__ import annotations

import ctypes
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
from nnlayers.graph.spec import DType, Spec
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
    buffer = np.array([value], getattr(cublasLt, f"get_{kind}_attribute_dtype")(attribute))
    getattr(cublasLt, f"{kind}_set_attribute")(target, attribute, buffer.ctypes.data, buffer.nbytes)


class _Descriptor:
    """What is to be computed, at any sizes. A launch holds `lock` while it sets the bias."""

    def __init__(self, context: Context, transposed: tuple[bool, bool], has_bias: bool) -> None:
        compute = {
            "tf32": cublas.ComputeType.COMPUTE_32F_FAST_TF32,
            "double": cublas.ComputeType.COMPUTE_64F,
        }.get(context.type_config, cublas.ComputeType.COMPUTE_32F)
        self.handle = cublasLt.matmul_desc_create(compute, _data_type(context.wide_dtype))
        attributes = cublasLt.MatmulDescAttribute
        _set("matmul_desc", self.handle, attributes.TRANSA, int(transposed[0]))
        _set("matmul_desc", self.handle, attributes.TRANSB, int(transposed[1]))
        if has_bias:
            _set("matmul_desc", self.handle, attributes.EPILOGUE, cublasLt.Epilogue.BIAS)
        self.lock = forks.lock()
        self._scales, self._bias = np.array([1, 0], context.wide_dtype), ctypes.c_void_p()
        self.one = self._scales.ctypes.data
        self.zero = self.one + self._scales.itemsize

    def set_bias(self, address: int) -> None:
        self._bias.value, attribute = address, cublasLt.MatmulDescAttribute.BIAS_POINTER
        place = ctypes.addressof(self._bias), ctypes.sizeof(self._bias)
        cublasLt.matmul_desc_set_attribute(self.handle, attribute, *place)


class _Layout:
    def __init__(self, x: Spec) -> None:
        found = leading_stride(x)
        assert found is not None
        self.transposed, leading = found
        inner, outer = x.shape[-2:] if self.transposed else x.shape[:-3:-1]
        self.handle = cublasLt.matrix_layout_create(_data_type(x.dtype), inner, outer, leading)
        weakref.finalize(self, cublasLt.matrix_layout_destroy, self.handle).atexit = False
        if x.ndim == 3:
            attributes = cublasLt.MatrixLayoutAttribute
            _set("matrix_layout", self.handle, attributes.BATCH_COUNT, x.shape[0])
            _set("matrix_layout", self.handle, attributes.STRIDED_BATCH_OFFSET, x.strides[0])


_descriptor = functools.cache(_Descriptor)
_layout = functools.lru_cache(256)(_Layout)


@functools.cache
def _data_type(dtype: DType) -> int:
    return _DATA_TYPES[dtype.name]


@functools.cache
def _preference(a_alignment: int, b_alignment: int) -> int:
    preference, attributes = cublasLt.matmul_preference_create(), cublasLt.MatmulPreferenceAttribute
    for attribute, value in (
        (attributes.MAX_WORKSPACE_BYTES, _WORKSPACE_BYTES),
        (attributes.REDUCTION_SCHEME_MASK, _REDUCTION_SCHEMES),
        (attributes.MIN_ALIGNMENT_A_BYTES, a_alignment),
        (attributes.MIN_ALIGNMENT_B_BYTES, b_alignment),
    ):
        _set("matmul_preference", preference, attribute, value)
    return int(preference)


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
        self._a, self._b, self._y = map(_layout, (a, b, y))
        self._descriptor = _descriptor(context, (self._b.transposed, self._a.transposed), has_bias)
        self._results, count = self._heuristics(a, b, _CANDIDATES if tunes else 1)
        if not count:
            raise Declined(f"cuBLASLt has no algorithm for {a} by {b}")
        chosen = 0
        if count > 1:
            operands = [a, b, *([Spec(y.shape[-1:], y.dtype)] if has_bias else []), y]
            fastest = tuning.fastest(
                self._gpu,
                count,
                self._candidate,
                operands,
                f"cuBLASLt {cublasLt.get_version()} {context.type_config}",
                *(f"{x} {x.strides} {x.alignment}" for x in operands),
            )
            chosen = max(fastest, 0)
        self._algorithm, self.workspace_bytes = self._result(chosen)

    def run(self, addresses: Sequence[int]) -> None:
        self._run(self._algorithm, self.workspace_bytes, addresses)

    def _result(self, index: int) -> tuple[int, int]:
        """The address of an algorithm, and the bytes of its workspace."""
        result = self._results[index]
        return result.ptr, int(result.workspace_size)

    def _candidate(self, index: int) -> tuple[tuning.Run, int]:
        algorithm, workspace_bytes = self._result(index)
        return functools.partial(self._run, algorithm, workspace_bytes), workspace_bytes

    def _heuristics(self, a: Spec, b: Spec, wanted: int) -> tuple[Any, int]:
        results, count = cublasLt.MatmulHeuristicResult(wanted), ctypes.c_int()
        layouts = (x.handle for x in (self._b, self._a, self._y, self._y))
        preference = _preference(_alignment(b), _alignment(a))
        try:
            with self._descriptor.lock:
                cublasLt.matmul_algo_get_heuristic(
                    *(_handle(self._gpu), self._descriptor.handle, *layouts, preference),
                    *(wanted, results.ptr, ctypes.addressof(count)),
                )
        except cublasLt.cuBLASLtError as error:
            if error.status in _NO_ALGORITHM:
                return None, 0
            raise
        return results, count.value

    def _run(self, algorithm: int, workspace_bytes: int, addresses: Sequence[int]) -> None:
        a, b, *bias, y, workspace = addresses
        descriptor, result = self._descriptor, (y, self._y.handle)
        with descriptor.lock:
            if bias:
                descriptor.set_bias(bias[0])
            cublasLt.matmul(
                *(_handle(self._gpu), descriptor.handle, descriptor.one),
                *(b, self._b.handle, a, self._a.handle, descriptor.zero, *result, *result),
                *(algorithm, workspace, workspace_bytes, self._gpu.stream),
            )


def _alignment(x: Spec) -> int:
    batch_step = x.strides[0] * x.dtype.itemsize if x.ndim == 3 else 0
    return math.gcd(x.alignment, batch_step)
