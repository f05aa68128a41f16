"""What has been run from each root, and the part of that which a checkpoint keeps."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nnlayers.graph.edits import edits, next_serial
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.snapshot import Snapshot
from nnlayers.graph.tape import THREAD
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Leaves, Options
from nnlayers.plan.trace import Trace
from nnlayers.runtime import habits, varying, warm_up
from nnlayers.runtime.recent import Recent
from nnlayers.runtime.runner import Runner

_RUNNERS_PER_ROOT = 4


def joint_options(leaves: Leaves) -> Options:
    return Options(Keep.NONE, Keep.NONE, leaves, split=True)


class _SavedLoop(NamedTuple):
    """A History in a checkpoint."""

    name: str
    watched: bool
    repeated: bool
    leaves: str | None
    seed: tuple[Sequence[int], str] | None


class _Load(NamedTuple):
    """The last checkpoint's loops that no root has taken over yet."""

    serial: int
    loops: list[_SavedLoop]


class History:
    """What `forward` and `backward` remember about one root, which owns this."""

    last_load: ClassVar[_Load] = _Load(0, [])
    #: The histories that have run a training forward since a checkpoint was loaded, in order.
    training: ClassVar[weakref.WeakKeyDictionary[History, None]] = weakref.WeakKeyDictionary()

    def __init__(self, root: Variable) -> None:
        self.root = weakref.ref(root)
        self.serial = next_serial()
        self.drop_runners()
        self.seed: NdArray | None = None
        #: When the last forward ran, if it kept only what backward needs.
        self.forward_time: int | None = None
        #: The options and seed of the joint plan, which does both forward and backward. It is
        #: used once a backward has followed such a forward.
        self.joint: tuple[Options, NdArray | None] | None = None
        #: The joint plan whose forward has just run, and whose backward has not.
        self.pending: Runner | None = None
        #: Whether a joint plan has ever run, which shows that the graph is not rebuilt each time.
        self.repeated = False
        #: Set once the user has read, before backward, a value that a joint plan would drop.
        self.watched = False
        #: `Storage.last_freed` when the graph was last found to have nothing freed.
        self.nothing_freed_at = 0
        #: Until a backward follows the last forward: its values and leaves, and `edits.count` then.
        self.snapshot: Snapshot | None = None
        self.leaves: Sequence[tuple[weakref.ref[Variable], NdArray]] = ()
        self.edits = 0
        #: Stands for the snapshots of auto_forward, in case backward is called again.
        self.after_backward: Snapshot | None = None
        #: The `LeanRun` that has done its backward before that was called.
        self.ahead: Any = None
        #: The loaded checkpoint whose state it has last taken over.
        self.load: _Load | None = None

    def drop_runners(self) -> None:
        self.runners: Recent[Runner] = Recent(_RUNNERS_PER_ROOT)

    def former_leaves(self) -> list[tuple[Variable, NdArray]]:
        """The leaves with the arrays that they had in forward, if any may have another now."""
        pairs = self.leaves if self.snapshot and self.edits != edits.count else ()
        return [(x, array) for leaf, array in pairs if (x := leaf()) is not None]

    def release(self) -> None:
        """No backward from here needs the last forward's values any more."""
        if self.snapshot:
            self.snapshot.waiting -= self.snapshot.waiting > 0
            self.snapshot = None

    def catch_up(self, root: Variable) -> None:
        """Take over the state that the last loaded checkpoint holds for this training loop."""
        self.load = load = History.last_load
        History.training[self] = None
        self.joint = None
        if not load.loops or root._parent is None:
            return
        name, built_before = _name_of(root), root._parent._serial < load.serial
        loops = (loop for loop in load.loops if loop.repeated or loop.watched or built_before)
        if saved := next((loop for loop in loops if loop.name == name), None):
            load.loops.remove(saved)
            self.watched, self.repeated = self.watched or saved.watched, saved.repeated
            if saved.leaves and not self.watched:
                self.seed = saved.seed and NdArray.from_numpy_array(np.zeros(*saved.seed))
                self.joint = joint_options(Leaves[saved.leaves]), self.seed

    def saved(self, root: Variable) -> _SavedLoop:
        options, seed = self.joint or (None, None)
        leaves = options.leaves.name if options else None
        spec = None if seed is None else (seed.shape, seed.dtype.name)
        return _SavedLoop(_name_of(root), self.watched, self.repeated, leaves, spec)


def _name_of(root: Variable) -> str:
    return warm_up.name_of(Trace(Job((root,), Options(forward=Keep.NONE))))


def history_of(root: Variable) -> History:
    if root._history is None:
        root._history = History(root)
    history: History = root._history
    return history


class PlanState:
    """Which plans the next calls would get. Plans round differently, so checkpoints keep this."""

    def get_state(self) -> dict[str, Any]:
        THREAD.tape.flush()  # Calls that ran later would count as part of the next step.
        histories = [h for h in History.training if h.joint or h.watched]
        loops = [h.saved(root) for h in histories if (root := h.root()) is not None]
        loops += History.last_load.loops
        return {
            "counts": warm_up.get_counts(),
            "loops": [loop._asdict() for loop in loops],
            "numbers": varying.get_record(),
            "habits": habits.get_record(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        loops = [_SavedLoop(**loop) for loop in state["loops"]]
        warm_up.set_counts(state["counts"])
        varying.set_record(state.get("numbers", {}))
        habits.set_record(state.get("habits", {}))
        History.training.clear()
        History.last_load = _Load(next_serial(), loops)
