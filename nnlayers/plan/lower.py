"""The first passes: expand the user's graph, differentiate it, and append the update.

Dependencies follow storage: `_current` says which value each storage holds at this point.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.differentiate import pull_back
from nnlayers.graph.edits import next_serial
from nnlayers.graph.elementwise import add, cast, full
from nnlayers.graph.function import BUILDER, Variables
from nnlayers.graph.memory import HOST
from nnlayers.graph.node import Node
from nnlayers.graph.spec import Shape, is_float
from nnlayers.graph.storage import Storage, tick
from nnlayers.graph.tables import Table
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias, Assemble, Reshape, broadcast, reshape, window
from nnlayers.plan.job import Leaves
from nnlayers.plan.ops import Graph, Origin, Phase, Store, Value
from nnlayers.plan.trace import Trace, keeps_its_type
from nnlayers.services import services


def lower(trace: Trace, native: bool) -> tuple[Graph, list[Storage]]:
    """The job as ops, and the storages of its constants, whose slots follow the trace's."""
    lowering = _Lowering(trace, native)
    with BUILDER.scope(lowering.chooser):
        graph = lowering.run()
    del lowering.chooser  # It refers back to the lowering, through a bound method.
    return graph, lowering.constants


def _overlaid(old: Variable, new: Variable, offset: int) -> Variable:
    """The elements of `old`, but those of `new` from `offset` on, which may be negative."""
    old, new = reshape(old, (old.size,)), reshape(new, (new.size,))
    start, end = max(offset, 0), min(offset + new.size, old.size)
    parts = {
        range(start): window(old, slice(start)),
        range(start, end): window(new, slice(start - offset, end - offset)),
        range(end, old.size): window(old, slice(end, None)),
    }
    regions = [region for region in parts if region]
    result: Variable = Assemble(old.shape, [(r,) for r in regions])(*map(parts.get, regions))
    return result


def _expand(node: Node, sources: Variables) -> Variables:
    """The node's outputs, and then the values that it writes."""
    if isinstance(node.function, Composite) and node._writes:
        outputs, written = node.function._expand_on(sources)
        return outputs + written
    return BUILDER.get().call(node._call, sources)


