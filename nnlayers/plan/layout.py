"""Gives every value a buffer and strides. Views become strides, and mismatches become copies."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

from nnlayers.graph.elementwise import Elementwise, copier
from nnlayers.graph.extension import load_extension
from nnlayers.graph.function import Specs
from nnlayers.graph.generated import Generated
from nnlayers.graph.spec import Order, Spec, dense_strides
from nnlayers.graph.views import Assemble, Region, Reshape, View, region_strides
from nnlayers.ir.expression import kind_of, number
from nnlayers.ir.spans import length
from nnlayers.plan.choose import generating_extension
from nnlayers.plan.domain import align
from nnlayers.plan.margins import margins
from nnlayers.plan.ops import Graph, Op, Origin, Phase, Value
from nnlayers.plan.orders import (
    commonest_order,
    order_for_reshape,
    prevailing_order,
    reduced_by_rows,
)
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


class WritesAnywhere:
    """A base for a Function whose kernel can write its outputs with other strides."""

    #: By their positions, the outputs that go straight to where they would have been copied.
    redirected: Mapping[int, Spec] = {}

    def can_write(self, output: Spec) -> bool:
        raise NotImplementedError

    def _identity(self) -> tuple[object, ...]:
        """A key takes a dict by its identity, which would tell equal stages apart."""
        state = vars(self) | {"redirected": tuple(self.redirected.items())}
        return (type(self), *state, *state.values())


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


class _Assembly(NamedTuple):
    """Pieces that fill all of `whole`."""

    whole: Ref
    pieces: Sequence[Ref]
    regions: Sequence[Region]
    phase: Phase


class _Layout:
    def __init__(self, graph: Graph, split: bool) -> None:
        self.stages: list[Stage] = []
        self._refs: dict[Value, Ref] = {}
        self._copies: dict[tuple[Ref, Order, str], Ref] = {}
        for value, slot in graph.loads.items():
            buffer = Buffer(math.prod(value.shape), value.dtype, None, slot, loaded=True)
            self._refs[value] = Ref(buffer, value.shape, dense_strides(value.shape))
        self._reads = Counter(x for op in graph.ops for x in op.inputs)
        self._reads.update(copy.inputs[0] for _, copy in graph.stores)
        #: For an assembled value, or a view that alone reads one: how its buffer was filled.
        self._assemblies: dict[Value, _Assembly] = {}
        self._slots = _direct_stores(graph, split)
        self._rows = reduced_by_rows(graph)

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
            stored, y = any(y in self._slots for y in op.outputs), op.outputs[0]
            order = None if stored else prevailing_order(inputs, len(y.shape), y in self._rows)
            self._emit(op, inputs, [self._output(op, y, order) for y in op.outputs])
        else:
            layouts = _layouts_for(op, tuple(ref.spec for ref in inputs))
            pairs = zip(inputs, layouts.inputs, strict=True)
            inputs = [self._in_order(op, ref, order) for ref, order in pairs]
            op, orders = self._storing_directly(op, layouts.outputs)
            outputs = zip(op.outputs, orders, strict=True)
            self._emit(op, inputs, [self._output(op, y, order) for y, order in outputs])

    def _storing_directly(self, op: Op, orders: Sequence[Order]) -> tuple[Op, list[Order | None]]:
        """A kernel that can write the user's arrays in C order does, which spares their copies."""
        function = op.function
        if not isinstance(function, WritesAnywhere):
            return op, list(orders)
        stored = {i: Spec(y.shape, y.dtype) for i, y in enumerate(op.outputs) if y in self._slots}
        direct = {i: y for i, y in stored.items() if function.can_write(y)}
        function = function._copy()
        function.redirected = direct
        orders_now = [None if i in direct else order for i, order in enumerate(orders)]
        return replace(op, function=function), orders_now

    def _place_view(self, op: Op, view: View, x: Ref) -> None:
        (y,) = op.outputs
        if 0 in y.shape:
            self._refs[y] = self._fresh(op, y, None)
            return
        found = view.restride(x.spec)
        if found is None:
            x = self._in_order(op, x, order_for_reshape(view, x.spec))
            found = view.restride(x.spec)
            assert found is not None
        self._refs[y] = Ref(x.buffer, y.shape, found[0], x.offset + found[1])
        if assembly := self._unshared_assembly(op.inputs[0]):
            self._assemblies[y] = assembly

    def _place_pieces(self, op: Op, assemble: Assemble, pieces: Sequence[Ref]) -> None:
        (y,) = op.outputs
        order = assemble.order or commonest_order(pieces)
        order = None if y in self._slots else order
        whole = self._output(op, y, order)
        if sum(math.prod(piece.shape) for piece in pieces) < whole.buffer.size:
            fill = Elementwise([number(assemble.fill, kind_of(y.dtype))], "Fill", dtype=y.dtype)
            fill.context = assemble.context
            unfilled = [_window(whole, region) for region in margins(whole, assemble.regions)]
            for window in unfilled or [whole]:
                self._emit(replace(op, function=fill), [], [window])
        else:
            self._assemblies[y] = _Assembly(whole, pieces, assemble.regions, op.phase)
        for x, piece, region in zip(op.inputs, pieces, assemble.regions, strict=True):
            window, inner = _window(whole, region), self._unshared_assembly(x)
            if inner and inner.phase is op.phase and (moved := _moved(inner.whole, piece, window)):
                # Its own pieces go straight to their last place, and nothing reads `piece`.
                for part, part_region in zip(inner.pieces, inner.regions, strict=True):
                    self._emit_copy(op, part, _window(moved, part_region))
            else:
                self._emit_copy(op, piece, window)

    def _unshared_assembly(self, x: Value) -> _Assembly | None:
        return self._assemblies.get(x) if self._reads[x] == 1 else None


def _window(whole: Ref, region: Region) -> Ref:
    strides, offset = region_strides(region, whole.strides)
    return Ref(whole.buffer, tuple(map(length, region)), strides, whole.offset + offset)


def _moved(whole: Ref, view: Ref, target: Ref) -> Ref | None:
    """Where the elements of `whole` land when its `view` is copied to `target`."""
    if view.buffer is not whole.buffer or not math.prod(view.shape) == view.size == whole.size > 0:
        return None
    axes = [axis for axis, n in enumerate(view.shape) if n > 1]
    shape = tuple(view.shape[axis] for axis in axes)
    view, target = (
        ref._replace(shape=shape, strides=tuple(ref.strides[axis] for axis in axes))
        for ref in (view, target)
    )
    found = on_axes_of(whole, shape, view, [target])
    return found[0] if found else None


def on_axes_of(
    output: Ref, domain: tuple[int, ...], load: Ref, operands: list[Ref]
) -> list[Ref] | None:
    """A map's `operands` with one stride for each axis of `output`, if they have one."""
    axes = [axis for axis, n in enumerate(output.shape) if n > 1]
    shape = tuple(output.shape[axis] for axis in axes)
    strides = tuple(output.strides[axis] for axis in axes)
    mappings = align(shape, strides, domain, load.strides)
    if mappings is None:
        return None
    refs = []
    for operand in operands:
        steps: dict[int, int] = {}
        parts = zip(mappings[0].sources, mappings[1].strides(operand.strides), strict=True)
        for source, step in reversed(list(parts)):
            assert source is not None
            if steps.setdefault(axes[source[0]], step) * source[1] != step:
                return None
        own = tuple(steps.get(axis, 0) for axis in range(len(output.shape)))
        sizes = tuple(n if step else 1 for n, step in zip(output.shape, own, strict=True))
        refs.append(Ref(operand.buffer, sizes, own, operand.offset))
    return refs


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
