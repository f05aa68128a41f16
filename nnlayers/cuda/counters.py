"""The counters by which a split reduction tells which of its blocks is the last to arrive."""

from __future__ import annotations

import weakref

import numpy as np

from nnlayers import forks
from nnlayers.cuda.device import Gpu
from nnlayers.graph.spec import Array

_BLOCK = 4096
#: Stages that run side by side should not share a line of the cache.
_LINE = 32

#: For each GPU: the stream that zeroed its latest block, and what is left of that block.
_spare: weakref.WeakKeyDictionary[Gpu, tuple[int, Array]] = weakref.WeakKeyDictionary()
_lock = forks.lock()


def new_counters(gpu: Gpu, count: int) -> Array:
    """Zeroed ones, cut from a block, since a replayed plan wants dozens and may run only once."""
    room = count + -count % _LINE
    with _lock, gpu.current():
        stream, spare = _spare.get(gpu, (0, None))
        if spare is None or stream != gpu.stream or spare.size <= room:
            spare = gpu.allocate(room + _BLOCK, np.dtype(np.uint32))
            gpu.fill(spare, 0)
        _spare[gpu] = gpu.stream, spare[room:]
    return spare[:count]
