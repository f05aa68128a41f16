"""FamilyPlan: the stages of one job at any sizes, from one run of the passes on Symbols."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

from nnlayers.graph.keys import Key
from nnlayers.graph.recordings import Numbers, Recordings
from nnlayers.graph.stencil import Opaque, Stencil
from nnlayers.graph.storage import Storage
from nnlayers.plan.allocate import overwrites, temporaries
from nnlayers.plan.pipeline import run_passes
from nnlayers.plan.stage import ReplaysSetup, SharesSetup, Stage
from nnlayers.plan.trace import Trace
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.filled_program import FilledProgram
from nnlayers.runtime.frame import Frame, Sizes, sizes_of
from nnlayers.runtime.prepare import Prepared, build, input_specs, prepared
from nnlayers.runtime.recent import Recent
from nnlayers.runtime.skeleton import with_numbers

#: Numbers from here on replace a stage's Symbols in a key. No real size is this large.
_BLANK = 1 << 52


class _Setup(Opaque):
    """The setup of some equal stages. Its guards are its own, so that a miss repeats only it."""

    def __init__(self, stencil: Stencil[Stage], replays: bool) -> None:
        self._stencil, self._replays = stencil, replays or not stencil.symbols
        samples = zip(*(symbol.others for symbol in stencil.symbols), strict=True)
        self._recordings: Recordings[Prepared] = Recordings(dict.fromkeys(samples))

    def _run(self, numbers: Numbers) -> Prepared:
        stage = self._stencil.fill(numbers)
        return prepared(stage, stage.function._copy())

    def result(self, numbers: Numbers) -> Prepared:
        replayed = self._recordings.result(numbers, self._run) if self._replays else None
        return replayed or self._run(numbers)


class Replayed(NamedTuple):
    program: FilledProgram
    constants: list[Storage]
    computed_nodes: frozenset[int]


class _Outline(NamedTuple):
    frame: Frame
    sizes: Sizes
    setups: list[tuple[_Setup, Numbers]]
    constants: list[Storage]
    computed_nodes: frozenset[int]


def _kind(stage: Stage) -> Key:
    """A key that is equal for stages that can share one setup."""
    return Key((stage.function, stage.extension, input_specs(stage), len(stage.outputs)))


class FamilyPlan:
    def __init__(self) -> None:
        self._outlines: Recordings[_Outline] = Recordings()
        self._setups: Recent[_Setup] = Recent(1024)

    def note(self, numbers: Numbers) -> None:
        self._outlines.note(numbers)

    @property
    def has_samples(self) -> bool:
        return self._outlines.samples > 0

    def replay(self, trace: Trace, numbers: Numbers, arena: Arena | None) -> Replayed | None:
        """The stages, set up and placed for `arena`, or None if no recording holds."""
        outline = self._outlines.result(numbers, functools.partial(self._outline, trace))
        if outline is None:
            return None
        ready = [setup.result(own) for setup, own in outline.setups]
        build(ready)
        program = FilledProgram(outline.frame, outline.sizes, ready, arena)
        return Replayed(program, outline.constants, outline.computed_nodes)

    def _outline(self, trace: Trace, numbers: Numbers) -> _Outline:
        stages, constants, computed_nodes = run_passes(with_numbers(trace, numbers), native=True)
        overwrites(stages, temporaries(stages))  # Its guards keep the placement right.
        known: dict[Hashable, int] = {}
        setups, numbered = [], []
        for stage in stages:
            kind = _kind(stage) if isinstance(stage.function, SharesSetup) else stage
            if kind not in known:
                known[kind], stencil = len(known), Stencil(stage)
                setups.append((self._setup(stage, stencil), tuple(stencil.symbols)))
            numbered.append(known[kind])
        frame = Frame(stages, numbered, trace.job.options)
        return _Outline(frame, sizes_of(stages), setups, constants, computed_nodes)

    def _setup(self, stage: Stage, stencil: Stencil[Stage]) -> _Setup:
        """Reuses an earlier recording's setup, if the stages differ only in their Symbols."""
        if not isinstance(stage.function, ReplaysSetup):
            return _Setup(stencil, False)
        blanks = [type(x.value)(_BLANK + i) for i, x in enumerate(stencil.symbols)]
        steady = (x.value if set(x.others) == {x.value} else None for x in stencil.symbols)
        key = _kind(stencil.fill(blanks)), *steady
        return self._setups.get(key, lambda: _Setup(stencil, True))
