"""Runs an executable on the CPU, into new tensors."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from itertools import starmap
from typing import Any

from torch._C._dynamo.guards import _empty_strided_cpu

from nnlayers.pytorch.executable import Executable
from nnlayers.pytorch.layer_graph import LayerGraph
from nnlayers.pytorch.signature import address_of, layout_of

#: The size from which huge pages pay, in bytes. Only Linux can be asked for them.
_LARGE = 4 << 20 if hasattr(mmap, "MADV_HUGEPAGE") else float("inf")


class CpuRunner:
    def __init__(self, graph: LayerGraph, offsets: Sequence[int]) -> None:
        self._executable = Executable(graph, offsets)
        buffers, self._count = self._executable.buffers, len(graph.results)
        self._layouts = list(map(layout_of, buffers))
        self._large = [i for i, buffer in enumerate(buffers) if buffer.nbytes >= _LARGE]

    def run(self, inputs: Sequence[int]) -> list[Any]:
        """The results for the inputs at these addresses."""
        buffers = list(starmap(_empty_strided_cpu, self._layouts))
        for i in self._large:
            _use_huge_pages(buffers[i])
        self._executable.run([*inputs, *map(address_of, buffers)])
        return buffers[: self._count]


def _use_huge_pages(tensor: Any) -> None:
    """The C library maps each large tensor afresh, and a fault on every small page of it can take
    longer than the kernel that fills it. This is only advice, so a refusal is ignored.
    """
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    start, length = tensor.data_ptr() + skipped, tensor.nbytes - skipped
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
