"""Formulas, reductions and copies: each loop becomes one generated C function."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nnlayers.cpu.kernel import LINK_FLAGS, Native, base_constants, defines
from nnlayers.cpu.library import Unit
from nnlayers.cpu.loop_source import PARTIAL_BYTES, LoopSource
from nnlayers.cpu.machine import instruction_set
from nnlayers.cpu.program import Launch
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import DType, Spec
from nnlayers.plan.fused_loop import FusedLoop

#: A loop of fewer operations takes microseconds however it is compiled.
_TINY_WORK = 1 << 12


class FusedLoopCpu(Native, FusedLoop, extension="cpu"):
    def setup(self, inputs: Specs) -> Specs:
        self._sources = [LoopSource(loop) for loop in self.loops]
        self._units = list(map(_unit, self._sources, (loop.real for loop in self.loops)))
        # The loops run one after another, so they share the scratch.
        partial_sums = max(source.partial_sums for source in self._sources)
        self._scratch = (Spec((partial_sums * PARTIAL_BYTES,), np.uint8),) if partial_sums else ()
        return self._scratch

    def units(self) -> list[Unit]:
        return self._units

    def launches(self, inputs: Arrays, outputs: Arrays) -> Iterator[Launch]:
        scratch = outputs[len(outputs) - len(self._scratch) :]
        parts = zip(self._units, self._sources, self.operands(inputs, outputs), strict=True)
        for unit, source, (_, loads, stores) in parts:
            arrays = (*loads, *stores, source.numbers.array, *scratch)
            yield Launch(unit, source.phases, source.work, arrays)


def _unit(source: LoopSource, real: DType) -> Unit:
    level = ("-O0",) if source.work < _TINY_WORK else ("-O2", "-ftree-vectorize")
    # Without contraction a formula gives the same bits in every loop that repeats it.
    flags = (*level, "-ffp-contract=off", "-fwrapv", *instruction_set().flags, *LINK_FLAGS)
    return Unit(source.text, flags, f'{defines(base_constants(real))}#include "scalar.h"\n')
