"""Runs the calls on a tape: as one plan, with backward if that comes first, or one at a time."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from nnlayers.graph.context import DEBUG_NANS
from nnlayers.graph.deferred import LOCK
from nnlayers.graph.memory import HOST
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.rewind import keep_operands
from nnlayers.graph.snapshot import ReleasedSnapshot, mark_as_used
from nnlayers.graph.storage import Storage
from nnlayers.graph.tape import THREAD, Tape
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.ir import faults
from nnlayers.plan.job import Job, Keep, Options
from nnlayers.plan.trace import refresh_need_grad
from nnlayers.runtime import lean, repeats, warm_up
from nnlayers.runtime.history import history_of
from nnlayers.runtime.outline import Outline
from nnlayers.runtime.runner import evaluate

_FORWARD = Options(forward=Keep.ALL)


def run_tape(tape: Tape, as_one_plan: bool) -> None:
    if as_one_plan and _run_with_expected_backward(tape):
        return
    unreachable = tape.unreachable()
    if as_one_plan:
        outline = Outline(Job((), _FORWARD, nodes=tape.nodes, dropped=unreachable), tape.nodes)
        # A plan costs more than it saves if its calls never come again.
        if len(tape.nodes) == 1 or _count_run(outline) > 1:
            if _run_as_one(tape, outline):
                keep_operands([node for node in tape.nodes if node not in tape.handles])
            return
    _run_in_turn(tape, unreachable)


def _run_with_expected_backward(tape: Tape) -> bool:
    """Returns whether the calls have run, which they do one at a time if the plan fails."""
    root = lean.expected_root(tape) if lean.is_worthwhile(tape) else None
    if root is None or not (behind := _recorded_behind(root, tape)):
        return False
    run = lean.LeanRun(tape, root, behind, _intermediates(root, behind))
    if run.run_ahead(tape, root, functools.partial(_run_as_one, is_ahead=True)):
        keep_operands([node for node in tape.nodes if node not in tape.handles])
    return True


def _count_run(outline: Outline) -> int:
    """At any shapes, since the plans of a family share their work."""
    wiring = (x for x in outline.structure if type(x) is int)
    family = (*(node.name for node in outline.nodes), *wiring)
    return warm_up.count_of(warm_up.digest_of(family)).add()


def run_with_backward(root: Variable, seed: NdArray | None, clears: bool) -> bool:
    """Run this thread's tape and the backward of `root` as one plan, if that can be done."""
    tape = THREAD.tape
    with LOCK:
        behind = set() if tape.running else _recorded_behind(root, tape)
        if not behind or (seed and seed._storage.awaited is tape) or DEBUG_NANS.get():
            return False
        if not clears and seed is None and lean.is_worthwhile(tape):
            return _run_lean(tape, root, behind)
        dropped = tape.unreachable() | (_intermediates(root, behind) if clears else set())
        options = Options(forward=Keep.ALL, backward=Keep.NONE if clears else Keep.ALL)
        job = Job((root,), options, seed, nodes=tape.nodes, dropped=dropped)
        outline = Outline(job, tape.nodes)
        if any(storage.awaited is tape for storage in outline.gradients):
            return False
        with tape.emptied():
            if not _run_as_one(tape, outline):
                return False
            _keep_after_backward(root, tape, behind, clears)
    return True


def _run_lean(tape: Tape, root: Variable, behind: set[Node]) -> bool:
    with tape.emptied():
        run = lean.LeanRun(tape, root, behind, _intermediates(root, behind))
        if not run.run(tape, root, _run_as_one):
            return False
        run.finish(clears=False)
        _keep_after_backward(root, tape, behind, clears=False)
    return True


def run_backward(job: Job, nodes: Sequence[Node]) -> bool:
    """Run the backward of `nodes`, which have run, if a template could do that."""
    results = {id(y) for node in nodes for y in node._all_results()}
    operands = [x for node in nodes for x in node._sources] + [*job.roots]
    if (
        DEBUG_NANS.get()
        or not all(node._prepared for node in nodes)
        or not all(array._storage.has_value for node in nodes for array in node._arrays)
        or not all(x._parent is None or id(x) in results for x in operands)  # It was rewired.
    ):
        return False
    refresh_need_grad(nodes)
    with LOCK:
        lean.run_backward(job, lambda: repeats.run(Outline(job, nodes)))
    return True


