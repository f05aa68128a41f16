"""Computation: a layer's graph that runs on tensors, and its place in PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nnlayers.graph.spec import ALIGNMENT
from nnlayers.pytorch.executable import Executable
from nnlayers.pytorch.layer_graph import LayerGraph
from nnlayers.pytorch.signature import TORCH_TYPES
from nnlayers.pytorch.tracing import KEY

Tensors = Sequence[Any]
Positions = tuple[int, ...]

_KEPT_VARIANTS = 16


class Computation:
    def __init__(self, graph: LayerGraph) -> None:
        self.graph = graph
        self._on_gpu = graph.context.extension != "cpu"
        self.results = [(y.shape, TORCH_TYPES[y.dtype]) for y in graph.results]
        self._operands = [(x.shape, TORCH_TYPES[x.dtype], self._on_gpu) for x in graph.inputs]
        kept = functools.lru_cache(_KEPT_VARIANTS)
        #: As `LayerGraph.gradient`.
        self.gradient: Callable[..., Computation] = kept(functools.partial(_gradient, graph))
        #: Takes whether each input needs a gradient, and gives what saves values for those.
        self.saving: Callable[..., Computation] = kept(functools.partial(_saving, graph))
        self._executable = kept(functools.partial(_executable, graph))
        # Kernels on the CPU take any address.
        self._alignment = ALIGNMENT if self._on_gpu else 1

    def run(self, tensors: Tensors) -> list[Any]:
        """The results, in new tensors that autograd knows nothing of."""
        given = [(x.shape, x.dtype, x.is_cuda) for x in tensors]
        if given != self._operands:  # As after an assignment to `.data`.
            raise RuntimeError(
                f"{self.graph.name} was traced for other tensors: expected the shapes, types and "
                f"is_cuda {self._operands}, got {given}"
            )
        # A tensor that is lazily negated or lazily zero does not hold its values in memory.
        inputs = [
            x if x.is_contiguous() and not x.is_neg() and x.data_ptr() else _packed(x)
            for x in tensors
        ]
        addresses = [x.data_ptr() for x in inputs]
        executable = self._executable(*[address % self._alignment for address in addresses])
        # PyTorch's allocator knows about streams and captures, so it provides the workspace too.
        new_empty = inputs[0].new_empty
        outputs = [new_empty(shape, dtype=dtype) for shape, dtype in self.results]
        addresses += [y.data_ptr() for y in outputs]
        if executable.workspace_bytes:
            workspace = new_empty((executable.workspace_bytes,), dtype=torch.uint8)
            executable.run(addresses, workspace.data_ptr())
        else:
            executable.run(addresses, 0)
        return outputs


def _gradient(graph: LayerGraph, seeded: Positions, wanted: Positions) -> Computation:
    return Computation(graph.gradient(seeded, wanted))


def _saving(graph: LayerGraph, needed: Sequence[bool]) -> Computation:
    return Computation(graph.saving([i for i, need in enumerate(needed) if need]))


def _executable(graph: LayerGraph, *offsets: int) -> Any:
    if graph.context.extension == "cpu":
        return Executable(graph, offsets)
    from nnlayers.pytorch.gpu import GpuExecutable

    return GpuExecutable(graph, offsets)


def _packed(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def fresh_key(device: Any) -> Any:
    """It comes from PyTorch's generator, which seeding, checkpointing and captures all know."""
    return torch.randint(1 << 62, KEY.shape, device=device)


def pull_back(
    inputs: Tensors,
    needed: Sequence[bool],
    grads: Tensors,
    run: Callable[[Positions, Positions, list[Any]], Tensors],
) -> list[Any]:
    """Each input's gradient or None. `run` computes what `LayerGraph.gradient` describes."""
    seeded = tuple([i for i, g in enumerate(grads) if g is not None and g.is_floating_point()])
    wanted = tuple([i for i, need in enumerate(needed) if need])
    gradients = [None] * len(needed)
    if seeded and wanted:
        results = run(seeded, wanted, [*inputs, *[grads[i] for i in seeded]])
        for i, gradient in zip(wanted, results, strict=True):
            gradients[i] = gradient
    return gradients


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """It costs a fraction of a call through PyTorch's dispatcher.

    With `saves`, forward keeps values that spare a first-order backward some work.
    """

    @staticmethod
    def forward(ctx: Any, computation: Computation, saves: bool, *tensors: Any) -> tuple[Any, ...]:
        ctx.computation, needed = computation, ctx.needs_input_grad[2:]
        ctx.saving = computation.saving(needed) if saves and True in needed else computation
        results, count = ctx.saving.run(tensors), len(computation.results)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *results[count:])
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        # A gradient that is differentiated again must depend on the inputs alone.
        again = torch.is_grad_enabled()

        def run(seeded: Positions, wanted: Positions, operands: list[Any]) -> Any:
            if not again:
                return ctx.saving.gradient(seeded, wanted).run(operands)
            return Differentiable.apply(ctx.computation.gradient(seeded, wanted), False, *operands)

        inputs = tensors[: len(needed)] if again else tensors
        return None, None, *pull_back(inputs, needed, grads, run)
