"""Arena: the memory for temporaries, which plans that never run at once can share."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.spec import Array
from nnlayers.runtime.recent import Recent


class Tenant(Protocol):
    def vacate(self) -> None:
        """Drop every view and address of the arena's blocks."""


class Arena:
    """One block of bytes in each memory, as large as its largest tenant needs."""

    def __init__(self) -> None:
        self.blocks: dict[Memory, Array] = {}
        #: Those that the plans of other arenas must not share.
        self.family_plans: Recent[Any] = Recent(16)
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    def holds(self, sizes: Mapping[Memory, int]) -> bool:
        return all(m in self.blocks and self.blocks[m].size >= n for m, n in sizes.items())

    def reserve(self, memory: Memory, nbytes: int, tenant: Tenant) -> Array:
        """The block in `memory`. If it has to grow, its contents are lost."""
        if memory in self.blocks and self.blocks[memory].size < nbytes:
            # The old block goes first, so that both are never held at once.
            for other in self._tenants:
                other.vacate()
            del self.blocks[memory]
            if memory is not HOST and hasattr(memory, "release_unused"):
                memory.release_unused()
        if memory not in self.blocks:
            self.blocks[memory] = memory.allocate(nbytes, np.dtype(np.uint8))
        self._tenants.add(tenant)
        return self.blocks[memory]
