"""Runs a tape's forward and backward as under `clear_buffer`, though the program keeps the graph.

What the plan does not store is computed on demand. If the loss is read first, the backward that is
expected to follow runs with the forward, and its gradients wait until they are asked for.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from nnlayers.graph.edits import edits
from nnlayers.graph.memory import HOST
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.storage import Storage, nbytes_of, tick
from nnlayers.graph.tape import THREAD, Tape
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Options
from nnlayers.plan.trace import keeps_its_type
from nnlayers.runtime.habits import Habit, habit_of
from nnlayers.runtime.history import history_of
from nnlayers.runtime.on_demand import OnDemand, Place, Recipe, settle_outlived
from nnlayers.runtime.outline import Outline

#: The results must outweigh the inputs, which are copied, and the host's work for each call.
_BYTES_PER_INPUT_BYTE, _BYTES_PER_NODE = 4, 32 << 10
_RunAsOne = Callable[[Tape, Outline], bool]
_OPTIONS = Options(forward=Keep.ALL, backward=Keep.NONE)
_CLEARED = "this was not kept, because of a clear flag: set `.persistent = True` on its Variable"

#: Where each leaf's gradient waits. The same array each time lets the plan be replayed.
_waiting_gradients: weakref.WeakKeyDictionary[Storage, NdArray] = weakref.WeakKeyDictionary()
#: For each thread: the habit and the nodes' serial numbers of the last tape that a read has run.
_last_read: weakref.WeakKeyDictionary[Tape, tuple[Habit, list[int]]] = weakref.WeakKeyDictionary()


def is_worthwhile(tape: Tape) -> bool:
    """On a device, launching the copies of the inputs would cost more than the stores do."""
    context = tape.nodes[0].context
    if context.memory is not HOST or context.dtype != context.wide_dtype:
        return False
    spare = nbytes_of(tape.results) - _BYTES_PER_NODE * len(tape.nodes)
    if spare < 0 or any(node.context != context for node in tape.nodes):
        return False
    inputs = (tape.operands | tape.state).difference(tape.results)
    if spare < _BYTES_PER_INPUT_BYTE * nbytes_of(inputs):
        return False
    gradients = (x._grad for node in tape.nodes for x in node._sources)
    if any(array is not None and array._storage.awaited is tape for array in gradients):
        return False
    if any(y._grad is not None for node in tape.nodes for y in node._all_results()):
        return False  # The program means to use an intermediate's gradient.
    return not habit_of(tape).reads_gradients


def expected_root(tape: Tape) -> Variable | None:
    """Notes that a read runs `tape`. Returns the result whose backward is likely to follow."""
    habit = habit_of(tape)
    _last_read[tape] = habit, [node._serial for node in tape.nodes]
    if not habit.note_read() or habit.root >= len(tape.nodes):
        return None
    return tape.nodes[habit.root]._results[0]()


def run_backward(job: Job, run: Callable[[], None]) -> None:
    """Calls `run`, unless the backward of `job` has run ahead and still holds."""
    root = job.roots[0]
    history = history_of(root)
    ahead, history.ahead = history.ahead, None
    if ahead is None:
        run()
    elif job.seed is None and ahead.holds():
        ahead.finish(clears=job.options.backward is Keep.NONE)
    else:
        run()
        return  # Running ahead was in vain, so this counts as a miss.
    habit, serials = _last_read.get(THREAD.tape, (None, []))
    if habit and job.seed is None and root._parent and root._parent._serial in serials:
        habit.note_backward(serials.index(root._parent._serial))


class LeanRun:
    """One run of a tape with backward. It does not hold the root, which may own it."""

    def __init__(
        self, tape: Tape, root: Variable, behind: Collection[Node], intermediates: set[Storage]
    ) -> None:
        """Make it once the tape is running, so that copying its state starts nothing."""
        self._recipe, self._habit = Recipe(tape.nodes, root), habit_of(tape)
        self._intermediates, self._dtype = intermediates, tape.nodes[0].context.dtype
        self._root_storage = root._data._storage
        self._places: dict[Variable, Place] = {
            y: (call, position)
            for call, node in enumerate(tape.nodes)
            if node in behind
            for position, y in enumerate(node.outputs)
            if y is not root
        }
        # The first result on a storage computes it, and the later ones are reshapes.
        first = {y._data._storage: place for y, place in reversed(self._places.items())}
        self._unstored = {
            s: first[s] for s in intermediates if first[s][0] not in self._habit.reads
        }
        #: Whether each operand needs a gradient.
        self._needs = {x: x.need_grad for node in behind for x in node._sources}
        #: The gradients that wait for `finish`: the intermediates', and the leaves' by storage.
        self._gradients: dict[Variable, NdArray | None] = {}
        self._leaf_gradients: dict[Storage, Storage] = {}

    def run(self, tape: Tape, root: Variable, run_as_one: _RunAsOne) -> bool:
        """Returns what `run_as_one` does. The intermediates get their gradients from `finish`."""
        dropped = tape.unreachable() | self._unstored.keys()
        job = Job((root,), _OPTIONS, nodes=tape.nodes, dropped=dropped)
        try:
            if not run_as_one(tape, Outline(job, tape.nodes)):
                return False
        finally:
            for y in self._places:
                self._gradients[y], y._grad = y._grad, None
        values = OnDemand(self._recipe, False, self._habit.note_value)
        for storage, place in self._unstored.items():
            values.promise(storage, place, storage.dtype, storage.written)
        return True

    def run_ahead(self, tape: Tape, root: Variable, run_as_one: _RunAsOne) -> bool:
        """As `run`, and the leaves' gradients wait too."""
        with self._leaves_diverted(tape.nodes):
            if not self.run(tape, root, run_as_one):
                return False
        for x in (*self._places, *self._needs, root):
            x._planned = True  # So that `edits` counts their changes.
        self._edits, self._time = edits.count, tick()
        history_of(root).ahead = self
        return True

    @contextmanager
    def _leaves_diverted(self, nodes: Sequence[Node]) -> Iterator[None]:
        """The nodes get stand-ins, since another thread may use a leaf's gradient meanwhile."""
        stand_ins = {}
        for x, need_grad in self._needs.items():
            if need_grad and x._parent is None:
                stand_in = stand_ins[x] = Variable._on(x._data)
                stand_in._need_grad, stand_in._grad = True, _blank_beside(x.grad)
                self._leaf_gradients[x.grad._storage] = stand_in._grad._storage
        own = {node: node._sources for node in nodes}
        try:
            for node, sources in own.items():
                node._sources = tuple(map(stand_ins.get, sources, sources))
            yield
        finally:
            for node, sources in own.items():
                node._sources = sources

    def holds(self) -> bool:
        """Whether the graph is as it was, and no later run has replaced what this one left."""
        storages = self._root_storage, *self._leaf_gradients.values()
        return (
            self._edits == edits.count
            and Storage.last_freed < self._time
            and all(x.need_grad == need_grad for x, need_grad in self._needs.items())
            and all(storage.written < self._time for storage in storages)
            and all(y._grad is None for y in self._places)
        )

    def finish(self, clears: bool) -> None:
        """Leave the gradients and the intermediates as a backward would."""
        for target, waiting in self._leaf_gradients.items():
            if not waiting.blank:
                _add_to(target, waiting.read(HOST))
        gradients = OnDemand(self._recipe, True, self._habit.note_gradient)
        for y, gradient in self._gradients.items():
            y._grad = gradient
            if not clears and gradient is not None and gradient._storage.cleared is not None:
                gradients.promise(gradient._storage, self._places[y], self._dtype, tick())
        for storage in self._intermediates if clears else ():
            storage.clear(_CLEARED)
        settle_outlived()


def _blank_beside(gradient: NdArray) -> NdArray:
    array = _waiting_gradients.get(gradient._storage)
    if array is None:
        array = _waiting_gradients[gradient._storage] = NdArray(gradient.shape)
    array._storage.fill(0)
    return array if array.shape == gradient.shape else NdArray._on(array._storage, gradient.shape)


def _add_to(target: Storage, values: np.ndarray) -> None:
    if not target.blank:
        values = values + target.read(HOST).astype(values.dtype, copy=False)
    target.assign(values, target.dtype if keeps_its_type(target) else values.dtype)
