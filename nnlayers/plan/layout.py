"""Gives every value a buffer and strides. Views become strides, and mismatches become copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

from nnlayers.graph.elementwise import Elementwise, copier
from nnlayers.graph.extension import load_extension
from nnlayers.graph.function import Specs
from nnlayers.graph.generated import Generated
from nnlayers.graph.spec import Order, dense_strides, order_of
from nnlayers.graph.views import Assemble, Reshape, View, region_strides
from nnlayers.ir.expression import kind_of, number
from nnlayers.plan.choose import generating_extension
from nnlayers.plan.ops import Graph, Op, Origin, Phase, Value
from nnlayers.plan.stage import Buffer, Ref, Stage

_VECTOR_BYTES = 16


class Layouts(NamedTuple):
    """The axis order of each array. None takes an input as it lies, whatever its strides."""

    inputs: Sequence[Order | None]
    outputs: Sequence[Order]


@runtime_checkable
class ChoosesLayouts(Protocol):
    """A Function that wants its arrays in another order than C's."""

    def layouts(self, inputs: Specs) -> Layouts:
        """The layouts that `forward` needs, given how the inputs lie now."""


def _layouts_for(op: Op, inputs: Specs) -> Layouts:
    if isinstance(op.function, ChoosesLayouts):
        return op.function.layouts(inputs)
    return Layouts(*([tuple(range(len(v.shape))) for v in vs] for vs in (op.inputs, op.outputs)))


def lay_out(graph: Graph, split: bool) -> list[Stage]:
    return _Layout(graph, split).stages


def copy_stage(beside: Op | Stage, source: Ref, target: Ref, origins: tuple[Origin, ...]) -> Stage:
    """A copy that runs where and when `beside` does."""
    function = copier(source.buffer.dtype, source.buffer.dtype)
    function.context = beside.function.context
    extension = generating_extension(load_extension(beside.extension).chain)
    return Stage(function, extension, (source,), (target,), beside.phase, origins)


