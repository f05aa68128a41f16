"""`forward` and `backward` as jobs. A loop that repeats them gets one plan for both."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnlayers.graph.context import CONTEXT
from nnlayers.graph.edits import edits
from nnlayers.graph.freed import freed_since_forward, withheld
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Hook, Node
from nnlayers.graph.rewind import inputs_rewound, release_operands, rewound
from nnlayers.graph.storage import Storage
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Leaves, Options
from nnlayers.plan.trace import Trace, reached_by_backward
from nnlayers.runtime import stepwise
from nnlayers.runtime.history import History, history_of, joint_options
from nnlayers.runtime.runner import Runner

_KEEP_ALL, _KEEP_FOR_BACKWARD, _KEEP_NONE = map(Options, (Keep.ALL, Keep.FOR_BACKWARD, Keep.NONE))
_Hooks = tuple[Hook | None, Hook | None]


class Executor:
    def evaluate(self, outputs: Sequence[Variable], since: int) -> None:
        """Compute `outputs` through the nodes whose serial number is at least `since`."""
        Runner().run_once(Job(tuple(outputs), _KEEP_ALL, since=since))

    def forward(
        self,
        roots: tuple[Variable, ...],
        clear_buffer: bool,
        clear_no_need_grad: bool,
        hooks: _Hooks,
    ) -> None:
        if not roots:
            return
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
        snapshot, time = history.snapshot, root._data._storage.written
        fresh = clear_buffer and history.forward_time == time and not any(hooks)
        pending, history.pending, history.forward_time = history.pending, None, None
        untouched = (
            snapshot is not None
            and snapshot.time == time
            and history.edits == edits.count
            and history.nothing_freed_at == Storage.last_freed
            and not (snapshot.copies and snapshot.changed())
        )
        try:
            if not untouched:
                _backward_after_changes(root, seed, clear_buffer, hooks, fresh, pending)
            elif not (fresh and pending and _finish_joint(root, seed, history, pending)):
                _separate_backward(root, seed, clear_buffer, hooks, fresh, pending)
        finally:
            history.release()


def _serial_of(root: Variable) -> int:
    return history_of(root).serial


def _backward_after_changes(
    root: Variable,
    seed: NdArray | None,
    clear_buffer: bool,
    hooks: _Hooks,
    fresh: bool,
    pending: Runner | None,
) -> None:
    history = history_of(root)
    leaves = history.former_leaves()
    with withheld([] if any(hooks) else _freed(root, history)):
        if fresh and pending and history.snapshot:
            spared = [*pending.binding.gradients, *([seed._storage] if seed else [])]
            with inputs_rewound(history.snapshot, leaves, spared):
                if _finish_joint(root, seed, history, pending):
                    return
        nodes = ordered_nodes([root])
        with rewound(nodes, leaves, seed):
            _separate_backward(root, seed, clear_buffer, hooks, fresh, pending)
        release_operands(nodes, unless_read=not clear_buffer)


def _freed(root: Variable, history: History) -> list[Storage]:
    last_freed = Storage.last_freed
    if history.nothing_freed_at == last_freed:
        return []
    freed = freed_since_forward(ordered_nodes([root]))
    if not freed:
        history.nothing_freed_at = last_freed
    return freed


def _separate_backward(
    root: Variable,
    seed: NdArray | None,
    clear_buffer: bool,
    hooks: _Hooks,
    fresh: bool,
    pending: Runner | None,
) -> None:
    history = history_of(root)
    if any(hooks):
        history.joint = None
        history.release()  # What the hooks write is meant for this backward.
        stepwise.backward(root, seed, *hooks)
        return
    joint = _joint_job(root, seed, history) if fresh else None
    options = Options(backward=Keep.NONE if clear_buffer else Keep.ALL)
    history.runners.get(options, Runner).run(Job((root,), options, seed))
    if joint is not None and pending is None:
        history.drop_runners()  # Frees the separate plans' buffers.
    history.joint = joint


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


def _joint_job(
    root: Variable, seed: NdArray | None, history: History
) -> tuple[Options, Any] | None:
    nodes = ordered_nodes([root])
    history.watched = history.watched or _was_watched(root, nodes)
    if history.watched:
        return None
    reached = reached_by_backward(root, nodes)
    always_blank = all(x.grad._storage.blank for x in reached if x._parent is None) and (
        history.joint is None or history.joint[0].leaves is Leaves.OVERWRITE
    )
    leaves = Leaves.OVERWRITE if always_blank else Leaves.ADD
    return joint_options(leaves), seed


def _was_watched(root: Variable, nodes: Sequence[Node]) -> bool:
    """Whether a value that nothing marks as kept was read since the forward of `root`."""
    own = root._data._storage
    seen = {a._storage for node in nodes for a in node._arrays if a._storage.seen}
    if seen <= {own}:
        return False
    trace = Trace(Job((root,), _KEEP_NONE))
    return not seen <= trace.kept


def _finish_joint(root: Variable, seed: NdArray | None, history: History, runner: Runner) -> bool:
    """Run the joint plan's backward, if it still does what is asked."""
    assert history.joint is not None
    options = history.joint[0]
    if not runner.fits(Job((root,), options, seed)):
        return False
    gradients = runner.binding.gradients
    for storage in gradients:
        if storage.cleared is not None:
            storage.fill(0)
    if options.leaves is Leaves.ADD or all(storage.blank for storage in gradients):
        runner.run_part(1)
    else:
        history.joint = options._replace(leaves=Leaves.ADD), seed
        with _adding_to(gradients, root):
            runner.run_part(1)
    return True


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
