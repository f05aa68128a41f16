"""`forward` and `backward` as jobs. A loop that repeats them gets one plan for both."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnlayers.graph.context import CONTEXT
from nnlayers.graph.deferred import RECORDING
from nnlayers.graph.edits import edits
from nnlayers.graph.freed import freed_since_forward, withheld
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Hook, Node
from nnlayers.graph.rewind import inputs_rewound, release_operands, rewound
from nnlayers.graph.snapshot import ReleasedSnapshot
from nnlayers.graph.storage import Storage
from nnlayers.graph.tape import THREAD, Tape
from nnlayers.graph.traversal import nodes_as_run, ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Leaves, Options
from nnlayers.plan.trace import Trace, reached_by_backward
from nnlayers.runtime import playback, stepwise
from nnlayers.runtime.history import History, history_of, joint_options
from nnlayers.runtime.runner import Runner, evaluate

_KEEP_ALL, _KEEP_FOR_BACKWARD, _KEEP_NONE = map(Options, (Keep.ALL, Keep.FOR_BACKWARD, Keep.NONE))
_Hooks = tuple[Hook | None, Hook | None]


class Executor:
    evaluate = staticmethod(evaluate)
    run_tape = staticmethod(playback.run_tape)

    @staticmethod
    def flush() -> None:
        """Run the calls that `auto_forward` has put off in this thread."""
        if RECORDING:
            THREAD.tape.flush()

    def forward(
        self,
        roots: tuple[Variable, ...],
        clear_buffer: bool,
        clear_no_need_grad: bool,
        hooks: _Hooks,
    ) -> None:
        if not roots:
            return
        self.flush()
        history = history_of(roots[0])
        history.forward_time = history.pending = None
        if history.snapshot:
            history.release()
        if any(hooks):
            stepwise.forward(roots, *hooks)
            return
        kept = _KEEP_FOR_BACKWARD if clear_no_need_grad else _KEEP_ALL
        options = _KEEP_NONE if clear_buffer else kept
        trains = options is _KEEP_FOR_BACKWARD and len(roots) == 1
        if trains and history.load is not History.last_load:
            history.catch_up(roots[0])
        joint = history.joint if trains else None
        if joint is None:
            job = Job(roots, options)
            runner = history.runners.get((options, *map(_serial_of, roots[1:])), Runner)
        else:
            job, runner = Job(roots, *joint), history.runners.get("joint", Runner)
        if runner.snapshot:
            runner.snapshot.waiting = 0
        time = runner.run(job)
        history.forward_time = time if trains else None
        if joint is not None:
            history.pending, history.repeated = runner, True
        if runner.snapshot and not clear_buffer:
            waiting = (
                {history} if len(roots) == 1 else {history_of(y) for y in roots if y.need_grad}
            )
            for each in waiting:
                if each.snapshot:
                    each.release()
                each.snapshot, each.leaves, each.edits = runner.snapshot, runner.leaves, edits.count
            runner.snapshot.open(time, len(waiting))

    def backward(self, root: Variable, grad: Any, clear_buffer: bool, hooks: _Hooks) -> None:
        history = history_of(root)
        seed = _seed(root, grad, history)
        if RECORDING:
            if not any(hooks) and playback.run_with_backward(root, seed, clear_buffer):
                return
            self.flush()
            if isinstance(other_threads := root._data._storage.awaited, Tape):
                other_threads.flush()
        call = _Backward(root, history, seed, clear_buffer, hooks)
        try:
            call.run()
        finally:
            if history.snapshot and not clear_buffer:
                history.snapshot.watching = True
            history.release()


def _serial_of(root: Variable) -> int:
    return history_of(root).serial


class _Backward:
    """One call. It finishes the pending joint plan if it can, and else runs a plan of its own."""

    def __init__(
        self, root: Variable, history: History, seed: NdArray | None, clears: bool, hooks: _Hooks
    ) -> None:
        self.root, self.history, self.seed = root, history, seed
        self.clears, self.hooks = clears, hooks
        #: Whether one plan could have done both the last forward and this.
        self.joinable = (
            clears and history.forward_time == root._data._storage.written and not any(hooks)
        )
        self.pending, history.pending, history.forward_time = history.pending, None, None

    def run(self) -> None:
        history, snapshot = self.history, self.history.snapshot
        untouched = (
            snapshot is not None
            and snapshot.time == self.root._data._storage.written
            and history.edits == edits.count
            and history.nothing_freed_at == Storage.last_freed
            and not (snapshot.copies and snapshot.changed())
        )
        if not untouched:
            self._run_on_old_values()
        elif not (self.joinable and self.pending and self._finish_joint(self.pending)):
            self._run_alone()

    def _run_on_old_values(self) -> None:
        snapshot, leaves, seed = self.history.snapshot, self.history.former_leaves(), self.seed
        with withheld([] if any(self.hooks) else self._freed()):
            if self.joinable and self.pending and snapshot:
                spared = [*self.pending.binding.gradients, *([seed._storage] if seed else [])]
                with inputs_rewound(snapshot, leaves, spared):
                    if self._finish_joint(self.pending):
                        return
            nodes = nodes_as_run([self.root])
            with rewound([self.root], nodes, leaves, seed):
                if not self._run_on_template(nodes):
                    self._run_alone()
            released = release_operands(nodes, unless_read=not self.clears)
            if released and not self.clears:
                storages = {storage for each in released for storage in each.storages}
                self.history.after_backward = ReleasedSnapshot(storages, released)

    def _run_on_template(self, nodes: Sequence[Node]) -> bool:
        """A graph from `auto_forward` is seldom used again, but the next one may be like it."""
        if any(self.hooks) or not nodes or nodes[-1]._operands is None:
            return False
        return playback.run_backward(self._job(), nodes)

    def _job(self) -> Job:
        options = Options(backward=Keep.NONE if self.clears else Keep.ALL)
        return Job((self.root,), options, self.seed)

    def _freed(self) -> list[Storage]:
        last_freed = Storage.last_freed
        if self.history.nothing_freed_at == last_freed:
            return []
        freed = freed_since_forward(ordered_nodes([self.root]))
        if not freed:
            self.history.nothing_freed_at = last_freed
        return freed

    def _run_alone(self) -> None:
        history = self.history
        if any(self.hooks):
            history.joint = None
            history.release()  # What the hooks write is meant for this backward.
            stepwise.backward(self.root, self.seed, *self.hooks)
            return
        joint, job = self._next_joint() if self.joinable else None, self._job()
        history.runners.get(job.options, Runner).run(job)
        if joint is not None and self.pending is None:
            history.drop_runners()  # Frees the separate plans' buffers.
        history.joint = joint

    def _next_joint(self) -> tuple[Options, NdArray | None] | None:
        history, nodes = self.history, ordered_nodes([self.root])
        history.watched = history.watched or _was_watched(self.root, nodes)
        if history.watched:
            return None
        reached = reached_by_backward(self.root, nodes)
        always_blank = all(x.grad._storage.blank for x in reached if x._parent is None) and (
            history.joint is None or history.joint[0].leaves is Leaves.OVERWRITE
        )
        return joint_options(Leaves.OVERWRITE if always_blank else Leaves.ADD), self.seed

    def _finish_joint(self, runner: Runner) -> bool:
        """Run the joint plan's backward, if it still does what is asked."""
        assert self.history.joint is not None
        options = self.history.joint[0]
        if not runner.fits(Job((self.root,), options, self.seed)):
            return False
        gradients = runner.binding.gradients
        for storage in gradients:
            if storage.cleared is not None:
                storage.fill(0)
        if options.leaves is Leaves.ADD or all(storage.blank for storage in gradients):
            runner.run_part(1)
        else:
            self.history.joint = options._replace(leaves=Leaves.ADD), self.seed
            with _adding_to(gradients, self.root):
                runner.run_part(1)
        return True


