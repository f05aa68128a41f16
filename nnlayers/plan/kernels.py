"""Writes each generated function as a group of one kernel, over the buffers that it touches."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.extension import load_extension
from nnlayers.graph.generated import Generated
from nnlayers.graph.keys import Key
from nnlayers.graph.precision import is_narrow
from nnlayers.graph.spec import order_of
from nnlayers.ir.expression import (
    Expr,
    Kind,
    apply,
    argument,
    arguments_of,
    narrowed,
    substitute,
    with_operator,
)
from nnlayers.ir.kernel import Access, Axis, KernelIR, Position
from nnlayers.ir.reducers import parts_of, start_of
from nnlayers.plan.group import Group, Member, Use
from nnlayers.plan.stage import Buffer, Ref, Stage, read_counts, write_counts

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
        self._first_alike: dict[Hashable, Group] = {}

    def group(self, order: int, stage: Stage, function: Generated) -> Group:
        """Stages that differ only in where their operands lie are worked out once."""
        refs = stage.inputs + stage.outputs
        last = {ref.buffer: (i, ref.offset) for i, ref in enumerate(refs)}
        key = Key(function), *(self._facts(ref, *last[ref.buffer]) for ref in refs)
        first = self._first_alike.get(key)
        if first is None:
            group = self._first_alike[key] = self._new_group(order, stage, function)
        else:
            group = first.with_members([first.members[0].moved_to(order, stage)])
        (member,) = group.members
        is_known = not (member.reads or group.sealed or any(group.reduced))
        if is_known and group.real == function.context.wide_dtype:
            self._note_known(member)
        return group

    def _facts(self, ref: Ref, place: int, origin: int) -> Hashable:
        """`place` and `origin` are those of the stage's last operand in the same buffer."""
        buffer, constant = ref.buffer, id(self._constants.get(ref.buffer))
        first_count = ref.offset if buffer in self._counters else None
        where = ref.shape, ref.strides, place, ref.offset - origin
        return where, buffer.dtype, constant, first_count, self._reads[buffer] > 1

    def _new_group(self, order: int, stage: Stage, function: Generated) -> Group:
        refs = stage.inputs + stage.outputs
        kernel = function.kernel([ref.spec for ref in refs])

        def use(x: Access) -> Use:
            return Use(refs[x.array].buffer, x.strides, refs[x.array].offset + x.offset, x.guards)

        operands: list[Use | Position] = [*map(use, kernel.loads), *kernel.positions]
        writes = tuple(map(use, kernel.stores))
        known: dict[Expr, Expr] = {}
        for e in kernel.arguments:
            x = operands[e.payload]
            if isinstance(x, Use) and not x.guards:
                if x.buffer in self._counters:
                    operands[e.payload] = Position(x.strides, x.offset)
                elif x.buffer in self._constants:
                    known[e] = self._constants[x.buffer]
        results = substitute(_without_single_terms(kernel), known)
        results = self._repeatable(results, [x.buffer for x in writes], kernel)

        leaves = arguments_of(results)
        used = dict.fromkeys(operands[e.payload] for e in leaves)
        reads = tuple(x for x in used if isinstance(x, Use))
        positions = tuple(x for x in used if isinstance(x, Position))
        numbers = {x: i for i, x in enumerate(reads + positions)}
        results = substitute(
            results, {e: argument(numbers[operands[e.payload]], e.kind) for e in leaves}
        )
        member = Member(order, stage, results, reads, positions, writes)
        sealed = kernel.is_scan or bool(kernel.guards) or (kernel.is_contraction and len(reads) > 1)
        group = Group(kernel.shape, kernel.axes, kernel.real, (member,), sealed=sealed)
        group = group.collapsed(_natural_order(group, sealed and not kernel.is_scan))
        if Axis.REDUCE in group.axes:
            row = kernel.count(kernel.swept)
            parallel = row <= _LONGEST_SINGLE_ROW or kernel.size // row >= _ENOUGH_ROWS
            return replace(group, rowwise=group.reduced[-1] and parallel and not sealed)
        return group

    def _note_known(self, member: Member) -> None:
        for use, result in zip(member.writes, member.results, strict=True):
            if self._writes[use.buffer] > 1:
                continue
            if not member.positions:
                # What is also stored must equal its stored self.
                rounds = use.buffer in self._stored and is_narrow(use.buffer.dtype)
                self._constants[use.buffer] = (
                    narrowed(result, use.buffer.dtype) if rounds else result
                )
            elif result is argument(0, Kind.INT) and member.positions[0] == Position(use.strides):
                self._counters.add(use.buffer)

    def _repeatable(
        self, results: Sequence[Expr], buffers: Sequence[Buffer], kernel: KernelIR
    ) -> tuple[Expr, ...]:
        """`results` in a form that gives the same bits in whichever kernel it lands."""
        if all(buffer.dtype.name == "bfloat16" for buffer in buffers) and kernel.real.itemsize == 4:
            results = with_operator(results, "tanh", "coarse_tanh")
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


def _natural_order(group: Group, by_output: bool) -> Sequence[int]:
    """The axes as the largest operand has them, or as the output does, with the rest after them."""
    (member,) = group.members
    if by_output:
        return order_of(member.writes[0].strides)
    spanning = (
        use.strides
        for use in (member.writes[0], *member.reads)
        if all(step or n == 1 for n, step in zip(group.shape, use.strides, strict=True))
    )
    return next(map(order_of, spanning), range(len(group.shape)))
