"""Writes each generated function as a group of one kernel, over the buffers that it touches."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence

from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.extension import load_extension
from nnlayers.graph.generated import Generated
from nnlayers.graph.keys import Key
from nnlayers.graph.precision import is_narrow
from nnlayers.graph.spec import order_of
from nnlayers.ir.coarse import coarsened
from nnlayers.ir.expression import (
    Expr,
    Kind,
    Trees,
    apply,
    argument,
    arguments_of,
    narrowed,
    substitute,
)
from nnlayers.ir.kernel import Access, Axis, KernelIR, Position
from nnlayers.ir.reducers import parts_of, start_of
from nnlayers.plan.domain import collapse
from nnlayers.plan.group import Group
from nnlayers.plan.pattern import Member, Pattern, interned
from nnlayers.plan.stage import Buffer, Stage, read_counts, write_counts

# A row that is swept twice cannot be split, so rows must be short or many.
_LONGEST_SINGLE_ROW = 16384
_ENOUGH_ROWS = 128


def as_groups(stages: Sequence[Stage]) -> list[Group | None]:
    """None stands for a stage that has a kernel of its own. Constants and indices are folded in."""
    grouper = _Grouper(stages)
    return [
        grouper.group(order, stage, stage.function)
        if isinstance(stage.function, Generated)
        and load_extension(stage.extension).generates_kernels
        else None
        for order, stage in enumerate(stages)
    ]


def stored_values(stages: Sequence[Stage], loaded: Iterable[Buffer]) -> set[Buffer]:
    """The buffers whose values reach memory: `loaded`, the user's, and those that they copy."""
    stored = set(loaded)
    for stage in reversed(stages):
        stored.update(ref.buffer for ref in stage.outputs if ref.buffer.slot is not None)
        if _is_copy(stage) and stage.outputs[0].buffer in stored:
            stored.add(stage.inputs[0].buffer)
    return stored


def _is_copy(stage: Stage) -> bool:
    function, refs = stage.function, stage.inputs + stage.outputs
    if not isinstance(function, Elementwise) or len(refs) != 2:
        return False
    return function.results[0].op == "argument" and refs[0].buffer.dtype == refs[1].buffer.dtype