class _Lowering:
    def __init__(self, trace: Trace, native: bool) -> None:
        self.trace, self.options = trace, trace.job.options
        self.chooser = services.chooser(native, self._load_constant, trace)
        self.constants: list[Storage] = []
        self._started = tick()
        #: Whether backward, or the search for attention, will go through the nodes being lowered.
        self._differentiates = bool(self.options.backward) or self.chooser.looks_across_nodes
        self._constant_values: dict[Any, Value] = {}
        self._loads: dict[Value, int] = {}
        self._loaded: dict[Storage, Variable] = {}
        self._current: dict[Storage, Variable] = {}
        #: For each user's Variable: what collects its gradient, and its storage's value then.
        self._lowered: dict[Variable, tuple[Variable, Variable | None]] = {}
        self._stores: dict[Storage, Store] = {}
        self._fixed_types = {s for s in trace.retyped if keeps_its_type(s)}
        self._saved_states: dict[Storage, deque[Variable]] = defaultdict(deque)

    def run(self) -> Graph:
        trace = self.trace
        if not self.options.forward:
            self.chooser.phase = Phase.BACKWARD
            self._rewind_state()
        self._lower_nodes(trace.nodes, 0)
        if self.options.backward and trace.nodes:
            self.chooser.phase = Phase.BACKWARD
            self.chooser.primal = self.chooser.recompute = False
            with CONTEXT.scope(trace.nodes[-1].context):
                self._differentiate()
        self.chooser.phase, self._differentiates = Phase.UPDATE, False
        self._lower_nodes(trace.update_nodes, len(trace.nodes))
        if not self.options.keep_grads:
            for x in trace.trained:
                self._stores.pop(x.grad._storage, None)
        return Graph(tuple(self.chooser.ops), self._loads, tuple(self._stores.values()))

    def _load(self, storage: Storage, shape: Shape) -> Variable:
        """What `storage` holds before the plan runs."""
        if storage not in self._loaded:
            value = Value(shape, storage.dtype)
            self._loaded[storage] = self.chooser.symbol(value)
            self._loads[value] = self.trace.slots[storage]
        return self._loaded[storage]

    def _load_constant(self, x: Variable) -> Value:
        if x._parent is not None or x.need_grad:
            raise ValueError(
                f"{self.chooser.origin.name} uses {x!r}, which is not among its inputs: pass it in"
            )
        storage = x._data._storage
        key = (x.shape, x.dtype, self._contents(storage))
        if key not in self._constant_values:
            value = self._constant_values[key] = Value(x.shape, x.dtype)
            self._loads[value] = len(self.trace.slots) + len(self.constants)
            self.constants.append(storage)
        return self._constant_values[key]

    def _contents(self, storage: Storage) -> Hashable:
        """What is equal for constants that can share a slot."""
        if isinstance(storage, Table):
            return storage.key
        return storage.read(HOST).tobytes() if storage.written > self._started else storage

    def _read(self, storage: Storage, shape: Shape) -> Variable:
        if storage not in self._current:
            self._current[storage] = self._load(storage, shape)
        return self._current[storage]

    def _write(self, storage: Storage, value: Variable, keep: bool = True) -> None:
        stored = value
        if keep and storage in self._fixed_types and is_float(value.dtype):
            stored = cast(value, storage.dtype)
        self._set(storage, value if stored.dtype.itemsize >= value.dtype.itemsize else stored)
        if keep:
            self._store(storage, stored)

    def _store(self, storage: Storage, value: Variable) -> None:
        copy = self.chooser.copy_of(value)
        self._stores[storage] = Store(self.trace.slots[storage], copy)

    def _set(self, storage: Storage, value: Variable) -> None:
        """From here on `storage` holds `value`, also as seen through others on its memory."""
        self._current[storage] = value
        for other, offset in self.trace.overlaps.get(storage, ()):
            if offset is None:
                raise ValueError(
                    f"{self.chooser.origin.name} writes an array of {storage.dtype} on memory that "
                    f"the graph also uses as other elements, of {other.dtype}: take one of the two "
                    "with from_dlpack(copy=True)"
                )
            old = cast(self._read(other, (other.size,)), other.dtype)
            self._current[other] = _overlaid(old, cast(value, other.dtype), offset)
            if other in self._stores:
                self._store(other, self._current[other])

    def _use(self, x: Variable) -> Variable:
        """`x`'s storage as it is now, with a gradient that goes to `x`."""
        x = self.trace.canonical(x)
        now = self._read(x._data._storage, x.shape)
        collector, then = self._lowered.get(x, (None, None))
        if collector is not None and now is then:
            return collector
        if not self._differentiates:
            return reshape(now, x.shape)
        if collector is None:
            collector = Variable._symbol(x.shape, now.dtype)
            self._lowered[x] = (collector, None)
        alias = Alias()
        alias.context = CONTEXT.get()
        return self.chooser.standing_for(alias, (collector,), (reshape(now, x.shape),))[0]

    def _rewind_state(self) -> None:
        """Backward alone reads each overwritten storage as the next writer saved it."""
        for node in reversed(self.trace.nodes):
            for position, saved in zip(node._writes, self._saved_by(node), strict=True):
                storage = node._sources[position]._data._storage
                self._saved_states[storage].appendleft(
                    self._load(saved._data._storage, saved.shape)
                )
                with CONTEXT.scope(node.context):
                    self._set(storage, self._saved_states[storage][0])

    def _saved_by(self, node: Node) -> list[Variable]:
        return self.trace.results[node][len(node._arrays) - len(node._writes) :]

    def _lower_nodes(self, nodes: Sequence[Node], first: int) -> None:
        for number, node in enumerate(nodes, first):
            results = self.trace.results[node][: len(node._arrays) - len(node._writes)]
            self.chooser.origin = Origin(number, node.name, node._line)
            self.chooser.recompute = all(y._recompute and not y._persistent for y in results)
            with CONTEXT.scope(node.context):
                self._lower_node(node, results)

    def _lower_node(self, node: Node, results: list[Variable]) -> None:
        sources = tuple(map(self._use, node._sources))
        started = next_serial()
        expand = functools.partial(_expand, node)
        if self._differentiates:
            made = expand(sources)
        else:
            made = self.chooser.repeated((node._key, node.context), expand, sources)
        outputs, written = made[: len(results)], made[len(results) :]
        for result, output in zip(results, outputs, strict=True):
            if output.shape != result.shape:
                raise ValueError(
                    f"{node.name} now gives shape {output.shape}, but was built to give "
                    f"{result.shape}: build the graph again after changing a shape"
                )
            self._define(node, result, output, started)
        for position, saved, value in zip(node._writes, self._saved_by(node), written, strict=True):
            storage = node._sources[position]._data._storage
            if self.options.forward:
                keep = saved._data._storage in self.trace.kept
                self._write(saved._data._storage, sources[position], keep)
                self._write(storage, value)
            else:
                self._saved_states[storage].popleft()
                self._set(storage, self._as_forward_left(storage, saved.shape))

    def _as_forward_left(self, storage: Storage, shape: Shape) -> Variable:
        """What `storage` held at this point of an earlier forward."""
        states = self._saved_states.get(storage)
        return states[0] if states else self._load(storage, shape)

    def _define(self, node: Node, result: Variable, output: Variable, started: int) -> None:
        storage = result._data._storage
        shared = isinstance(node.function, Reshape) and storage is node._sources[0]._data._storage
        if not self.options.forward and not shared and storage.has_value:
            stored = self._as_forward_left(storage, result.shape)
            stored = cast(reshape(stored, result.shape), output.dtype)
            if output._parent is None or output._parent._serial < started:
                output = Alias()(output)
            self.chooser.values[output] = self.chooser.value(stored)
        if self._differentiates:
            output = Alias(blocks_gradient=not result.need_grad)(output)
            self.chooser.results[output] = result
        if not shared:
            keep = bool(self.options.forward) and storage in self.trace.kept
            self._write(storage, output, keep)
        self._lowered[result] = (output, self._current[storage])

    def _differentiate(self) -> None:
        trace = self.trace
        root, given = trace.job.roots[0], trace.job.seed
        if given is None:
            seed = full(root.shape, 1, CONTEXT.get().wide_dtype)
        else:
            seed = reshape(self._read(given._storage, given.shape), given.shape)
            seed = broadcast(cast(seed, CONTEXT.get().wide_dtype), root.shape)
        wanted = trace.trained + trace.kept_grads
        gradients = pull_back(
            [(self._lowered[trace.canonical(root)][0], seed)],
            [self._lowered[x][0] for x in wanted],
            before_node=self.chooser.differentiating,
        )
        for x, gradient in zip(wanted, gradients, strict=True):
            parent = gradient and gradient._parent
            context = parent.context if parent else CONTEXT.get()
            with CONTEXT.scope(context if x._parent else context.widened()):
                self._store_gradient(x, gradient or full(x.shape, 0))

    def _store_gradient(self, x: Variable, gradient: Variable) -> None:
        storage, leaves = x.grad._storage, self.options.leaves
        holds = leaves is Leaves.ADD or (leaves is Leaves.AS_FOUND and not storage.blank)
        if x._parent is None and (holds or storage in self._stores):
            gradient = add(reshape(self._read(storage, x.shape), x.shape), gradient)
        self._write(storage, cast(gradient, CONTEXT.get().dtype))
