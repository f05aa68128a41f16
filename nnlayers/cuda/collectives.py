"""NCCL: collectives between GPUs. They are queued like kernels, so a step captures them."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

from nnlayers.communicators.collective import AllReduce
from nnlayers.communicators.group import Link, Message, ProcessGroup
from nnlayers.cuda import device
from nnlayers.graph.context import Context
from nnlayers.graph.function import Arrays, Specs


def _nccl() -> Any:
    from cupy.cuda import nccl

    if not nccl.available:
        raise ImportError(
            "a communicator on a GPU needs NCCL: pip install 'nnlayers[cuda13]', or [cuda12]"
        )
    return nccl


class NcclLink(Link, extension="cuda"):
    def __init__(self, group: ProcessGroup, context: Context | None) -> None:
        assert context is not None
        super().__init__(group, context)
        nccl = _nccl()
        self._gpu = device.gpu_of(context)
        with self._gpu.current():
            key = group.gather(nccl.get_unique_id() if group.position == 0 else None)[0]
            self._comm = nccl.NcclCommunicator(group.size, key, group.position)
        # Destroying it waits for every CUDA graph that captured it, which at exit is for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._comm))

    @staticmethod
    def device_count() -> int:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())

    @contextlib.contextmanager
    def _together(self) -> Iterator[int]:
        """Makes one launch of the calls inside the block, and yields their stream."""
        with self._gpu.current():
            _nccl().groupStart()
            try:
                yield self._gpu.stream
            finally:
                _nccl().groupEnd()

    def sum(self, messages: Sequence[Message], mean: bool = False) -> None:
        nccl = _nccl()
        op = nccl.NCCL_AVG if mean else nccl.NCCL_SUM
        with self._together() as stream:
            for source, target, root in messages:
                kind = getattr(nccl, f"NCCL_{source.dtype.name.upper()}")
                operands = (*map(self._gpu.address, (source, target)), source.size, kind, op)
                if root is None:
                    self._comm.allReduce(*operands, stream)
                else:
                    self._comm.reduce(*operands, root, stream)

    def copy(self, messages: Sequence[Message]) -> None:
        with self._together() as stream:
            for source, target, root in messages:
                addresses = map(self._gpu.address, (source, target))
                self._comm.broadcast(*addresses, target.nbytes, _nccl().NCCL_UINT8, root, stream)


class AllReduceCuda(AllReduce, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        self._link = self.group.link(self.context)  # Connecting cannot wait for the capture.
        return super().setup(inputs)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self._link.sum([Message(inputs[0], outputs[0])])
