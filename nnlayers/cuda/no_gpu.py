"""What stands in for a GPU while kernels are only written down."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NoReturn

from nnlayers.graph.context import NO_DEVICE
from nnlayers.graph.memory import Memory


class _NoGpu(Memory):
    name = "no GPU"
    has_libraries = False
    stream, current = 0, nullcontext
    processors, capability, most_shared_bytes = 132, 90, 227 << 10  # As on an H100.

    def load(self, source: str, name: str, shared_bytes: int = 0) -> Any:
        return self._launch

    def _launch(self, *arguments: Any) -> NoReturn:
        raise RuntimeError(f"device_id {NO_DEVICE!r} is for printing kernels, and runs none")


NO_GPU: Any = _NoGpu()
