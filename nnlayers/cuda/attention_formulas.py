"""Attention's formulas as the struct `Formulas`, whose methods its kernels call for each score."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nnlayers.attention.formula import INCOMING, VALUE, Weighting
from nnlayers.attention.primitive import scores_shape
from nnlayers.attention.visibility import bounds_within, visibility_of
from nnlayers.cuda.kernel import C_NAMES
from nnlayers.cuda.random_masks import is_random_mask
from nnlayers.cuda.schedules.base import CUDA
from nnlayers.graph.function import Specs
from nnlayers.ir.emit import C_TYPES, Names, Writer
from nnlayers.ir.expression import (
    Expr,
    Kind,
    apply,
    arguments_of,
    constant,
    is_constant,
    node,
    substitute,
    walk,
)
from nnlayers.ir.intervals import Interval, in_32_bits
from nnlayers.ir.symbols import upper_bound

_ONE = constant(1.0)
_DRAWN = node("drawn", (), Kind.BOOL)
#: The formulas also run where a tile sticks out past the last query or key, by less than this.
_OVERHANG = 256


class Formulas(Writer):
    """`trained` is the position of the operand whose gradient is wanted, if any is."""

    def __init__(self, weighting: Weighting, inputs: Specs, trained: int | None) -> None:
        super().__init__()
        self._weighting, (*leading, queries, keys) = weighting, scores_shape(inputs)
        self._operands = dict(zip(weighting.operands, enumerate(inputs[3:]), strict=False))
        sizes = (*leading, queries + _OVERHANG, keys + _OVERHANG)
        self._ranges = {
            e: Interval(constant(0), constant(upper_bound(n) - 1))
            for e, n in zip(weighting.indices, sizes, strict=True)
        }
        self._numbers: dict[Expr, int] = {}
        mask = dropout_mask(weighting)
        self._kept = {} if mask is None else {mask: _DRAWN}
        self.visibility = visibility_of(weighting, () if trained is None else [trained])
        self._visible = self.visibility.visible if self.visibility else constant(True)
        maps = self._maps(trained)
        factors = self._take_factors(maps, inputs[0].dtype == np.float16)
        used = set(walk(maps.values()))
        known = self.visibility.implied() if self.visibility else {}
        #: The conditions that have one value all over a clear tile, with that value.
        self._masks = {e: truth for e, truth in known.items() if e in used}

        with self.block("struct Formulas", end=";"):
            self._write_members()
            for name, formula in maps.items():
                self._write_map(name, formula)
            for name, factor in factors.items():
                with self.block(f"__device__ real {name}_factor() const"):
                    self._write_return([factor])
            with self.block("__device__ RandomMask dropout(Place at) const"):
                self.line("constexpr bool IS_CLEAR = false;")
                self._write_return([] if mask is None else [*mask.args[0].args, mask.args[1]])
            self._write_sights()

    @property
    def source(self) -> str:
        return "\n".join([*self.lines, ""])

    @property
    def numbers(self) -> list[Expr]:
        return list(self._numbers)

    @property
    def constants(self) -> dict[str, bool]:
        by_query, by_key = self._looks
        weight = substitute(self._weighting.values[1:], self._kept)
        hiding = arguments_of([self._visible])
        return {
            "DROPS": bool(self._kept),
            "HAS_MASKS": bool(self._masks),
            "HIDES_BY_INDEX": not set(self._weighting.indices[-2:]).isdisjoint(hiding),
            "LOOKS_BY_QUERY": by_query,
            "LOOKS_BY_KEY": by_key,
            "WEIGHS_BY_PLACE": any(e is not VALUE for e in arguments_of(weight)),
        }

    @property
    def _looks(self) -> list[bool]:
        """Whether the arrays that hide keys vary along the queries, and along the keys."""
        masks = [self._operands[e][1] for e in walk([self._visible]) if e in self._operands]
        return [any(x.shape[axis] > 1 for x in masks) for axis in (-2, -1)]

    def _maps(self, trained: int | None) -> dict[str, Expr]:
        weighting = self._weighting
        terms: Sequence[Expr | None] = (None, None)
        if trained is not None:
            terms = weighting.derivatives(weighting.operands[trained])
        names = "score weigh back_through_score back_through_weight term_in_score term_in_weight"
        trees = (*weighting.values, *weighting.derivatives(VALUE), *terms)
        return {
            name: constant(0.0) if e is None else _without_divisions(e)
            for name, e in zip(names.split(), trees, strict=True)
        }

    def _take_factors(self, maps: dict[str, Expr], is_half: bool) -> dict[str, Expr]:
        """The numbers that multiply a product's operand, and are cheaper on its result."""
        slope, factor = _factored(maps["back_through_weight"])
        maps["back_through_weight"] = slope * factor  # This merges with the subtraction after it.
        factors = dict.fromkeys(("weigh", "back_through_score"), _ONE)
        for name in () if is_half else factors:  # Without them, values might leave half's range.
            maps[name], factors[name] = _factored(maps[name])
        return factors

    def _write_members(self) -> None:
        """An operand that is the same for all of a head's scores is read once."""
        self.line("const Problem& problem;", "const Head head;")
        starts = ["problem(problem)", "head(head)"]
        for e, (i, x) in self._operands.items():
            element, is_single = C_NAMES[x.dtype], x.shape[-2:] == (1, 1)
            self.line(f"const {C_TYPES[e.kind] if is_single else element + '*'} x{i};")
            start = "*" * is_single + f"problem.arrays[OPERAND + {i}].of<{element}>(head)"
            # Philox's round keys then stay out of the threads' own registers.
            is_key = is_single and x.dtype == np.int64
            starts.append(f"x{i}(uniform({start}))" if is_key else f"x{i}({start})")
        self.line("__device__ Formulas(const Problem& problem, const Head& head)")
        self.line(f"    : {', '.join(starts)} {{}}")

    def _write_map(self, name: str, formula: Expr) -> None:
        """VALUE is `value`, and INCOMING is `slope`."""
        self.line("template <bool IS_CLEAR>")
        with self.block(f"__device__ real {name}(Place at, real value, real slope = 0) const"):
            settled = {e: constant(truth) for e, truth in self._masks.items()}
            (clear,), (mixed,) = (substitute([formula], x | self._kept) for x in (settled, {}))
            if clear is not mixed:
                with self.block("if constexpr (IS_CLEAR)"):
                    self._write_return([clear])
            self._write_return([mixed])

    def _write_sights(self) -> None:
        """`bound` judges a tile by its corners alone. `look` also reads the masks at one place."""
        *leading, query, key = self._weighting.indices
        names, ranges = Names(), dict[Expr, Interval]()
        for e, field in ((query, "query"), (key, "key")):
            ends = [node("end", (), Kind.INT, f"{end}.{field}") for end in ("first", "last")]
            names |= {end: end.payload for end in ends}
            ranges[e] = Interval(*ends)
            self._ranges |= dict.fromkeys(ends, self._ranges[e])
        masked = constant(False)
        for e, truth in self._masks.items():
            masked |= ~e if truth else e
        per_head = [e for e, (_, x) in self._operands.items() if x.shape[-2:] == (1, 1)]
        looked = [e for e, looks in zip((query, key), self._looks, strict=True) if looks]
        for head, fixed in (
            ("bound(Place first, Place last)", per_head),
            ("look(Place at, Place first, Place last)", [*self._operands, *looked]),
        ):
            moving = {e: x for e, x in ranges.items() if e not in set(fixed)}
            bounds = (bounds_within(e, moving, leading + fixed) for e in (self._visible, masked))
            with self.block(f"__device__ Sight {head} const"):
                self.line("constexpr bool IS_CLEAR = true;")
                self._write_return([x.high for x in bounds], names)

    def _write_return(self, roots: Sequence[Expr], names: Mapping[Expr, str] = {}) -> None:
        roots, known = in_32_bits(roots, self._ranges), Names()
        self.compute(roots, self._leaves(walk(roots)) | dict(names), known)
        self.line(f"return {{{', '.join(known[e] for e in roots)}}};")

    def _leaves(self, nodes: Iterable[Expr]) -> Names:
        *leading, query, key = self._weighting.indices
        leaves = {e: f"head.at[{axis}]" for axis, e in enumerate(leading, 1)}
        leaves |= {query: "at.query", key: "at.key", _DRAWN: "at.drawn"}
        leaves |= {VALUE: "value", INCOMING: "slope"}
        for e in nodes:
            if e.op == "number":
                position = self._numbers.setdefault(e, len(self._numbers))
                leaves[e] = CUDA.number.format(C_TYPES[e.kind], position).replace("(", "(problem.")
            elif e in self._operands:
                leaves[e] = self._element(e)
        return leaves

    def _element(self, e: Expr) -> str:
        i, x = self._operands[e]
        terms = []
        for axis, index, stride in ((-2, "query", "line"), (-1, "key", "column")):
            if x.shape[axis] > 1:
                step = "" if x.strides[axis] == 1 else f" * problem.arrays[OPERAND + {i}].{stride}"
                terms.append(f"problem.inside<IS_CLEAR>(at).{index}{step}")
        return f"({C_TYPES[e.kind]})read_only(x{i} + {' + '.join(terms)})" if terms else f"x{i}"