def _seed(root: Variable, grad: Any, history: History) -> NdArray | None:
    if isinstance(grad, (int, numbers.Real)) and grad == 1:
        return None
    if grad is None:
        grad = root.grad
    if isinstance(grad, Variable):
        grad = grad.data
    shape = grad.shape if isinstance(grad, NdArray) else np.shape(grad)
    if shape not in ((), root.shape):
        raise ValueError(f"backward: grad has shape {shape}, expected {root.shape} or a number")
    if isinstance(grad, NdArray):
        # A joint plan that came from a checkpoint could not know this array.
        own = history.seed if history.joint and history.joint[1] is history.seed else None
        return own.copy_from(grad) if own is not None and own.shape == shape else grad
    if history.seed is None or history.seed.shape != shape:
        history.seed = NdArray(shape)
    history.seed.data = np.asarray(grad)
    return history.seed


def _was_watched(root: Variable, nodes: Sequence[Node]) -> bool:
    """Whether a value that nothing marks as kept was read since the forward of `root`."""
    own = root._data._storage
    seen = {a._storage for node in nodes for a in node._arrays if a._storage.seen}
    if seen <= {own}:
        return False
    trace = Trace(Job((root,), _KEEP_NONE))
    return not seen <= trace.kept


@contextmanager
def _adding_to(gradients: Sequence[Storage], root: Variable) -> Iterator[None]:
    """What the `with` block overwrites `gradients` with is added to them instead."""
    assert root._parent is not None
    arrays = [NdArray._on(s, (s.size,)) for s in dict.fromkeys(gradients) if not s.blank]
    with CONTEXT.scope(root._parent.context.widened()):
        earlier = [array + 0 for array in arrays]
        yield
        for array, values in zip(arrays, earlier, strict=True):
            array += values
