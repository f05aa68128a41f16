"""Tape: the calls that `auto_forward` has recorded in one thread, and has not yet run."""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nnlayers.graph.deferred import LOCK, RECORDING
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.storage import Storage, tick
from nnlayers.graph.variable import Variable
from nnlayers.services import services

# Each time that a tape has grown by so many nodes or bytes, it is run if it holds garbage.
_NODES, _BYTES = 1024, 64 << 20
_MOST_NODES = 16 * _NODES
_INTERRUPTED = "the run that should have computed this was interrupted"


class Tape:
    """It runs before one of its results is read, and before one of its operands changes."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        #: The thread that is running its nodes, if any.
        self._runner: int | None = None
        self._start_anew()

    @property
    def running(self) -> bool:
        return self._runner is not None

    def _start_anew(self) -> None:
        self.nodes: list[Node] = []
        #: The storages that the nodes read and do not overwrite.
        self.operands: set[Storage] = set()
        #: Those that they compute, and the state that they overwrite.
        self.results: list[Storage] = []
        self.state: set[Storage] = set()
        #: For each node that is in no graph, the arrays through which the user sees its results.
        self.handles: dict[Node, list[weakref.ref[NdArray]]] = {}
        #: The outputs that no node has read, with the nodes that gave them.
        self._unread: dict[Storage, Node] = {}
        #: How much it has grown lately, and the bytes of the inputs that no graph keeps alive.
        self._nbytes = self._loose_bytes = 0

    def record(self, node: Node, handles: list[NdArray] | None) -> bool:
        """Put `node` off, unless someone could then tell that it has not run."""
        prepared = node._prepared
        assert prepared is not None
        storages = [x._data._storage for x in node._sources]
        with LOCK:
            if self._runner or (node._writes and not self._may_overwrite(node, storages)):
                return False
            input_bytes = 0
            for storage in storages:
                if storage.awaited is not self and storage not in self.operands:
                    storage.settle()
                    if storage.cleared is not None or storage.changes_unseen:
                        return False
                    input_bytes += storage.size * storage.dtype.itemsize
            if not self.nodes:
                _flush_orphans()
                RECORDING.add(self)
            self.nodes.append(node)
            for position in sorted(node._writes, reverse=True):
                storages[position].awaited = self
                self.state.add(storages.pop(position))
            self.operands.update(storages)
            for storage in storages:
                self._unread.pop(storage, None)
            self._unread[node._arrays[0]._storage] = node
            if not prepared.aliases:
                time = tick()
                for array in node._arrays:
                    array._storage.expect(self, array._storage.dtype, time)
                    self.results.append(array._storage)
            if handles is not None:
                self.handles[node] = list(map(weakref.ref, handles))
                self._loose_bytes += input_bytes
            self._nbytes += input_bytes + prepared.nbytes
            if self._nbytes > _BYTES or not len(self.nodes) % _NODES:
                self._limit_growth()
        return True

    def _may_overwrite(self, node: Node, storages: list[Storage]) -> bool:
        for position in node._writes:
            storage = storages[position]
            # Earlier calls may need the old values in backward, which only a write saves for them.
            if storage not in self.state or storage in self.operands:
                storage.prepare_change()
            if storage.shown and storage.shown() is not None:
                return False
        return True

    def last_written(self, state: Storage) -> int:
        """When `state`, which a call is about to overwrite, got its values."""
        if state in self.operands:
            self.flush()
        return tick() if state in self.state else state.written

    def _limit_growth(self) -> None:
        """A graph that the user still holds would take its memory anyway, so it may grow on."""
        is_large, self._nbytes = self._nbytes > _BYTES, 0
        is_full = len(self.nodes) >= _MOST_NODES or self._loose_bytes > _BYTES
        if is_full or any(map(self._is_abandoned, self._unread.values())):
            # A cut by count falls anywhere in a loop, so what it leaves would not come again.
            self.flush(as_one_plan=is_large)

    def _is_abandoned(self, node: Node) -> bool:
        return all(reference() is None for reference in self.handles.get(node) or node._results)

    def unreachable(self) -> set[Storage]:
        """The results that only later calls on this tape can read."""
        found, held = set(), set()
        for node, handles in self.handles.items():
            is_alias = node._prepared is not None and node._prepared.aliases
            for array, handle in zip(node._arrays, handles, strict=False):
                if array._storage.shared or handle() is not None:
                    held.add(array._storage)
                elif array._storage in self.operands and not is_alias:
                    found.add(array._storage)
            found.update(array._storage for array in node._arrays[len(handles) :])
        return found - held

    def settle(self, storage: Storage) -> None:
        if self._runner == threading.get_ident():  # The run itself reads or writes it.
            return
        self.flush()
        if storage.awaited is not self:
            storage.settle()

    def cancel(self, storage: Storage) -> None:
        self.settle(storage)

    def flush(self, as_one_plan: bool = True) -> None:
        with LOCK:
            if self.nodes and not self.running:
                with self.emptied():
                    # The modes around a read have nothing to do with the calls.
                    contextvars.Context().run(services.executor.run_tape, self, as_one_plan)

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """The block runs the nodes. Until it ends, other threads wait for their results."""
        self._runner = threading.get_ident()
        try:
            yield
        finally:
            for storage in self.results:
                if storage.awaited is self and not storage.current and storage.cleared is None:
                    if storage.size:
                        storage.clear(_INTERRUPTED)
                    else:  # No plan writes an empty array.
                        storage.pending = 0
            for storage in (*self.results, *self.state):
                if storage.awaited is self:
                    storage.awaited = None
            time = tick()
            for storage in (*self.operands, *self.state):
                storage.used = time
            RECORDING.discard(self)
            self._start_anew()
            self._runner = None

    def private_view(self, x: Variable) -> Variable:
        """A leaf on the values of `x`, which does not keep a result's handle alive."""
        array = x._data
        is_result = array._storage.awaited is self
        leaf = Variable._on(NdArray._on(array._storage, array._shape) if is_result else array)
        leaf._need_grad = False
        return leaf


def _flush_orphans() -> None:
    """The tapes of threads that have ended. Their errors stay with their results."""
    for tape in tuple(RECORDING):
        if not tape._thread.is_alive():
            with suppress(Exception):
                tape.flush()


class _Threads(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()


THREAD = _Threads()
