"""Runs an executable on PyTorch's current CUDA stream, also while that is being captured."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
import torch
from torch._C._dynamo.guards import _empty_strided_cuda

from nnlayers.cuda.capture import CudaGraph
from nnlayers.cuda.device import gpu_of
from nnlayers.graph.extension import Task
from nnlayers.ir import faults
from nnlayers.pytorch.executable import Executable
from nnlayers.pytorch.layer_graph import LayerGraph
from nnlayers.pytorch.signature import address_of, layout_of
from nnlayers.runtime.recent import Recent

Addresses = tuple[int, ...]

# As in PyTorch's generated code: `torch.cuda.current_stream` costs as much as a launch.
_current_device, _current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
#: Each of a model's layers brings other addresses, and some addresses come only a few times.
_KEPT_GRAPHS, _CALLS_BEFORE_REPLAY = 512, 3
#: A captured graph uses their kernels and constants for as long as it lives, which nothing tells.
_captured: set[Executable] = set()
#: For each GPU, those that are no longer wanted, but whose kernels may still be queued.
_retired: dict[int, list[Executable]] = {}


class GpuRunner:
    def __init__(self, graph: LayerGraph, offsets: Sequence[int]) -> None:
        self._index = index = int(graph.context.device_id)
        self._gpu = gpu = gpu_of(graph.context)
        retired = _retired.setdefault(index, [])
        with gpu.current(), cupy.cuda.Stream.null:
            if _is_capturing(_current_stream(index)):
                raise RuntimeError(
                    f"{graph.name} must be planned before a CUDA graph can capture it: run the "
                    "same step once, on tensors of the same shapes, before the capture"
                )
            finished = len(retired)
            torch.cuda.synchronize(index)
            del retired[:finished]
            self._executable = Executable(graph, offsets)
            gpu.synchronize()  # No other stream waits for the upload of its constants.
        weakref.finalize(self, retired.append, self._executable).atexit = False
        self._layouts = list(map(layout_of, self._executable.buffers))
        self._count = len(graph.results)
        self._fault = (ctypes.c_int64 * faults.RECORD_LENGTH).from_address(gpu.fault_address)
        self._calls: Recent[Iterator[int]] = Recent(_KEPT_GRAPHS)
        self._graphs: dict[Addresses, CudaGraph] = {}

    def run(self, inputs: Sequence[int]) -> list[Any]:
        """The results for the inputs at these addresses.

        A training loop's addresses repeat, and a CUDA graph then costs the host one call.
        """
        if _current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(inputs)
        if self._fault[0]:  # Of an earlier call, since none waits for its kernels.
            faults.raise_recorded(np.asarray(self._fault))
        # PyTorch's allocator knows about streams and captures, so it provides the workspace too.
        buffers = list(itertools.starmap(_empty_strided_cuda, self._layouts))
        addresses, stream = (*inputs, *map(address_of, buffers)), _current_stream(self._index)
        if _is_capturing(stream):
            _captured.add(self._executable)
            self._launch(addresses, stream)
        elif graph := self._graphs.get(addresses) or self._recorded(addresses):
            graph.launch(stream)
        else:
            self._launch(addresses, stream)
        return buffers[: self._count]

    def _launch(self, addresses: Addresses, stream: int) -> None:
        with self._gpu.current(), _stream(self._index, stream):
            self._executable.run(addresses)

    def _recorded(self, addresses: Addresses) -> CudaGraph | None:
        """A new graph, once the addresses have come often enough."""
        if not self._executable.can_replay:
            return None
        if next(self._calls.get(addresses, itertools.count)) < _CALLS_BEFORE_REPLAY:
            return None
        if len(self._graphs) >= _KEPT_GRAPHS:
            self._graphs.clear()
        with self._gpu.current():
            task = Task(functools.partial(self._executable.run, addresses), ())
            graph = self._graphs[addresses] = CudaGraph(cupy, [task])
        return graph


def _is_capturing(pointer: int) -> bool:
    return bool(pointer and cupy.cuda.runtime.streamIsCapturing(pointer))


@functools.lru_cache(maxsize=256)
def _stream(index: int, pointer: int) -> Any:
    """CuPy's object for a stream of the GPU `index`, which is current."""
    if not pointer:
        return cupy.cuda.Stream.null
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))
