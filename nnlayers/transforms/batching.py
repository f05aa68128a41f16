"""Batching inside an expansion: trace the work for one sample, then repeat it for all at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nnlayers.functions.arrays.shaping import split, stack
from nnlayers.graph import views
from nnlayers.graph.composite import Composite, overwrite
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.edits import next_serial
from nnlayers.graph.elementwise import cast, full, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import (
    BUILDER,
    Function,
    Gradients,
    Specs,
    Variables,
    takes_missing_grads,
)
from nnlayers.graph.node import Node
from nnlayers.graph.random import SEEDED_STATES, UNSEEDED
from nnlayers.graph.reduce import sum_to
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Int, apply
from nnlayers.transforms import nest_rules  # noqa: F401
from nnlayers.transforms.batch import Batch
from nnlayers.transforms.batching_rules import RULES


def batched(
    build: Callable[[Variables], Sequence[Variable]], inputs: Sequence[Batch], size: int, name: str
) -> list[Batch]:
    """What `build` gives for each sample, followed by the old value of all that it overwrites."""
    since, tracer = next_serial(), Tracer()
    samples = tuple(Variable._symbol(x.shape, x.value.dtype) for x in inputs)
    with BUILDER.scope(tracer):
        outputs = [tracer.state.get(y, y) for y in build(samples)]
    found = dict(zip(samples, inputs, strict=True))

    def batch_of(x: Variable) -> Batch:
        return found.get(x) or Batch(x, size, mapped=False)

    writes = {}
    for target, value in tracer.state.items():
        if is_generator(target):
            found[target] = Batch(_generators(target, size), size)
        else:
            writes[target] = value
    for node in ordered_nodes([*outputs, *writes.values()], since):
        with CONTEXT.scope(node.context):
            results = _repeat(node, list(map(batch_of, node._sources)), size)
        found.update(zip(node.outputs, results, strict=True))
    old = [x._replace(value=views.Alias()(x.value)) for x in map(batch_of, tracer.state)]
    for target, value in writes.items():
        if batch_of(target).mapped or batch_of(value).mapped:
            raise ValueError(
                f"vmap: {name} writes state, such as running statistics, for each sample: "
                "move it out of the mapped function, or call it in a way that writes none"
            )
        overwrite(batch_of(target).value, batch_of(value).value)
    return [*map(batch_of, outputs), *old]


def is_generator(state: Variable) -> bool:
    return state is UNSEEDED or any(state is seeded for seeded in SEEDED_STATES.values())


@elementwise
def _generator_state(key: Int, draw: Int, sample: Int, field: Int) -> Int:
    high, low = (apply("philox", key, draw, 2 * sample + half) for half in (0, 1))
    return s.where(field == 0, s.shift_right(high, 1) * 2**32 + low, 0)


def _generators(state: Variable, size: int) -> Variable:
    """A new generator for each sample, (size, 2), whose keys are one draw from `state`."""
    key, draw = (views.window(state, slice(i, i + 1)) for i in range(2))
    sample, field = (positions((size, 2), axis) for axis in range(2))
    overwrite(state, state + positions((2,), 0))
    states: Variable = _generator_state(key, draw, sample, field)
    return states


def _repeat(node: Node, inputs: Sequence[Batch], size: int) -> list[Batch]:
    """The outputs of `node`, which has no expansion that a Tracer would inline."""
    if not any(x.mapped for x in inputs):
        shared = BUILDER.get().call(node._call, [x.value for x in inputs])
        return [Batch(y, size, mapped=False) for y in shared]
    if size == 0:
        return [Batch(full((0, *y.shape), 0, y.dtype), 0) for y in node.outputs]
    rule = RULES.get(type(node._call))
    results = rule(node._call, *inputs) if rule else None
    if results is None:
        results = (_expand if node.function._overrides("expand") else _loop)(node, inputs)
    pairs = zip([results] if isinstance(results, Variable) else results, node.outputs, strict=True)
    return [Batch(views.reshape(result, (size, *y.shape)), size) for result, y in pairs]


def _loop(node: Node, inputs: Sequence[Batch]) -> Sequence[Variable]:
    columns = [split(x.value) if x.mapped else (x.value,) * x.size for x in inputs]
    rows = [BUILDER.get().call(node._call, sample) for sample in zip(*columns, strict=True)]
    return [stack(*outputs) for outputs in zip(*rows, strict=True)]


def _expand(node: Node, inputs: Sequence[Batch]) -> Sequence[Variable]:
    generic = Composite if isinstance(node.function, Composite) else Function
    kind = _WithGradient if node.function._overrides("backward", generic) else _Expansion
    function = kind(node._call, tuple(x.mapped for x in inputs), inputs[0].size)
    return BUILDER.get().call(function, [x.value for x in inputs])


class Mapped(Composite):
    """A `call` for each of `size` samples. The inputs that are `mapped` stack them."""

    def __init__(self, call: Function, mapped: tuple[bool, ...], size: int) -> None:
        self.call, self.mapped, self.size = call, mapped, size

    @property
    def name(self) -> str:
        return f"Vmap({self.call.name})"

    def batches(self, inputs: Variables) -> list[Batch]:
        return [Batch(x, self.size, flag) for x, flag in zip(inputs, self.mapped, strict=True)]


class _Expansion(Mapped):
    """For a Function that has an `expand`, but is not replaced by it when called."""

    def expand(self, inputs: Variables) -> Variables:
        def build(samples: Variables) -> Variables:
            function, specs, _ = self.call._prepared(CONTEXT.get(), samples)
            return function.expand(_as_specified(samples, specs))

        outputs = batched(build, self.batches(inputs), self.size, self.call.name)
        return tuple(y.stacked() for y in outputs)


class _WithGradient(_Expansion):
    """For one that also states its `backward`, which is batched in the same way."""

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        given = [grad for grad in grads if grad is not None]
        wanted: list[int] = []

        def build(samples: Variables) -> list[Variable]:
            count = len(inputs)
            xs, ys = samples[:count], samples[count : count + len(outputs)]
            function, specs, _ = self.call._prepared(CONTEXT.get(), xs)
            remaining = iter(samples[count + len(outputs) :])
            dys: list[Any] = [None if grad is None else next(remaining) for grad in grads]
            if not hasattr(function.backward, "takes_missing_grads"):
                dys = [dy or full(y.shape, 0) for dy, y in zip(dys, ys, strict=True)]
            dxs = function.backward(tuple(dys), _as_specified(xs, specs), ys)
            wanted.extend(i for i, dx in enumerate(dxs) if dx is not None)
            return [sum_to(dx, x.shape) for dx, x in zip(dxs, xs, strict=True) if dx is not None]

        operands = self.batches(inputs) + [Batch(y, self.size) for y in (*outputs, *given)]
        found = batched(build, operands, self.size, self.call.name)
        # The engine adds up the samples' gradients for an input that they share.
        by_position = {i: dx.stacked() for i, dx in zip(wanted, found, strict=False)}
        return tuple(by_position.get(i) for i in range(len(inputs)))


def _as_specified(inputs: Variables, specs: Specs) -> Variables:
    return tuple(cast(x, spec.dtype) for x, spec in zip(inputs, specs, strict=True))
