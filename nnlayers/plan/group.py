"""Group: stages that share one iteration domain, and so can become one kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace

from nnlayers.ir.kernel import Access, KernelIR
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.pattern import Pattern, kernel_of, moved, resolve
from nnlayers.plan.stage import Buffer, Ref, Stage, flat


@dataclass(eq=False, slots=True)
class Group:
    """A pattern whose array `i` is `buffers[i]`, from the element `starts[i]` on."""

    pattern: Pattern
    buffers: list[Buffer]
    starts: list[int]
    #: Each member's stage, and its place in the program. The first tells where the group runs.
    stages: list[Stage]
    orders: list[int]

    @property
    def read(self) -> list[Buffer]:
        return [self.buffers[x.array] for x in self.pattern.reads]

    @property
    def read_whole(self) -> list[Buffer]:
        """The buffers of which each point reads an element of its own."""
        return [self.buffers[x.array] for x in self.pattern.reads if all(x.strides)]

    @property
    def written(self) -> list[Buffer]:
        return [self.buffers[x.array] for x in self.pattern.writes]

    def joined(
        self, other: Group, combine: Callable[[Pattern, Pattern], Pattern | None]
    ) -> Group | None:
        """The members of both, if `combine` can make one pattern of theirs, numbered alike."""
        buffers, starts, moves = self.buffers.copy(), self.starts.copy(), []
        for buffer, start in zip(other.buffers, other.starts, strict=True):
            if buffer not in buffers:
                buffers.append(buffer)
                starts.append(start)
            array = buffers.index(buffer)
            moves.append((array, start - starts[array]))
        if (both := combine(self.pattern, moved(other.pattern, tuple(moves)))) is None:
            return None
        return Group(both, buffers, starts, self.stages + other.stages, self.orders + other.orders)

    def loads(self, live: Collection[Buffer]) -> list[tuple[Buffer, Access]] | None:
        """What it loads in order to store what is `live`, or None if it stores nothing."""
        loads, _, stores = resolve(self.pattern, self._turns(), self._kept(live))
        return [(self.buffers[x.array], x) for x in loads] if stores else None

    def as_stage(
        self,
        live: Collection[Buffer],
        in_memory: Collection[Buffer],
        kernels: dict[Hashable, KernelIR],
    ) -> Stage:
        """The kernel that stores what is `live`. An equal one in `kernels` is reused.

        A value that any kernel puts `in_memory` is rounded in all, so that it equals itself.
        """
        turns, rounded = self._turns(), tuple([buffer in in_memory for buffer in self.buffers])
        kernel, arrays = kernel_of(self.pattern, turns, self._kept(live), rounded)
        refs, places = [], []
        for x, shape in arrays:
            buffer, offset = self.buffers[x.array], self.starts[x.array] + x.offset
            # A guarded access may pass its buffer's ends, so it is handed all of the buffer.
            refs.append(flat(buffer) if x.guards else Ref(buffer, shape, x.strides, offset))
            places.append((offset, 1) if x.guards else (0, refs[-1].alignment))
        if (key := (kernel, *places)) not in kernels:
            kernels[key] = _placed(kernel, places)
        own = [self.stages[i] for i in turns if self.pattern.members[i].stores]
        function = KernelCall([kernels[key]], own[0].function.context)
        origins = tuple({origin: None for stage in own for origin in stage.origins})
        operands = tuple(refs[: len(kernel.loads)]), tuple(refs[len(kernel.loads) :])
        return Stage(function, own[0].extension, *operands, own[0].phase, origins)

    def _turns(self) -> tuple[int, ...]:
        return tuple(sorted(range(len(self.orders)), key=self.orders.__getitem__))

    def _kept(self, live: Collection[Buffer]) -> tuple[bool, ...]:
        return tuple([buffer in live or buffer.slot is not None for buffer in self.buffers])


def _placed(kernel: KernelIR, places: list[tuple[int, int]]) -> KernelIR:
    """`kernel` with an offset and an alignment for each access."""
    accesses = tuple(
        x._replace(offset=offset, alignment=alignment)
        for x, (offset, alignment) in zip(kernel.accesses, places, strict=True)
    )
    loads, stores = accesses[: len(kernel.loads)], accesses[len(kernel.loads) :]
    return replace(kernel, loads=loads, stores=stores)