def _recorded_behind(root: Variable, tape: Tape) -> set[Node]:
    """The nodes of `tape` behind `root`. There are none if its gradient goes through any other."""
    if not tape.nodes or root._parent is None:
        return set()
    # A plan takes the type of the root's gradient from its last node.
    if root._parent.context != tape.nodes[-1].context:
        return set()
    recorded, behind, older = set(tape.nodes), {root._parent}, []
    if root._parent not in recorded:
        return set()
    for node in reversed(tape.nodes):
        if node in behind:
            for x in node._sources:
                if x._parent in recorded:
                    behind.add(x._parent)
                elif x._parent is not None:
                    older.append(x)
    if older:
        refresh_need_grad(ordered_nodes(older) + tape.nodes)
    return behind if root.need_grad and not any(x.need_grad for x in older) else set()


def _intermediates(root: Variable, behind: Collection[Node]) -> set[Storage]:
    """What `clear_buffer` frees."""
    computed, spared = set(), {root._data._storage}
    for node in behind:
        assert node._prepared is not None
        spared.update(x._data._storage for x in node._sources if x._parent is None)
        for y in node.outputs:
            storage = y._data._storage
            if y._persistent or storage.shared:
                spared.add(storage)
            elif not node._prepared.aliases:
                computed.add(storage)
    return computed - spared


def _keep_after_backward(root: Variable, tape: Tape, behind: set[Node], clears: bool) -> None:
    """Only the nodes that a backward from elsewhere may still reach keep their operands."""
    others = {node for node in tape.nodes if node not in behind and node not in tape.handles}
    if others and not clears:
        for node in reversed(tape.nodes):
            if node in others:
                others.update(x._parent for x in node._sources if x._parent in behind)
    if others:
        keep_operands([node for node in tape.nodes if node in others])
    if clears:
        mark_as_used(tape.operands)
    else:
        operands = {x._data._storage for node in behind for x in node._sources} - tape.state
        history_of(root).after_backward = ReleasedSnapshot(operands)


def _run_as_one(tape: Tape, outline: Outline, is_ahead: bool = False) -> bool:
    """If the plan fails, the calls run one at a time, so that the one at fault raises.

    Returns False if only that way had enough memory, or if the fault lies in a backward that
    `is_ahead` of its call.
    """
    # A device reports a fault only later, when the state has rightly moved on.
    on_host = tape.state and all(node.context.memory is HOST for node in tape.nodes if node._writes)
    old_state = [(storage, storage.duplicate()) for storage in tape.state if on_host]
    gradients = [storage for storage in outline.gradients if storage.cleared is None]
    try:
        _note_checks(tape.nodes)
        repeats.run(outline)
    except Exception as error:
        failure = None if isinstance(error, MemoryError) else error
        if failure is None:
            repeats.drop_templates()
        for storage, old in old_state:
            storage.assign(old.read(HOST), old.dtype)
        for storage in gradients:
            if storage.cleared is not None:  # It was blank, or the plan would have added to it.
                storage.fill(0)
    else:
        return True
    _run_in_turn(tape, tape.unreachable())
    if failure is not None and not is_ahead:
        raise failure
    return False


def _run_in_turn(tape: Tape, unreachable: set[Storage]) -> None:
    """After a call has failed, those that do not depend on it still run."""
    last_readers = {x._data._storage: node for node in tape.nodes for x in node._sources}
    errors = []
    for node in tape.nodes:
        assert node._prepared is not None
        try:
            _note_checks([node])
            evaluate(node._all_results(), node._serial)
            if node._operands is None and node not in tape.handles:
                keep_operands([node])
        except Exception as error:
            errors.append(_blamed(error, node))
            for array in () if node._prepared.aliases else node._arrays:
                array._storage.clear(f"this was not computed, because of an error: {errors[0]}")
        for storage in (x._data._storage for x in node._sources):
            if storage in unreachable and last_readers[storage] is node:
                storage.clear("nothing was left to read this")
    if errors:
        raise errors[0]


def _note_checks(nodes: Sequence[Node]) -> None:
    """A device reports a wrong index only at a later read, which then names these calls."""
    for node in nodes:
        if node._prepared and node._prepared.checks and node.context.memory is not HOST:
            for what in node._prepared.checks:
                faults.note_caller(what, _place(node))


def _place(node: Node) -> str:
    return f"{node.name} was called at {node._line[0]}:{node._line[1]}"


def _blamed(error: Exception, node: Node) -> Exception:
    place = _place(node)
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({place})",)
    else:
        error.add_note(place)
    return error
