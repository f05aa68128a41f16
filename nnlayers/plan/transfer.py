"""Inserts a copy wherever a stage reads a buffer that lives in another memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnlayers.graph.function import Arrays, Function
from nnlayers.graph.memory import HOST, Memory
from nnlayers.plan.fallback import report_fallback
from nnlayers.plan.stage import Buffer, Ref, Stage, flat


class Transfer(Function):
    waits = True

    def __init__(self, source: Memory, target: Memory) -> None:
        self.source, self.target = source, target

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        if self.source is not HOST:
            on_host = y if self.target is HOST else np.empty(x.shape, x.dtype)
            self.source.download(on_host, x)
            x = on_host
        if self.target is not HOST:
            self.target.upload(y, x)


def insert_transfers(stages: Sequence[Stage]) -> list[Stage]:
    placed: list[Stage] = []
    twins: dict[tuple[Buffer, Memory], Buffer] = {}

    def within_reach(ref: Ref, stage: Stage, memory: Memory) -> Ref:
        buffer = ref.buffer
        if (buffer, memory) not in twins:
            # A storage copies itself to wherever it is read.
            slot = buffer.slot if buffer.loaded else None
            twin = Buffer(buffer.size, buffer.dtype, memory, slot, buffer.loaded)
            twins[buffer, memory] = twin
            if buffer.memory is not None and buffer.size:
                transfer = Transfer(buffer.memory, memory)
                transfer.context = stage.function.context
                refs = (flat(buffer),), (flat(twin),)
                placed.append(Stage(transfer, stage.extension, *refs, stage.phase, ()))
        return Ref(twins[buffer, memory], *ref.window)

    for stage in stages:
        report_fallback(stage)
        here = stage.memory
        inputs = (
            x if x.buffer.memory is here else within_reach(x, stage, here) for x in stage.inputs
        )
        placed.append(stage.reading(tuple(inputs)))
    return placed
