"""Calls the functions of a graph again, for another batch size.

Most functions follow their inputs' shapes. What was written down for the old size must be found
again: the arguments of a reshape, a broadcast or a slice, and constants such as a first state.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.composite import Composite, _PullBack, _Replay
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.function import BUILDER, Function, Variables
from nnlayers.graph.node import Node
from nnlayers.graph.operation import Operation
from nnlayers.graph.spec import Shape
from nnlayers.graph.storage import Storage
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.io.onnx.batch_numbers import BatchNumbers
from nnlayers.io.onnx.sketch import ExportError

_MOST_TRIES = 512


def describe(node: Node) -> str:
    file, line = node._line
    return f"{node.name}, built at {file}:{line}," if file else node.name


def needs_fixed_batch(origin: str, why: str) -> ExportError:
    return ExportError(
        f"{origin} cannot be exported for every batch size: {why}. Pass batch_axes= to say which "
        "axis of each input is the batch, or batch_axes=None to fix the size"
    )


def _resized(call: Composite, was: Shape, now: Shape) -> Composite:
    """A broadcast, a slice or a gradient of one, for a first input of shape `now` and not `was`."""
    if isinstance(call, _PullBack) and isinstance(call.build, _Replay):
        function = _resized(call.build.function, was, now)
        same = function is call.build.function
        return call if same else _PullBack(_Replay(function), call.seeded, call.wanted)
    if not isinstance(call, Operation) or call.name not in ("Broadcast", "Slice"):
        return call
    lists = {name: list(values) for name, values in call.settings}
    whole = lists.pop("whole", [])
    covered = min(len(was), *map(len, lists.values()))
    for axis in range(-covered, 0):
        old, new = was[axis], now[axis]
        if old == new:
            continue
        if call.name == "Broadcast":
            lists["shape"][axis] = new if lists["shape"][axis] == old else lists["shape"][axis]
            continue
        start, stop, step = (lists[name][axis] for name in ("start", "stop", "step"))
        takes_all = whole[axis] if whole else stop > old or None
        if takes_all is False or abs(step) != 1 or len(range(old)[start:stop:step]) != old:
            raise ValueError("it takes a part of the batch")
        if takes_all is None and old == 1:
            raise ValueError("in a graph for a batch of 1, it may mean one sample or all of them")
        lists["start"][axis], lists["stop"][axis] = (0, new) if step > 0 else (new - 1, -new - 1)
    settings = tuple((name, tuple(values)) for name, values in lists.items())
    marks = (("whole", (True,) * covered),) if call.name == "Slice" else ()
    return Operation(call.definition, call.given, settings + marks)


class Rebatcher:
    """`inputs` maps the user's inputs to stand-ins whose batch is `new` in place of `old`."""

    def __init__(self, inputs: Mapping[Variable, Variable], old: int, new: int) -> None:
        self._old, self._new = old, new
        self._rebuilt = dict(inputs)
        #: The Variables that depend on an input.
        self._varying = set(inputs)
        self._holders: dict[Storage, Variable] = {x._data._storage: x for x in inputs}
        #: For the size of an axis that a reshape merged the batch into, the factor before it.
        self._outer: dict[int, int] = {}
        self._numbers = BatchNumbers(old)

    def __getitem__(self, x: Variable) -> Variable:
        if x not in self._rebuilt and x._data._storage in self._holders:  # An unlinked Variable.
            holder = self._holders[x._data._storage]
            source = self._rebuilt[holder]
            self._rebuilt[x] = views.reshape(
                source, self._reshaped(holder.shape, source.shape, x.shape)
            )
            if holder in self._varying:
                self._varying.add(x)
        return self._rebuilt.get(x, x)

    def rebuild(self, node: Node) -> None:
        inputs = tuple(self[x] for x in node.inputs)
        call = node._call
        if any(a.shape != b.shape for a, b in zip(node.inputs, inputs, strict=True)):
            call = self._adapted(node, inputs[0])
            inputs = self._fitted(node, call, inputs)
        outputs = BUILDER.get().call(call, inputs)
        if doubtful := self._numbers.follow(node, inputs, outputs):
            raise needs_fixed_batch(
                describe(doubtful),
                f"it scales a sum over the batch by what may be the batch size, {self._old}. "
                "Write F.mean, or build the graph for a size that has no part in that number",
            )
        varies = not self._varying.isdisjoint(node.inputs)
        for y, output in zip(node.outputs, outputs, strict=True):
            self._rebuilt.setdefault(y, output)
            self._holders.setdefault(y._data._storage, y)
            if varies:
                self._varying.add(y)

    def _adapted(self, node: Node, x: Variable) -> Function:
        call, was = node._call, node.inputs[0].shape
        try:
            if isinstance(call, views.Reshape):
                free = call.shape.index(-1) if -1 in call.shape else None
                return views.Reshape(self._reshaped(was, x.shape, node.outputs[0].shape, free))
            if call.name == "GatherNd" and node.inputs[1] not in self._varying:
                indexed = node.inputs[1].shape[0]
                if was[:indexed] != x.shape[:indexed]:
                    raise ValueError("it picks samples by constant indices")
            return _resized(call, was, x.shape) if isinstance(call, Composite) else call
        except ValueError as error:
            raise needs_fixed_batch(describe(node), str(error)) from None

    def _reshaped(self, was: Shape, now: Shape, target: Shape, free: int | None = None) -> Shape:
        """`target`, which `was` is reshaped to, with the batch where its elements fall."""
        sizes = list(target)
        for axis, (old, new) in enumerate(zip(was, now, strict=True)):
            if old == new:
                continue
            before = math.prod(was[:axis]) * self._outer.get(new, 1)
            starts = [math.prod(target[:i]) for i in range(len(target) + 1)]
            fits = [
                i
                for i in range(len(target))
                if starts[i] and before % starts[i] == starts[i + 1] % (before * self._old) == 0
            ]
            if not fits or new * self._old != old * self._new:
                raise ValueError(f"shape {target} cuts up the batch of shape {was}")
            # Several fit only if the batch is 1.
            chosen = min(fits, key=lambda i: (sizes[i] != self._old, i != free))
            sizes[chosen] = sizes[chosen] // self._old * self._new
            self._outer[sizes[chosen]] = before // starts[chosen]
        return tuple(sizes)

    def _fitted(self, node: Node, call: Function, inputs: Variables) -> Variables:
        """`inputs`, with as few constants stretched to the new batch as `call` needs."""
        complaint = ""
        for stretched in itertools.islice(self._stretchings(node), _MOST_TRIES):
            shapes = [list(x.shape) for x in inputs]
            for position, axis in stretched:
                shapes[position][axis] = self._new
            blanks = (
                Variable._blank(tuple(s), x.dtype) for s, x in zip(shapes, inputs, strict=True)
            )
            try:
                _, _, specs = call._prepared(CONTEXT.get(), tuple(blanks))
            except ValueError:
                complaint = complaint or f"an argument or an input fits only a batch of {self._old}"
                continue
            if len(specs) != len(node.outputs):
                raise needs_fixed_batch(describe(node), "it has a result for each sample")
            fitted = list(inputs)
            for position, axis in stretched:
                first = views.window(inputs[position], *[slice(None)] * axis, slice(1))
                fitted[position] = views.broadcast(first, shapes[position])
            return tuple(fitted)
        raise needs_fixed_batch(describe(node), complaint)

    def _stretchings(self, node: Node) -> Iterator[Sequence[tuple[int, int]]]:
        """Choices of inputs and an axis of each, the smallest first."""
        yield ()
        axes = {x: self._uniform_axes(x) for x in node.inputs if x not in self._varying}
        options = [
            [(i, axis) for axis in axes[x]] for i, x in enumerate(node.inputs) if axes.get(x)
        ]
        # A concatenation needs them all, and may have many.
        for count in [*range(1, min(len(options), 3)), len(options)]:
            for chosen in itertools.combinations(options, count):
                yield from itertools.product(*chosen)

    def _uniform_axes(self, x: Variable) -> list[int]:
        """The axes of the old batch's size along which the constant `x` does not change."""
        axes = [axis for axis, n in enumerate(x.shape) if n == self._old]
        if not axes or self._old == 1:
            return axes
        if any(node._writes for node in ordered_nodes([x])):
            return []
        if x._parent is not None:
            with BUILDER.scope(BUILDER._default):
                x.forward()
        values = x.data.get_data("r")
        return [axis for axis in axes if (values == np.take(values, [0], axis)).all()]
