"""Operands: an executable's operands on some arrays, from which its tasks are made."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from nnlayers.graph.extension import Task
from nnlayers.graph.function import Arrays
from nnlayers.graph.spec import Array
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.executable import Executable, StageCall
from nnlayers.runtime.program import Program


class Operands:
    """`stored` has an array for each of the executable's reads and writes."""

    def __init__(
        self, program: Program, executable: Executable, stored: Sequence[Array], arena: Arena
    ) -> None:
        self.program, self.executable, self.arena = program, executable, arena
        self.arrays = arrays = [*stored, *map(arena.blocks.__getitem__, executable.arena_memories)]
        span, memories = executable.span, executable.memories
        offsets = itertools.chain.from_iterable(program.offsets[span.start : span.stop])
        self._starts = list(map(operator.add, executable.starts, offsets))
        addresses = [0] * len(arrays)
        for i in executable.addressed:
            addresses[i] = memories[i].address(arrays[i])
        bases = map(addresses.__getitem__, executable.bases)
        self._addresses = tuple(map(operator.add, bases, self._starts))

    def tasks(self, calls: Sequence[StageCall], in_turn: bool) -> list[Task]:
        """Without `in_turn`, they may be recorded to run side by side."""
        tasks, functions, addresses = [], self.program.functions(in_turn), self._addresses
        for call in calls:
            position, inputs, outputs, takes_addresses, after, compute_bound = call
            forward = functions[position].forward
            if takes_addresses:
                run = functools.partial(forward, addresses[inputs], addresses[outputs])
            else:
                run = functools.partial(forward, *self.views(call))
            tasks.append(Task(run, after, compute_bound))
        return tasks

    def views(self, call: StageCall) -> tuple[Arrays, Arrays]:
        """The stage's inputs and its outputs."""
        own, memories = slice(call.inputs.start, call.outputs.stop), self.executable.memories
        places = self.executable.bases[own], self._starts[own], self.program.specs(call.position)
        views = tuple(
            memories[base].view(self.arrays[base], start, spec)
            for base, start, spec in zip(*places, strict=True)
        )
        count = call.inputs.stop - call.inputs.start
        return views[:count], views[count:]
