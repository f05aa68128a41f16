"""`forward` and `backward` as jobs. A loop that repeats them gets one plan for both."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnlayers.graph import upcalls
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.freed import freed_since_forward, withheld
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node, next_serial, ordered_nodes
from nnlayers.graph.storage import Storage
from nnlayers.graph.upcalls import Hook
from nnlayers.graph.variable import Variable
from nnlayers.plan import stepwise
from nnlayers.plan.job import Job, Keep, Leaves, Options
from nnlayers.plan.pipeline import Recent
from nnlayers.plan.runner import Runner
from nnlayers.plan.survey import Survey, reached_by_backward

_EAGER = Options(forward=Keep.ALL)
_RUNNERS_PER_ROOT = 4


class _History:
    """What has been run from one root. The root owns it."""

    def __init__(self) -> None:
        self.serial = next_serial()
        self.runners: Recent[Runner] = Recent(_RUNNERS_PER_ROOT)
        self.seed: NdArray | None = None
        #: Whether the last forward kept only what backward needs, and when it ran.
        self.forward_time: int | None = None
        #: The options and seed of the joint plan, once a backward has followed such a forward.
        self.habit: tuple[Options, NdArray | None] | None = None
        #: The joint plan whose first half has just run.
        self.halfway: Runner | None = None
        #: Set once something has looked, before backward, at a value that a joint plan would drop.
        self.watched = False
        #: `Storage.last_freed` when the graph was last found to have nothing freed.
        self.whole_at = 0


def _history(root: Variable) -> _History:
    if root._history is None:
        root._history = _History()
    history: _History = root._history
    return history


class Executor:
    def evaluate(self, outputs: Sequence[Variable], since: int) -> None:
        Runner().run(Job(tuple(outputs), _EAGER, since=since))

    def forward(
        self,
        roots: Sequence[Variable],
        clear_buffer: bool,
        clear_no_need_grad: bool,
        hooks: tuple[Hook | None, Hook | None],
    ) -> None:
        if not roots:
            return
        history = _history(roots[0])
        history.forward_time = history.halfway = None
        if any(hooks):
            stepwise.forward(roots, *hooks)
            return
        keep = Keep.NONE if clear_buffer else Keep.FOR_BACKWARD if clear_no_need_grad else Keep.ALL
        trains = keep is Keep.FOR_BACKWARD and len(roots) == 1
        if trains and history.habit is not None:
            job = Job(tuple(roots), *history.habit)
            runner = history.runners.get("joint", Runner)
            history.forward_time, history.halfway = runner.run(job), runner
            # A backward of another kind computes again from the inputs, if they are unchanged.
            Storage.audit_since = history.forward_time
            return
        key = (keep, *(_history(root).serial for root in roots))
        time = history.runners.get(key, Runner).run(Job(tuple(roots), Options(forward=keep)))
        history.forward_time = time if trains else None

    def backward(
        self, root: Variable, grad: Any, clear_buffer: bool, hooks: tuple[Hook | None, Hook | None]
    ) -> None:
        history = _history(root)
        Storage.audit_since = 0
        seed = _seed(root, grad, history)
        if any(hooks):
            history.habit = history.halfway = history.forward_time = None
            stepwise.backward(root, seed, *hooks)
            return
        with withheld(_freed(root, history)):
            _planned_backward(root, seed, clear_buffer, history)


def _freed(root: Variable, history: _History) -> list[Storage]:
    last_freed = Storage.last_freed
    if history.whole_at == last_freed:
        return []
    freed = freed_since_forward(ordered_nodes([root]))
    if not freed:
        history.whole_at = last_freed
    return freed


def _planned_backward(
    root: Variable, seed: NdArray | None, clear_buffer: bool, history: _History
) -> None:
    fresh = history.forward_time == root._data._storage.written
    halfway, history.halfway, history.forward_time = history.halfway, None, None
    joinable = fresh and clear_buffer
    if joinable and halfway is not None and _finish_joint(root, seed, history, halfway):
        return

    habit = _habit(root, seed, history) if joinable else None
    options = Options(backward=Keep.NONE if clear_buffer else Keep.ALL)
    history.runners.get(options, Runner).run(Job((root,), options, seed))
    if habit is not None and halfway is None:
        history.runners = Recent(_RUNNERS_PER_ROOT)  # Frees the separate plans' buffers.
    history.habit = habit


def _seed(root: Variable, grad: Any, history: _History) -> NdArray | None:
    if isinstance(grad, numbers.Real) and grad == 1:
        return None
    if grad is None:
        return root.grad
    if isinstance(grad, Variable):
        grad = grad.data
    shape = grad.shape if isinstance(grad, NdArray) else np.shape(grad)
    if shape not in ((), root.shape):
        raise ValueError(f"backward: grad has shape {shape}, expected {root.shape} or a number")
    if isinstance(grad, NdArray):
        return grad
    if history.seed is None or history.seed.shape != shape:
        history.seed = NdArray(shape)
    history.seed.data = np.asarray(grad)
    return history.seed


def _habit(root: Variable, seed: NdArray | None, history: _History) -> tuple[Options, Any] | None:
    nodes = ordered_nodes([root])
    history.watched = history.watched or _was_watched(root, nodes)
    if history.watched:
        return None
    reached = reached_by_backward(root, nodes)
    always_blank = all(x.grad._storage.blank for x in reached if x._parent is None) and (
        history.habit is None or history.habit[0].leaves is Leaves.OVERWRITE
    )
    leaves = Leaves.OVERWRITE if always_blank else Leaves.ADD
    return Options(Keep.NONE, Keep.NONE, leaves, split=True), seed


def _was_watched(root: Variable, nodes: Sequence[Node]) -> bool:
    """Whether a value that nothing marks as kept was read since the forward of `root`."""
    own = root._data._storage
    seen = {a._storage for node in nodes for a in node._arrays if a._storage.seen}
    if seen <= {own}:
        return False
    survey = Survey(Job((root,), Options(forward=Keep.NONE)))
    return not seen <= survey.kept


def _finish_joint(root: Variable, seed: NdArray | None, history: _History, runner: Runner) -> bool:
    """Run the joint plan's backward, if it still does what is asked."""
    assert history.habit is not None
    options = history.habit[0]
    if not runner.fits(Job((root,), options, seed)):
        return False
    gradients = runner.binding.gradients
    for storage in gradients:
        if storage.cleared is not None:
            storage.fill(0)
    if options.leaves is Leaves.ADD or all(storage.blank for storage in gradients):
        runner.run_part(1)
    else:
        history.habit = options._replace(leaves=Leaves.ADD), seed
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


upcalls.executor = Executor()
