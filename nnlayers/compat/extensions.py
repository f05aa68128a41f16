"""`nnabla_ext`'s modules, and the older ways to ask for a context."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from nnlayers import ext_utils
from nnlayers.compat import streams
from nnlayers.cuda import device
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.context import CONTEXT, Context
from nnlayers.services import services

__all__ = ["extension_context", "import_extension_module", "list_extensions"]


def list_extensions() -> list[str]:
    """The extensions that work on this machine: scripts look for "cudnn" here to find a GPU."""
    missing = () if CUDA.get_device_count() else ("cuda", "cudnn")
    return [name for name in ext_utils.list_extensions() if name not in missing]


def import_extension_module(ext_name: str) -> ModuleType:
    return importlib.import_module(f"nnabla_ext.{ext_name}")


def extension_context(extension_name: str = "cpu", **kw: Any) -> Context:
    """`get_extension_context`, which here also takes the old name "cuda.cudnn"."""
    return get_extension_context(extension_name.rpartition(".")[2], **kw)


class ExtensionModule:
    """The functions of `nnabla_ext.NAME`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def context(self, device_id: str | int = 0, type_config: str = "float", **kw: Any) -> Context:
        return get_extension_context(self._name, device_id, type_config, **kw)

    def synchronize(self, device_id: str | int = 0, **kw: Any) -> None:
        services.executor.flush()
        self.context(device_id).memory.synchronize()

    def device_synchronize(self, device: str | int) -> None:
        self.synchronize(device)

    def get_device_count(self) -> int:
        return 1

    def get_devices(self) -> list[str]:
        return [str(index) for index in range(self.get_device_count())]

    def clear_memory_cache(self) -> None:
        """The host keeps no cache."""


class _Gpus(ExtensionModule):
    """The functions of `nnabla_ext.cuda` and `nnabla_ext.cudnn`."""

    Event, StreamEventHandler = streams.Event, streams.StreamEventHandler

    def get_device_count(self) -> int:
        try:
            device.open_gpu("0")
        except device.GpuUnavailableError:
            return 0
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())

    def get_device_memory_size(self) -> list[int]:
        """The free and the total bytes of the current context's GPU."""
        with device.open_gpu(CONTEXT.get().device_id).current() as gpu:
            return list(gpu.mem_info)

    def array_classes(self) -> list[str]:
        """The values that scripts give as `Context.array_class`, which nnlayers ignores."""
        return ["CudaCachedArray", "CudaArray"]

    def clear_memory_cache(self) -> None:
        memory = CONTEXT.get().memory
        if isinstance(memory, device.Gpu):
            memory.release_unused()

    def _choose_allocator(self, *args: Any) -> None:
        """Changes nothing: nnlayers has one allocator."""

    prefer_cuda_cached_array = prefer_cuda_virtual_array = prefer_unified_array = _choose_allocator
    prefer_cpu_pinned_array = set_cuda_virtual_memory_chunk_size = _choose_allocator


CPU, CUDA, CUDNN = ExtensionModule("cpu"), _Gpus("cuda"), _Gpus("cudnn")