def dropout_mask(weighting: Weighting) -> Expr | None:
    """The first random mask whose bits follow each other along the keys."""
    key = weighting.indices[-1]

    def is_fixed(e: Expr) -> bool:
        return {key, VALUE}.isdisjoint(walk([e]))

    def counts_keys(e: Expr) -> bool:
        pairs = (e.args, e.args[::-1]) if e.op == "add" else ()
        return e is key or any(is_fixed(a) and counts_keys(b) for a, b in pairs)

    for e in filter(is_random_mask, walk(weighting.values)):
        *counter, index = e.args[0].args
        if counts_keys(index) and all(x.op == "argument" and is_fixed(x) for x in counter):
            return e
    return None


def _without_divisions(root: Expr) -> Expr:
    """A score's division by a number becomes a product, which takes a tenth of the time."""
    new: dict[Expr, Expr] = {}
    for e in walk([root]):
        args = tuple(new[x] for x in e.args)
        new[e] = node(e.op, args, e.kind, e.payload) if args else e
        if e.op == "div" and not {VALUE, INCOMING}.isdisjoint(walk(args[:1])):
            new[e] = args[0] * (1 / args[1]) if _is_number(args[1]) else new[e]
    return new[root]


def _factored(e: Expr) -> tuple[Expr, Expr]:
    """A formula and a number whose product is `e`."""
    for x, number in (e.args, e.args[::-1]) if e.op == "mul" else ():
        if _is_number(number):
            rest, factor = _factored(x)
            return rest, factor * number
    for side in (1, 2) if e.op == "where" else ():
        if is_constant(e.args[3 - side], 0):
            rest, factor = _factored(e.args[side])
            return apply("where", *(rest if i == side else x for i, x in enumerate(e.args))), factor
    return e, _ONE


def _is_number(e: Expr) -> bool:
    return all(x.args or x.op in ("constant", "number") for x in walk([e]))
