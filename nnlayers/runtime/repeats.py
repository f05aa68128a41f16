"""Notices the jobs that come again on rebuilt graphs, and keeps templates for them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence
from threading import get_ident

from nnlayers.graph.storage import Storage, nbytes_of
from nnlayers.plan.trace import keeps_its_type
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.collector import collector_paused
from nnlayers.runtime.outline import Outline
from nnlayers.runtime.runner import Runner
from nnlayers.runtime.template import Output, Template

#: So many jobs are remembered, with so many items in all their keys.
_CAPACITY, _KEY_CAPACITY = 256, 1 << 19
#: The same limits for large jobs with no template, as those of ever new shapes are.
_MANY_WAITING, _WAITING_CAPACITY = 32, 1 << 16
#: A job gets a template when it has come so many times.
_RUNS_FOR_TEMPLATE = 3
#: A template stops copying an input that has been the same storage so many times.
_RUNS_FOR_SHARING = 8
#: Copying more than this would take longer than binding the nodes anew.
_COPIED_BYTES_PER_NODE = 1 << 20
#: Beyond these bytes in all, templates last only while their jobs come among every few.
_SPARE_BYTES, _FEW = 64 << 20, 8

_next_turn = itertools.count().__next__


class _Repeat:
    """What is known of the jobs with one key."""

    def __init__(self, outline: Outline) -> None:
        #: What a template would hold beside the arrays that it shares.
        self.nbytes = nbytes_of(outline.own_storages())
        self.runs = self.turn = 0
        self.template: Template | None = None
        #: For each input: the storage that it last was, and for how many runs.
        self._inputs: dict[int, tuple[weakref.ref[Storage], int]] = {}
        self._watched: list[weakref.ref[object]] = []

    def template_for(self, outline: Outline, sources: Sequence[Storage]) -> Template | None:
        template = self.template
        if template is not None and template.fits(sources):
            if max(self._note(template.copied, sources), default=0) < _RUNS_FOR_SHARING:
                return template
        else:
            self._note(list(outline.inputs), sources)
        self.drop_template()
        if self.runs < _RUNS_FOR_TEMPLATE:
            return None
        shared = {slot for slot, (_, runs) in self._inputs.items() if runs > 1}
        copied = (sources[slot] for slot in outline.inputs if slot not in shared)
        if nbytes_of(copied) > _COPIED_BYTES_PER_NODE * len(outline.nodes):
            return None
        template = self.template = Template(outline, sources, shared, _runner(outline))
        # It must not keep the parameters of a model that is gone.
        arrays = [a for slot in shared if (a := outline.inputs[slot])._storage is sources[slot]]
        self._watched = [weakref.ref(array, self.drop_template) for array in arrays]
        return template

    def drop_template(self, _: object = None) -> None:
        self.template, self._watched = None, []

    def _note(self, slots: Sequence[int], sources: Sequence[Storage]) -> list[int]:
        for slot in slots:
            last = self._inputs.get(slot)
            runs = last[1] if last and last[0]() is sources[slot] else 0
            self._inputs[slot] = weakref.ref(sources[slot]), runs + 1
        return [self._inputs[slot][1] for slot in slots]


# Both go by thread, since threads may queue their work on different streams.
# The oldest comes first. An OrderedDict would hash each long key again whenever it is walked.
_repeats: dict[tuple[int, tuple[Hashable, ...]], _Repeat] = {}
_arenas: weakref.WeakValueDictionary[Hashable, Arena] = weakref.WeakValueDictionary()
#: While shapes keep changing, no template holds a model's arena. These do, for a few turns.
_kept_arenas: weakref.WeakKeyDictionary[Storage, tuple[Arena | None, int]]
_kept_arenas = weakref.WeakKeyDictionary()


def run(outline: Outline) -> None:
    """Run the job: through a template if it keeps coming, and else on its own storages."""
    repeat, sources = _repeat_of(outline), _sources(outline)
    template = repeat.template_for(outline, sources)
    if template is None or not all(_can_copy(sources[slot]) for slot in template.outputs):
        _run_in_place(outline)
        return
    try:
        template.run(outline, sources)
    except BaseException:
        repeat.drop_template()
        raise


def _run_in_place(outline: Outline) -> None:
    if outline.varying:  # Only a copy of the graph can take its numbers as inputs.
        storages = list(outline.slots)
        Template(outline, storages, range(len(storages)), _runner(outline)).run(outline, storages)
        return
    # The binding ends within the pause, so the collector never has to walk it.
    with collector_paused():
        _run_once(outline)


def _run_once(outline: Outline) -> None:
    runner = _runner(outline)
    runner.run(outline.job)
    if outline.gradients and runner.binding.plan.is_replayed:
        _kept_arenas[outline.gradients[-1]] = runner.arena, _next_turn()


def drop_templates() -> None:
    _kept_arenas.clear()
    for repeat in _repeats.values():
        repeat.drop_template()


def _runner(outline: Outline) -> Runner:
    """The jobs that train one model share an arena, whatever their shapes."""
    if not outline.gradients:
        return Runner()
    gradient = outline.gradients[-1]
    arena = _arenas.setdefault((get_ident(), id(gradient)), Arena())
    return Runner(arena)


def _repeat_of(outline: Outline) -> _Repeat:
    key = (get_ident(), outline.key)
    repeat = _repeats.pop(key, None)
    if repeat is None:
        repeat = _Repeat(outline)
        _make_room()
    turn = _next_turn()
    for gradient, (_, last) in list(_kept_arenas.items()) if _kept_arenas else ():
        if turn - last > _FEW:
            del _kept_arenas[gradient]
    if repeat.template is None and _drop_idle(turn) < repeat.nbytes and turn - repeat.turn > _FEW:
        repeat.runs = 0
    _repeats[key] = repeat
    repeat.runs, repeat.turn = repeat.runs + 1, turn
    return repeat


def _make_room() -> None:
    waiting = [key for key, repeat in _repeats.items() if repeat.template is None]
    if len(waiting) > _MANY_WAITING and sum(len(key) for _, key in waiting) > _WAITING_CAPACITY:
        del _repeats[waiting[0]]
    items = sum(len(key) for _, key in _repeats)
    while len(_repeats) >= _CAPACITY or (items > _KEY_CAPACITY and len(_repeats) > _FEW):
        oldest = next(iter(_repeats))
        _repeats.pop(oldest).drop_template()
        items -= len(oldest[1])


def _drop_idle(turn: int) -> int:
    """Returns the bytes that are left for templates whose jobs seldom come."""
    room = _SPARE_BYTES
    for repeat in reversed(_repeats.values()):
        if repeat.template is not None:
            if repeat.nbytes > room and turn - repeat.turn > _FEW:
                repeat.drop_template()
            else:
                room -= repeat.nbytes
    return room


def _sources(outline: Outline) -> list[Storage]:
    """Where each slot's values lie. Backward reads those of forward in forward's template."""
    storages = list(outline.slots)
    if outline.job.options.forward is None:
        written = {y._grad._storage for y in outline.given + outline.results if y._grad}
        for slot in outline.inputs:
            output = storages[slot].awaited
            if type(output) is Output and storages[slot] not in written:
                storages[slot] = output.storage
    return storages


def _can_copy(storage: Storage) -> bool:
    """Whether a plan treats a copy of it as it would the storage itself."""
    is_exposed = storage.lent or storage.view
    return type(storage) is Storage and not (is_exposed and keeps_its_type(storage))
