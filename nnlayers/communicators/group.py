"""ProcessGroup: some of a job's ranks. Link: how arrays in one memory travel between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from nnlayers.communicators import watchdog
from nnlayers.communicators.launch import mpi
from nnlayers.graph.context import Context
from nnlayers.graph.extension import load_extension
from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.spec import Array, is_float

T = TypeVar("T")

# Before version 4, MPI counts in an int, and some libraries count a message's bytes in one too.
_PIECE_BYTES = 1 << 30
_serials = itertools.count()


class ProcessGroup:
    """`ranks` are the members' ranks in the job. `comm` is MPI's, or None for a lone process."""

    def __init__(self, ranks: Sequence[int], comm: Any) -> None:
        self.ranks, self.comm = list(ranks), comm
        self.size = len(self.ranks)
        #: This process's position among `ranks`.
        self.position: int = comm.rank if comm else 0
        self._serial = next(_serials)
        self._links: dict[Memory, Link] = {}
        if comm:
            watchdog.watch(comm)

    def _identity(self) -> tuple[Any, ...]:
        return (ProcessGroup, self._serial)

    def barrier(self) -> None:
        """Wait until every member has come here."""
        if self.comm:
            watchdog.barrier(self.comm)

    def gather(self, value: T) -> list[T]:
        """Every member's Python `value`."""
        self.barrier()
        values: list[T] = self.comm.allgather(value) if self.comm else [value]
        return values

    def link(self, context: Context | None = None) -> Link:
        """The link for `context`'s memory, or the host's. Every member must ask for it."""
        memory = context.memory if context else HOST
        if memory not in self._links:
            self._links[memory] = link_class(context)(self, context)
        return self._links[memory]


class Message(NamedTuple):
    """Two contiguous arrays of one size and type, which may be the same."""

    source: Array
    target: Array
    #: The position of the member that alone sends, or alone receives. None means all.
    root: int | None = None


def _in_pieces(messages: Sequence[Message]) -> Iterator[Message]:
    """The host's messages, cut to a size that every MPI takes."""
    for source, target, root in messages:
        step = _PIECE_BYTES // max(target.itemsize, 4)  # 16-bit floats are summed in 32 bits.
        for start in range(0, target.size, step):
            piece = target.reshape(-1)[start : start + step]
            sent = piece if source is target else source.reshape(-1)[start : start + step]
            yield Message(sent, piece, root)


class Link:
    """MPI between the hosts' memories, and the base class of an extension's link."""

    _subclasses: ClassVar[dict[str, type[Link]]] = {}

    def __init_subclass__(cls, extension: str) -> None:
        Link._subclasses[extension] = cls

    def __init__(self, group: ProcessGroup, context: Context | None) -> None:
        self.group = group
        self._started: list[Any] = []

    @staticmethod
    def device_count() -> int:
        """How many of its devices this process sees."""
        return 1

    def sum(self, messages: Sequence[Message], mean: bool = False) -> None:
        """Add up each message's sources, into the target of its root or of every member."""
        comm = self.group.comm
        self.group.barrier()
        for source, target, root in _in_pieces(messages):
            # MPI has no 16-bit floats.
            narrow = is_float(source.dtype) and source.dtype.itemsize < 4
            receives = root in (None, self.group.position)
            total = source.astype(np.float32) if narrow else target if receives else source
            if receives and not narrow and source is not target:
                np.copyto(target, source)
            if comm and root is None:
                comm.Allreduce(mpi().IN_PLACE, total)
            elif comm:
                comm.Reduce(*((mpi().IN_PLACE, total) if receives else (total, None)), root=root)
            if receives and mean:
                total /= self.group.size
            if receives and narrow:
                np.copyto(target, total, casting="unsafe")

    def copy(self, messages: Sequence[Message]) -> None:
        """Copy the source of each message's root to every member's target."""
        for source, target, root in _in_pieces(messages):
            if root == self.group.position and source is not target:
                np.copyto(target, source)
            if self.group.comm:
                self.group.comm.Bcast(target.view(np.uint8), root)

    def start_sum(self, source: Array, target: Array) -> None:
        """Begin to add up `source` over all members. Both arrays are in use until `finish`."""
        self._started.append(watchdog.answer(self.group.comm))
        for piece in _in_pieces([Message(source, target)]):
            self._started.append(self.group.comm.Iallreduce(piece.source, piece.target))
        mpi().Request.Testall(self._started)  # MPI makes progress only inside its own calls.

    def finish(self) -> None:
        """Wait for every sum that was started."""
        mpi().Request.Waitall(self._started)
        self._started.clear()


def link_class(context: Context | None) -> type[Link]:
    """An extension with no link of its own sends through the host."""
    chain = load_extension(context.extension).chain if context else ()
    return next((Link._subclasses[name] for name in chain if name in Link._subclasses), Link)
