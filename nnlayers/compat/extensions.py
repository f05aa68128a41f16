"""`nnabla_ext`'s modules, and the older ways to ask for a context."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from nnlayers.cuda import device
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.context import CONTEXT, Context

__all__ = ["extension_context", "import_extension_module"]


def import_extension_module(ext_name: str) -> ModuleType:
    return importlib.import_module(f"nnabla_ext.{ext_name}")


def extension_context(extension_name: str = "cpu", **kw: Any) -> Context:
    """`get_extension_context`, which here also takes the old name "cuda.cudnn"."""
    return get_extension_context(extension_name.rpartition(".")[2], **kw)


class _Host:
    """The functions of `nnabla_ext.cpu`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def context(self, device_id: str | int = 0, type_config: str = "float", **kw: Any) -> Context:
        return get_extension_context(self._name, device_id, type_config, **kw)

    def synchronize(self, device_id: str | int = 0, **kw: Any) -> None:
        self.context(device_id).memory.synchronize()

    def device_synchronize(self, device: str | int) -> None:
        self.synchronize(device)

    def get_device_count(self) -> int:
        return 1

    def get_devices(self) -> list[str]:
        return [str(index) for index in range(self.get_device_count())]

    def clear_memory_cache(self) -> None:
        """The host keeps no cache."""


class _Gpus(_Host):
    """The functions of `nnabla_ext.cuda` and `nnabla_ext.cudnn`."""

    def get_device_count(self) -> int:
        try:
            device.open_gpu("0")
        except device.GpuUnavailableError:
            return 0
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())

    def clear_memory_cache(self) -> None:
        memory = CONTEXT.get().memory
        if isinstance(memory, device.Gpu):
            memory.release_unused()

    def _choose_allocator(self, *args: Any) -> None:
        """Changes nothing: nnlayers has one allocator."""

    prefer_cuda_cached_array = prefer_cuda_virtual_array = _choose_allocator
    prefer_cpu_pinned_array = set_cuda_virtual_memory_chunk_size = _choose_allocator


CPU, CUDA, CUDNN = _Host("cpu"), _Gpus("cuda"), _Gpus("cudnn")
