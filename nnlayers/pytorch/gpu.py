"""Runs an executable on PyTorch's current CUDA stream, also while that is being captured."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
import torch

from nnlayers.cuda.device import gpu_of
from nnlayers.graph.extension import Task
from nnlayers.ir import faults
from nnlayers.pytorch.executable import Executable
from nnlayers.pytorch.layer_graph import LayerGraph
from nnlayers.runtime.recent import Recent

#: Each of a model's layers brings other addresses, and some addresses come only a few times.
_KEPT_GRAPHS, _CALLS_BEFORE_REPLAY = 128, 3
#: A captured graph uses their kernels and constants for as long as it lives, which nothing tells.
_captured: set[Executable] = set()
#: For each GPU, those that are no longer wanted, but whose kernels may still be queued.
_retired: dict[int, list[Executable]] = {}


class GpuExecutable:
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
        self.workspace_bytes = self._executable.workspace_bytes
        record = (ctypes.c_int64 * faults.RECORD_LENGTH).from_address(gpu.fault_address)
        self._fault = np.asarray(record)
        self._calls: Recent[Iterator[int]] = Recent(_KEPT_GRAPHS)
        self._graphs: Recent[Callable[[], None]] = Recent(_KEPT_GRAPHS)

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        faults.raise_recorded(self._fault)  # Of an earlier call, since none waits for its kernels.
        pointer = _current_stream(self._index)
        with self._gpu.current(), _stream(self._index, pointer):
            if _is_capturing(pointer):
                _captured.add(self._executable)
            elif self._executable.gains_from_replay:
                return self._replay(addresses, workspace)
            self._executable.run(addresses, workspace)

    def _replay(self, addresses: Sequence[int], workspace: int) -> None:
        """A training loop's addresses repeat, and a CUDA graph costs the host one launch."""
        key = (*addresses, workspace)
        run = functools.partial(self._executable.run, addresses, workspace)
        if next(self._calls.get(key, itertools.count)) < _CALLS_BEFORE_REPLAY:
            run()
        else:
            self._graphs.get(key, lambda: self._gpu.capture([Task(run, ())]))()


def _current_stream(index: int) -> int:
    """As in PyTorch's generated code: `torch.cuda.current_stream` costs as much as a launch."""
    return int(torch._C._cuda_getCurrentRawStream(index))


def _is_capturing(pointer: int) -> bool:
    return bool(pointer and cupy.cuda.runtime.streamIsCapturing(pointer))


@functools.lru_cache(maxsize=256)
def _stream(index: int, pointer: int) -> Any:
    """CuPy's object for a stream of the GPU `index`, which is current."""
    if not pointer:
        return cupy.cuda.Stream.null
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))
