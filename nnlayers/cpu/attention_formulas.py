"""Attention's formulas as the C functions that its kernels call for each tile of scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from nnlayers.attention.formula import INCOMING, VALUE, Weighting
from nnlayers.attention.primitive import scores_shape
from nnlayers.attention.visibility import Visibility, bounds_within, visibility_of
from nnlayers.cpu.kernel import c_type
from nnlayers.cpu.schedules.base import C
from nnlayers.graph.function import Specs
from nnlayers.ir.emit import C_TYPES, Assignment, Names, Writer, literal
from nnlayers.ir.expression import Expr, Kind, constant, node, walk
from nnlayers.ir.intervals import Interval, in_32_bits

_TILE = "const struct panel *panel, long first_key, long keys"
_ZERO = constant(0.0)


class Formulas(Writer):
    """With `trained`, they are for the gradient, which makes those operands' too."""

    def __init__(
        self, weighting: Weighting, inputs: Specs, lanes: int, trained: Sequence[int] | None
    ) -> None:
        super().__init__()
        self._weighting, (*leading, queries, keys) = weighting, scores_shape(inputs)
        self._operands = dict(zip(weighting.operands, enumerate(inputs[3:]), strict=False))
        # Lanes past the last query compute too.
        sizes = zip(weighting.indices, (*leading, queries + lanes, keys), strict=True)
        self._ranges = {e: Interval(constant(0), constant(n - 1)) for e, n in sizes}
        self._real = inputs[0].dtype
        self._numbers: dict[Expr, int] = {}
        score, weight = weighting.values
        self.constants: dict[str, object] = {"WEIGHS": weight is not VALUE}
        #: How many arrays of a panel's scores the kernel needs.
        self.buffers = 1

        self.line('#include "attention.h"')
        self._write_visibility(visibility_of(weighting, trained or ()))
        self._write_map("score", {"to": score})
        if trained is None:
            self._write_map("weigh", {"to": weight})
        else:
            self._write_gradients([weighting.operands[i] for i in trained])
        self.constants["BUFFERS"] = self.buffers

    @property
    def source(self) -> str:
        return "\n".join([*self.lines, ""])

    @property
    def numbers(self) -> list[Expr]:
        return list(self._numbers)

    def _write_gradients(self, trained: Sequence[Expr]) -> None:
        weighting = self._weighting
        before, after = ({"slopes": _or_zero(e)} for e in weighting.derivatives(VALUE))
        after |= {"to": weighting.values[1]} if self.constants["WEIGHS"] else {}
        pairs = [weighting.derivatives(leaf) for leaf in trained]
        terms = [
            {i: e for i, x in enumerate(pairs) if (e := x[stage]) is not None} for stage in (0, 1)
        ]
        self._by_key = [self._operands[leaf][1].shape[-1] > 1 for leaf in trained]
        self._write_map("back_through_score", before, terms[0])
        self._write_map("back_through_weight", after, terms[1])
        keeps_products = any(e is VALUE for e in walk([*before.values(), *terms[0].values()]))
        self.buffers = 2 + keeps_products + ("to" in after)
        self.constants["KEEPS_PRODUCTS"] = keeps_products

    def _write_map(
        self, name: str, results: Mapping[str, Expr], terms: Mapping[int, Expr] = {}
    ) -> None:
        """VALUE is in `from`, and INCOMING in `slopes`. `terms` add to the operands' gradients."""
        here = "[row * PANEL + lane]"
        with self.block(f"INLINE void {name}({_TILE}, const real *from, real *slopes, real *to)"):
            roots = in_32_bits([*results.values(), *terms.values()], self._ranges)
            known, leaves = self._declare(roots), self._leaves()
            leaves |= {VALUE: f"from{here}", INCOMING: f"slopes{here}"} | self._stage(roots)
            targets = [f"{target}{here} = {{}};" for target in results]
            for i in terms:
                by_key = self._by_key[i]
                self.line(
                    f"real terms{i}" + ("[KEY_BLOCK * PANEL];" if by_key else "[PANEL] = {0};")
                )
                targets.append(f"terms{i}" + (f"{here} = {{}};" if by_key else "[lane] += {};"))
            with self.block("for (long row = 0; row < keys; row++)"):
                same = [e for e in walk(roots) if e in self._operands and not self._by_query(e)]
                self.compute(same, leaves, known)
                with self.block("FOR_LANES(lane)"):
                    self.assign(list(map(Assignment, targets, roots)), leaves, known)
            for i in terms:
                keys = "first_key, keys" if self._by_key[i] else "0, 1"
                self.line(f"add_terms(panel, DOPERAND + {i}, {keys}, terms{i});")

    def _write_visibility(self, visibility: Visibility | None) -> None:
        visible = visibility.visible if visibility else constant(True)
        least_peak = literal(visibility.least_peak if visibility else 0, Kind.FLOAT)
        self.constants |= {"SKIPS": visibility is not None, "LEAST_PEAK": least_peak}
        *leading, query, key = self._weighting.indices
        ends = {
            query: ("panel->first", "panel->first + panel->count - 1"),
            key: ("first_key", "first_key + keys - 1"),
        }
        named = {text: node("end", (), Kind.INT, text) for pair in ends.values() for text in pair}
        ranges = {e: Interval(named[low], named[high]) for e, (low, high) in ends.items()}
        per_head = [e for e, (_, x) in self._operands.items() if x.shape[-2:] == (1, 1)]
        with self.block(f"INLINE bool may_be_visible({_TILE})"):
            bound = bounds_within(visible, ranges, leading + per_head).high
            leaves = self._leaves() | {e: text for text, e in named.items()}
            self.assign([Assignment("return {};", bound)], leaves, self._declare([bound]))
        with self.block(f"INLINE bool is_visible({_TILE})"):
            (visible,) = in_32_bits([visible], self._ranges)
            by_query = any(e is query or self._by_query(e) for e in walk([visible]))
            known, count = self._declare([visible]), "panel->count" if by_query else 1
            self.line("int seen = 0;")
            with (
                self.block(f"for (int lane = {count} - 1; lane >= 0 && !seen; lane--)"),
                self.block("for (long row = 0; row < keys; row++)"),
            ):
                leaves = self._leaves()
                self.assign([Assignment("seen |= {};", visible)], leaves, known)
            self.line("return seen;")

    def _by_query(self, e: Expr) -> bool:
        return e in self._operands and self._operands[e][1].shape[-2] > 1

    def _declare(self, roots: Sequence[Expr]) -> Names:
        """Declare the launch arguments that `roots` use, and return their names."""
        self.line("const long *numbers = panel->sizes->numbers;")
        known: Names = {}
        for e in walk(roots):
            if e.op == "number":
                position = self._numbers.setdefault(e, len(self._numbers))
                self.compute([e], {e: C.number.format(C_TYPES[e.kind], position)}, known)
        return known

    def _leaves(self) -> Names:
        """The text of each index and operand at `row` and `lane`."""
        *leading, _, _ = indices = self._weighting.indices
        texts = [f"panel->head[{axis}]" for axis in range(len(leading))]
        leaves = dict(zip(indices, [*texts, "panel->first + lane", "first_key + row"], strict=True))
        return leaves | {e: self._element(e, "lane") for e in self._operands}

    def _element(self, e: Expr, lane: str) -> str:
        position, x = self._operands[e]
        lane = lane if self._by_query(e) else "0"
        key = "first_key + row" if x.shape[-1] > 1 else "0"
        element = f"ELEMENT({c_type(x.dtype)}, {position}, {lane}, {key})"
        return f"({C_TYPES[e.kind]}){C.reads.get(x.dtype.name, '{}').format(element)}"

    def _stage(self, roots: Sequence[Expr]) -> Names:
        """Copy the operands that move with the query, so that they lie along the lanes."""
        names = {}
        for e in filter(self._by_query, walk(roots)):
            position, x = self._operands[e]
            by_key = x.shape[-1] > 1
            is_short = e.kind is not Kind.FLOAT and np.can_cast(x.dtype, np.int32)
            ctype = "int" if is_short else C_TYPES[e.kind]
            names[e] = f"staged{position}[{'row' if by_key else 0}][lane]"
            self.line(f"{ctype} staged{position}[{'KEY_BLOCK' if by_key else 1}][PANEL];")
            if by_key and x.dtype == self._real and x.strides[-1] == 1:
                self.line(f"stage_reals(panel, {position}, first_key, keys, *staged{position});")
                continue
            rows = f"for (long row = 0; row < {'keys' if by_key else 1}; row++)"
            with self.block(f"for (long lane = 0; lane < PANEL; lane++) {rows}"):
                self.line(f"{names[e]} = {self._element(e, 'min(lane, panel->count - 1)')};")
        return names


def _or_zero(e: Expr | None) -> Expr:
    return _ZERO if e is None else e
