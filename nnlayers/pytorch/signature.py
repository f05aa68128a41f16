"""What a trace depends on besides the layer, and the context and Specs that follow from it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np
import torch

from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.context import COMPUTE_TYPES, Context
from nnlayers.graph.spec import DType, Shape, Spec

#: Each tensor's shape, dtype, layout and device.
Signature: TypeAlias = tuple[tuple[Shape, Any, Any, Any], ...]
#: PyTorch's settings: the type of autocast or None, whether to use TF32, and to be deterministic.
Settings: TypeAlias = tuple[str | None, bool, bool]

_TYPE_CONFIGS = {
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_EXACT_TYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_NUMPY_TYPES: dict[Any, DType] = {
    **{dtype: COMPUTE_TYPES[name] for dtype, name in _TYPE_CONFIGS.items()},
    **{getattr(torch, name): np.dtype(name) for name in _EXACT_TYPES},
}
TORCH_TYPES = {ours: theirs for theirs, ours in _NUMPY_TYPES.items()}
_describe = operator.attrgetter("shape", "dtype", "layout", "device")
address_of = torch.Tensor.data_ptr


def layout_of(spec: Spec) -> tuple[Shape, Shape, Any]:
    """The arguments of the allocators in PyTorch's generated code, which are its cheapest."""
    return tuple(map(int, spec.shape)), tuple(map(int, spec.strides)), TORCH_TYPES[spec.dtype]


def signature_of(tensors: Sequence[Any]) -> Signature:
    return tuple(map(_describe, tensors))


def current_settings(on_gpu: bool) -> Settings:
    kind, autocast = "cuda" if on_gpu else "cpu", None
    if torch.is_autocast_enabled(kind):
        autocast = _TYPE_CONFIGS[torch.get_autocast_dtype(kind)]
    # This is `torch.backends.cuda.matmul.fp32_precision`, without a slow `__getattr__`.
    tf32 = on_gpu and torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    return autocast, tf32, torch.are_deterministic_algorithms_enabled()


def specs_of(name: str, signature: Signature) -> list[Spec]:
    for position, (_, dtype, layout, _) in enumerate(signature):
        if layout != torch.strided:
            raise TypeError(f"{name}: tensor {position} is {layout}, and a layer takes dense ones")
        if dtype not in _NUMPY_TYPES:
            raise TypeError(
                f"{name}: tensor {position} is {dtype}, and a layer takes bool, integers and "
                "floats of 16 bits or more"
            )
    return [Spec(shape, _NUMPY_TYPES[dtype]) for shape, dtype, *_ in signature]


def context_of(name: str, signature: Signature, settings: Settings) -> Context:
    autocast, tf32, deterministic = settings
    device = _common_device(name, signature)
    type_config = _TYPE_CONFIGS[_promoted_type(signature)]
    if autocast and type_config != "double":
        type_config = autocast
    elif tf32 and type_config == "float":
        type_config = "tf32"
    if device.type != "cuda":
        return Context([f"cpu:{type_config}"], deterministic=deterministic)
    extension = "cudnn" if find_spec("cudnn") else "cuda"
    return get_extension_context(
        extension, device.index, type_config, fallback=False, deterministic=deterministic
    )


def _common_device(name: str, signature: Signature) -> Any:
    first = signature[0][-1]
    for position, (*_, device) in enumerate(signature):
        if device != first:
            raise ValueError(
                f"{name}: tensor {position} is on {device}, but tensor 0 is on {first}: put them "
                "on one device"
            )
    if first.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name}: the tensors are on {first}, and a layer runs on cpu or cuda")
    return first


def _promoted_type(signature: Signature) -> Any:
    """As in PyTorch, a tensor with no axes counts only if all floats are such."""
    floats = [(shape, dtype) for shape, dtype, *_ in signature if dtype in _TYPE_CONFIGS]
    types = [dtype for shape, dtype in floats if shape] or [dtype for _, dtype in floats]
    return functools.reduce(torch.promote_types, types) if types else torch.float32