class _Grouper:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self._reads = read_counts(stages)
        self._writes = write_counts(stages)
        own_kernels = (s for s in stages if not isinstance(s.function, Generated))
        self._stored = stored_values(stages, (r.buffer for s in own_kernels for r in s.inputs))
        #: Buffers that hold one known value, and those that hold 0, 1, 2, ...
        self._constants: dict[Buffer, Expr] = {}
        self._counters: set[Buffer] = set()
        self._key_of = functools.cache(Key)
        self._patterns: dict[Hashable, Pattern] = {}

    def group(self, order: int, stage: Stage, function: Generated) -> Group:
        """Stages that differ only in where their operands lie are worked out once."""
        refs = stage.inputs + stage.outputs
        starts = {ref.buffer: ref.offset for ref in refs}
        buffers = list(starts)
        facts = [
            (
                (buffers.index(buffer), buffer.dtype, shape, strides, offset - starts[buffer]),
                id(self._constants.get(buffer)),
                offset if buffer in self._counters else None,
                self._reads[buffer] > 1,
            )
            for buffer, shape, strides, offset in refs
        ]
        key = self._key_of(function), *facts
        pattern = self._patterns.get(key)
        if pattern is None:
            pattern = self._patterns[key] = self._new_pattern(stage, function, starts)
        group = Group(pattern, buffers, list(starts.values()), [stage], [order])
        is_known = not (pattern.reads or pattern.sealed or any(pattern.reduced))
        if is_known and pattern.real == function.context.wide_dtype:
            self._note_known(pattern.members[0], group.written)
        return group

    def _new_pattern(self, stage: Stage, function: Generated, starts: dict[Buffer, int]) -> Pattern:
        refs, buffers = stage.inputs + stage.outputs, list(starts)
        kernel = function.kernel([ref.spec for ref in refs])

        def access(x: Access) -> Access:
            buffer = refs[x.array].buffer
            offset = refs[x.array].offset + x.offset - starts[buffer]
            return Access(buffers.index(buffer), buffer.dtype, x.strides, offset, x.guards)

        operands: list[Access | Position] = [*map(access, kernel.loads), *kernel.positions]
        writes = tuple(map(access, kernel.stores))
        known: dict[Expr, Expr] = {}
        for e in kernel.arguments:
            x = operands[e.payload]
            if isinstance(x, Access) and not x.guards:
                if (buffer := buffers[x.array]) in self._counters:
                    operands[e.payload] = Position(x.strides, starts[buffer] + x.offset)
                elif buffer in self._constants:
                    known[e] = self._constants[buffer]
        results = substitute(_without_single_terms(kernel), known)
        results = self._repeatable(results, [buffers[x.array] for x in writes], kernel)

        leaves = arguments_of(results)
        used = dict.fromkeys(operands[e.payload] for e in leaves)
        reads = tuple(x for x in used if isinstance(x, Access))
        positions = tuple(x for x in used if isinstance(x, Position))
        numbers = {x: i for i, x in enumerate(reads + positions)}
        results = substitute(
            results, {e: argument(numbers[operands[e.payload]], e.kind) for e in leaves}
        )
        return _collapsed(kernel, Member(Trees(results), reads, positions, writes))

    def _note_known(self, member: Member, buffers: Sequence[Buffer]) -> None:
        for buffer, x, result in zip(buffers, member.writes, member.results, strict=True):
            if self._writes[buffer] > 1:
                continue
            if not member.positions:
                # What is also stored must equal its stored self.
                rounds = buffer in self._stored and is_narrow(buffer.dtype)
                self._constants[buffer] = narrowed(result, buffer.dtype) if rounds else result
            elif result is argument(0, Kind.INT) and member.positions[0] == Position(x.strides):
                self._counters.add(buffer)

    def _repeatable(
        self, results: Sequence[Expr], buffers: Sequence[Buffer], kernel: KernelIR
    ) -> tuple[Expr, ...]:
        """`results` in a form that gives the same bits in whichever kernel it lands."""
        if kernel.real.itemsize == 4 and any(is_narrow(x.dtype) for x in kernel.accesses):
            results = coarsened(results, all(x.dtype.name == "bfloat16" for x in buffers))
        return tuple(
            apply("rounded_mul", *e.args)
            if e.op == "mul" and e.kind is Kind.FLOAT and self._reads[buffer] > 1
            else e
            for e, buffer in zip(results, buffers, strict=True)
        )


def _without_single_terms(kernel: KernelIR) -> tuple[Expr, ...]:
    """The results, with no reduction if there is just one term."""
    if not kernel.reductions or kernel.count(kernel.swept) > 1:
        return kernel.results
    states = {e: e.payload.add(start_of(e), e.args) for e in kernel.reductions}
    pairs = (pair for e, state in states.items() for pair in zip(parts_of(e), state, strict=True))
    return substitute(kernel.results, dict(pairs))


def _collapsed(kernel: KernelIR, member: Member) -> Pattern:
    """`member` on as few of the kernel's axes as it allows, in its largest operand's order."""
    sealed = kernel.is_scan or bool(kernel.guards)
    sealed = sealed or (kernel.is_contraction and len(member.reads) > 1)
    spanning = (
        order_of(x.strides)
        for x in (member.writes[0], *member.reads)
        if all(step or n == 1 for n, step in zip(kernel.shape, x.strides, strict=True))
    )
    order = next(spanning, range(len(kernel.shape)))
    if sealed and not kernel.is_scan:  # A contraction's swept axes follow its output's.
        order = order_of(member.writes[0].strides)
    operands = member.reads + member.positions + member.writes
    mapping = collapse(kernel.shape, order, operands, kernel.axes)
    axes, row = mapping.kinds(kernel.axes), kernel.count(kernel.swept)
    rowwise = axes[-1:] == (Axis.REDUCE,) and not sealed
    rowwise = rowwise and (row <= _LONGEST_SINGLE_ROW or kernel.size // row >= _ENOUGH_ROWS)
    members = (member.mapped(mapping),)
    return interned(Pattern, mapping.shape, axes, kernel.real, members, rowwise, sealed)
