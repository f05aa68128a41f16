"""The operators through which torch.compile, and whatever else traces PyTorch, sees a layer.

`nnlayers::call` stands for the user's call. It reads PyTorch's settings, draws a key if the layer
needs one, and decomposes into `nnlayers::run`, which is a pure function of its arguments.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake

from nnlayers.graph.spec import Shape
from nnlayers.pytorch.arguments import Template, as_text
from nnlayers.pytorch.computation import Computation, Positions, Tensors, fresh_key, pull_back
from nnlayers.pytorch.shapes import example_of, result_shapes
from nnlayers.pytorch.signature import Settings, Signature, current_settings, signature_of
from nnlayers.pytorch.source import find_source


class _Description(NamedTuple):
    """What `nnlayers::run` computes. The operator takes it as the text of a plain tuple."""

    source: str
    template: Template
    numbers: str
    settings: Settings
    #: How many of the first tensors are the layer's arguments.
    inputs: int
    #: The arguments of `LayerGraph.gradient` for each order of gradient.
    orders: tuple[tuple[Positions, Positions], ...] = ()

    def text(self) -> str:
        return repr(tuple(self))

    def computation(self, signature: Signature) -> Computation:
        source = find_source(self.source)
        found = source.computation(self.template, self.numbers, signature, self.settings)
        for seeded, wanted in self.orders:
            found = found.gradient(seeded, wanted)
        return found


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> _Description:
    return _Description(*ast.literal_eval(text))


def _example_signature(tensors: Tensors) -> Signature:
    return _resized(tensors, [example_of(x.shape) for x in tensors])


def _resized(tensors: Tensors, shapes: list[Shape]) -> Signature:
    pairs = zip(shapes, signature_of(tensors), strict=True)
    return tuple((shape, *entry[1:]) for shape, entry in pairs)


def operands_of_run(
    tensors: Tensors, source: str, template: Template, numbers: Sequence[Any]
) -> tuple[list[Any], str]:
    settings = current_settings(tensors[0].is_cuda)
    description = _Description(source, template, as_text(numbers), settings, len(tensors))
    draws = description.computation(_example_signature(tensors)).graph.draws
    return [*tensors, *([fresh_key(tensors[0].device)] if draws else [])], description.text()


def _call(tensors: Tensors, source: str, template: str, numbers: Sequence[Any]) -> Any:
    operands = operands_of_run(tensors, source, ast.literal_eval(template), numbers)
    return torch.ops.nnlayers.run(*operands)


def _run(tensors: Tensors, text: str) -> list[Any]:
    description = _parsed(text)
    computation = description.computation(signature_of(tensors[: description.inputs]))
    return computation.run(computation.checked(tensors))


def _run_without_values(tensors: Tensors, text: str) -> list[Any]:
    description = _parsed(text)
    source = find_source(description.source)
    if is_fake(tensors[0]):
        source.keep_alive()
    if description.orders:
        return [tensors[i].new_empty(tensors[i].shape) for i in description.orders[-1][1]]
    inputs = tensors[: description.inputs]
    example = _example_signature(inputs)
    computation = description.computation(example)

    def traced(shapes: list[Shape]) -> list[Shape]:
        signature = _resized(inputs, shapes)
        graph = computation.graph
        if signature != example:
            call = (description.template, description.numbers, signature, description.settings)
            graph = source.trace(*call)
        return [y.shape for y in graph.outputs]

    shapes = result_shapes([x.shape for x in inputs], traced)
    pairs = zip(shapes, computation.results, strict=True)
    return [inputs[0].new_empty(shape, dtype=dtype) for shape, (_, dtype) in pairs]


def _save(ctx: Any, inputs: tuple[Tensors, str], output: Tensors) -> None:
    tensors, text = inputs
    ctx.description = _parsed(text)
    ctx.source = find_source(ctx.description.source)  # It must live until backward.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: Tensors) -> tuple[list[Any], None]:
    def run(seeded: Positions, wanted: Positions, tensors: list[Any]) -> Any:
        orders = (*ctx.description.orders, (seeded, wanted))
        return torch.ops.nnlayers.run(tensors, ctx.description._replace(orders=orders).text())

    return pull_back(ctx.saved_tensors, ctx.needs_input_grad[0], grads, run), None


_library = torch.library.Library("nnlayers", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define(
    "call(Tensor[] tensors, str source, str template, Scalar[] numbers) -> Tensor[]", tags=_TAGS
)
_library.define("run(Tensor[] tensors, str description) -> Tensor[]", tags=_TAGS)
_library.impl("call", _call, "CompositeImplicitAutograd")
torch.library.register_kernel("nnlayers::run", ("cpu", "cuda"), _run, lib=_library)
torch.library.register_fake("nnlayers::run", _run_without_values, lib=_library)
torch.library.register_autograd("nnlayers::run", _backward, setup_context=_save, lib=_library)