class _Layout:
    def __init__(self, graph: Graph, split: bool) -> None:
        self.stages: list[Stage] = []
        self._refs: dict[Value, Ref] = {}
        self._copies: dict[tuple[Ref, Order, str], Ref] = {}
        for value, slot in graph.loads.items():
            buffer = Buffer(math.prod(value.shape), value.dtype, None, slot, loaded=True)
            self._refs[value] = Ref(buffer, value.shape, dense_strides(value.shape))
        self._slots = _direct_stores(graph, split)

        for phase in Phase:
            for op in graph.ops:
                if op.phase is phase:
                    self._place(op)
            for slot, copy in graph.stores:
                if copy.phase is phase:
                    self._store(slot, copy)

    def _emit(self, op: Op, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        if op.must_run or any(math.prod(ref.shape) for ref in outputs):
            refs = tuple(inputs), tuple(outputs)
            self.stages.append(Stage(op.function, op.extension, *refs, op.phase, (op.origin,)))

    def _emit_copy(self, op: Op, source: Ref, target: Ref) -> None:
        if math.prod(target.shape):
            self.stages.append(copy_stage(op, source, target, (op.origin,)))

    def _fresh(self, op: Op, value: Value, order: Order | None, slot: int | None = None) -> Ref:
        memory = load_extension(op.extension).memory(op.function.context)
        buffer = Buffer(math.prod(value.shape), value.dtype, memory, slot)
        return Ref(buffer, value.shape, dense_strides(value.shape, order))

    def _output(self, op: Op, value: Value, order: Order | None) -> Ref:
        ref = self._refs[value] = self._fresh(op, value, order)
        if value in self._slots and ref.spec.has_order():
            ref.buffer.slot = self._slots[value]
        return ref

    def _in_order(self, op: Op, ref: Ref, order: Order | None) -> Ref:
        if order is None:
            return ref
        if ref.spec.has_order(order) and ref.alignment >= _VECTOR_BYTES:
            return ref._replace(strides=dense_strides(ref.shape, order))
        key = (ref, order, generating_extension(load_extension(op.extension).chain))
        if key not in self._copies:
            self._copies[key] = self._fresh(op, Value(ref.shape, ref.buffer.dtype), order)
            self._emit_copy(op, ref, self._copies[key])
        return self._copies[key]

    def _store(self, slot: int, copy: Op) -> None:
        source = self._refs[copy.inputs[0]]
        in_place = source.buffer.slot == slot and source.size == source.buffer.size
        if not (in_place and source.spec.has_order() and not source.buffer.loaded):
            self._emit(copy, [source], [self._fresh(copy, copy.inputs[0], None, slot)])

    def _place(self, op: Op) -> None:
        function, inputs = op.function, [self._refs[x] for x in op.inputs]
        if isinstance(function, View):
            self._place_view(op, function, inputs[0])
        elif isinstance(function, Assemble):
            self._place_pieces(op, function, inputs)
        elif isinstance(function, Generated) and not issubclass(type(function), ChoosesLayouts):
            stored = any(y in self._slots for y in op.outputs)
            order = None if stored else _prevailing_order(inputs, len(op.outputs[0].shape))
            self._emit(op, inputs, [self._output(op, y, order) for y in op.outputs])
        else:
            layouts = _layouts_for(op, tuple(ref.spec for ref in inputs))
            pairs = zip(inputs, layouts.inputs, strict=True)
            inputs = [self._in_order(op, ref, order) for ref, order in pairs]
            outputs = zip(op.outputs, layouts.outputs, strict=True)
            self._emit(op, inputs, [self._output(op, y, order) for y, order in outputs])

    def _place_view(self, op: Op, view: View, x: Ref) -> None:
        (y,) = op.outputs
        if 0 in y.shape:
            self._refs[y] = self._fresh(op, y, None)
            return
        found = view.restride(x.spec)
        if found is None:
            x = self._in_order(op, x, tuple(range(len(x.shape))))
            found = view.restride(x.spec)
            assert found is not None
        self._refs[y] = Ref(x.buffer, y.shape, found[0], x.offset + found[1])

    def _place_pieces(self, op: Op, assemble: Assemble, pieces: Sequence[Ref]) -> None:
        (y,) = op.outputs
        order = assemble.order or _prevailing_order(pieces, len(y.shape))
        order = None if y in self._slots else order
        whole = self._output(op, y, order)
        if sum(math.prod(piece.shape) for piece in pieces) < whole.buffer.size:
            fill = Elementwise([number(assemble.fill, kind_of(y.dtype))], "Fill", dtype=y.dtype)
            fill.context = assemble.context
            self._emit(replace(op, function=fill), [], [whole])
        for piece, region in zip(pieces, assemble.regions, strict=True):
            window = Ref(whole.buffer, piece.shape, *region_strides(region, whole.strides))
            self._emit_copy(op, piece, window)


def _prevailing_order(inputs: Sequence[Ref], ndim: int) -> Order | None:
    """The order of the largest input that spans every axis. On a tie, C order loses."""
    if ndim < 2:
        return None
    whole = [ref for ref in inputs if len(ref.shape) == ndim and ref.size == math.prod(ref.shape)]
    if not whole or max(ref.size for ref in whole) < max(ref.size for ref in inputs):
        return None
    orders = {ref: [axis for axis in order_of(ref.strides) if ref.shape[axis] > 1] for ref in whole}
    ref = max(whole, key=lambda ref: (ref.size, orders[ref] != sorted(orders[ref])))
    longer = iter(orders[ref])  # Axes of size 1 say nothing, so they keep their places.
    return tuple(next(longer) if n > 1 else axis for axis, n in enumerate(ref.shape))


def _direct_stores(graph: Graph, split: bool) -> dict[Value, int]:
    """The values that their op can write straight into the user's storage."""
    producers = {y: op for op in graph.ops for y in op.outputs}
    slots: dict[Value, int] = {}
    for slot, copy in graph.stores:
        # Between the halves of a split plan, another plan may overwrite that storage.
        if split and copy.phase is Phase.FORWARD:
            continue
        value = copy.inputs[0]
        while value in producers and isinstance(producers[value].function, Reshape):
            value = producers[value].inputs[0]
        if value in producers and producers[value].phase is copy.phase:
            slots.setdefault(value, slot)
    return slots
