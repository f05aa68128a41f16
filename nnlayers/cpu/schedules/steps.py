"""A recurrence as C. A task owns whole tiles, and vectorises each step along one loop."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nnlayers.cpu.schedules.base import C
from nnlayers.ir.emit import C_TYPES, Names
from nnlayers.ir.emit_steps import Loop, Reduction, StepWriter, Term
from nnlayers.ir.expression import node, walk
from nnlayers.ir.sizes import may_leave_rest, varies

_LONGEST_RUN = 256
#: How many running totals share a reduction that lies along the lanes.
_FOLDED = 16


class CpuSteps(StepWriter):
    language = C

    def source(self) -> str:
        """The task `run`. Its arrays are the inputs, the outputs and any scratch."""
        pointers = self.pointers()
        self.line('#include "scalar.h"')
        with self.block("TASK(run)"):
            self.line("typedef long Index; typedef unsigned long Count;")
            self.line(*(f"{kind}{name} = arrays[{k}];" for k, (kind, name) in enumerate(pointers)))
            if size := self.saved_size:
                self.line(f"real *saved = (real *)arrays[{len(pointers)}] + thread * {size};")
            with self.block(f"FOR_SHARE(tile, (Index){self.stream.tiles})"):
                self.write_tile()
        return "\n".join([*self.lines, ""])

    @contextmanager
    def each(self, count: int) -> Iterator[None]:
        with self.block(Loop.whole("at", count).head):
            yield

    def reduce(self, reduction: Reduction) -> None:
        def cost(loop: Loop) -> tuple[bool, int]:
            return loop.most < 4, sum(term.strided(loop) for term in reduction.terms)

        lanes = min(reversed(reduction.loops), key=cost, default=Loop.whole("only", 1))
        width = _LONGEST_RUN if varies(lanes.most) else min(lanes.most, _LONGEST_RUN)
        with (
            self.inside([loop for loop in reduction.loops if loop is not lanes]),
            self._runs(lanes, width, "lane") as run,
        ):
            self.line(f"{C_TYPES[reduction.kind]} totals[{width}];")
            with self.block(run):
                self.line(f"totals[lane] = {reduction.identity};")
            for term in reduction.terms:
                long = [loop for loop in term.loops if loop.most >= _FOLDED // 2]
                best = min(reversed(long), key=term.strided, default=None)
                if best is None or (lanes.most >= 4 and term.strided(best) >= term.strided(lanes)):
                    with self.inside(term.loops):
                        self._take_in(reduction, term, lanes, run, "totals", "lane")
                    continue
                with self.block(run.removeprefix("INDEPENDENT ")):
                    self.line(f"const Index {lanes.name} = first_lane + lane;")
                    self._fold(reduction, term, best)
            with self.block(run):
                self.line(f"const Index {lanes.name} = first_lane + lane;")
                self.line(reduction.store("totals[lane]"))

    @contextmanager
    def _runs(self, loop: Loop, width: int, lane: str) -> Iterator[str]:
        """Cuts `loop` into runs that start at `first_<lane>`, and gives the head of one's loop."""
        first, end = f"first_{lane}", f"{loop.start} + {loop.length}"
        even = loop.length == str(loop.most) and not may_leave_rest(loop.most, width)
        count = width if even else f"min({width}, {end} - {first})"
        with self.block(f"for (Index {first} = {loop.start}; {first} < {end}; {first} += {width})"):
            self.line(f"const Index {lane}_count = {count};")
            yield f"INDEPENDENT ROLLED for (Index {lane} = 0; {lane} < {lane}_count; {lane}++)"

    def _take_in(
        self, reduction: Reduction, term: Term, loop: Loop, run: str, totals: str, lane: str
    ) -> None:
        """Merge one run of a term into `totals`. What all lanes share is computed before them."""
        value, leaves, moving = self.value(term, loop)
        varying, known = set(moving), Names()
        for e in walk([value]):
            if not varying.isdisjoint(e.args):
                varying.add(e)
        self.compute((e for e in walk([value]) if e not in varying), leaves, known)
        with self.block(run):
            self.line(f"const Index {loop.name} = first_{lane} + {lane};")
            assignment, total = reduction.merging(f"{totals}[{lane}]", value)
            self.assign([assignment], leaves | total, known)

    def _fold(self, reduction: Reduction, term: Term, loop: Loop) -> None:
        """Reduce a term for one point, with the lanes along its own `loop`."""
        self.line(f"{C_TYPES[reduction.kind]} parts[{_FOLDED}];")
        self.line(
            f"for (int part = 0; part < {_FOLDED}; part++) parts[part] = {reduction.identity};"
        )
        with (
            self.inside([other for other in term.loops if other is not loop]),
            self._runs(loop, _FOLDED, "part") as run,
        ):
            self._take_in(reduction, term, loop, run, "parts", "part")
        other = node("other", (), reduction.kind)
        for level in range(1, _FOLDED.bit_length()):
            half = _FOLDED >> level
            with self.block(f"for (int part = 0; part < {half}; part++)"):
                assignment, total = reduction.merging("parts[part]", other)
                self.assign([assignment], total | {other: f"parts[part + {half}]"}, {})
        assignment, total = reduction.merging("totals[lane]", other)
        self.assign([assignment], total | {other: "parts[0]"}, {})
