"""Computation: a layer's graph that runs on tensors, and its place in PyTorch's autograd."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._C._dynamo.guards import _reinterpret_tensor
from torch._C._functorch import unwrap_if_dead

from nnlayers.graph.spec import ALIGNMENT, Spec
from nnlayers.pytorch.cpu import CpuRunner
from nnlayers.pytorch.layer_graph import LayerGraph
from nnlayers.pytorch.residuals import MissingResidualError
from nnlayers.pytorch.signature import TORCH_TYPES, layout_of
from nnlayers.pytorch.tracing import KEY

Tensors = Sequence[Any]
Positions = tuple[int, ...]

_KEPT_VARIANTS = 16
_NOTHING = torch.empty(0, device="cpu")
_describe = operator.attrgetter("shape", "dtype", "is_cuda")


class Computation:
    def __init__(self, graph: LayerGraph) -> None:
        self._adopt(graph)

    def forget_residuals(self) -> None:
        """From now on, backward computes them again."""
        self._adopt(replace(self.graph, residuals={}))

    def _adopt(self, graph: LayerGraph) -> None:
        self.graph = graph
        on_gpu = graph.context.extension != "cpu"
        self.results = [(y.shape, TORCH_TYPES[y.dtype]) for y in graph.results]
        positions = {y: i for i, y in enumerate(graph.results)} | dict(graph.among_outputs)
        #: For each value that is kept: its position among the results, its shape and its strides.
        self.kept = [(positions[y], *layout_of(Spec(y.shape, y.dtype))[:2]) for y in graph.kept]
        self._operands = [(x.shape, TORCH_TYPES[x.dtype], on_gpu) for x in graph.inputs]
        kept = functools.lru_cache(_KEPT_VARIANTS)
        #: As `LayerGraph.gradient`.
        self.gradient: Callable[..., Computation] = kept(functools.partial(_gradient, graph))
        #: Takes whether each input needs a gradient, and gives what saves values for those.
        self.saving: Callable[..., Computation] = kept(functools.partial(_saving, graph))
        self._runner = kept(functools.partial(_runner, graph))
        # Kernels on the CPU take any address.
        self._offset_of = (ALIGNMENT - 1 if on_gpu else 0).__and__

    def checked(self, tensors: Tensors) -> Tensors:
        """An assignment to `.data` may have changed a tensor since forward saw it."""
        if (given := list(map(_describe, tensors))) != self._operands:
            raise RuntimeError(
                f"{self.graph.name} was traced for other tensors: expected the shapes, types and "
                f"is_cuda {self._operands}, got {given}"
            )
        return tensors

    def run(self, tensors: Tensors) -> list[Any]:
        """The results, in new tensors that autograd knows nothing of. It checks no tensor."""
        addresses, copies = [], []
        for x in tensors:
            # A tensor that is lazily negated or lazily zero does not hold its values in memory.
            if not (x.is_contiguous() and not x.is_neg() and (address := x.data_ptr())):
                copies.append(_packed(x))
                address = copies[-1].data_ptr()
            addresses.append(address)
        results: list[Any] = self._runner(*map(self._offset_of, addresses)).run(addresses)
        return results

    def run_gradient(self, seeded: Positions, wanted: Positions, operands: Tensors) -> Tensors:
        gradient = self.gradient(seeded, wanted)
        return gradient.run(gradient.checked(operands))

    def differentiable_gradient(
        self, seeded: Positions, wanted: Positions, operands: Tensors
    ) -> Tensors:
        gradient = self.gradient(seeded, wanted)
        return differentiable(gradient, False, gradient.checked(operands))


def _gradient(graph: LayerGraph, seeded: Positions, wanted: Positions) -> Computation:
    return Computation(graph.gradient(seeded, wanted))


def _saving(graph: LayerGraph, needed: Sequence[bool]) -> Computation:
    return Computation(graph.saving([i for i, need in enumerate(needed) if need]))


def _runner(graph: LayerGraph, *offsets: int) -> Any:
    if graph.context.extension == "cpu":
        return CpuRunner(graph, offsets)
    from nnlayers.pytorch.gpu import GpuRunner

    return GpuRunner(graph, offsets)


def _packed(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def _version_of(y: Any) -> Any:
    """A tensor that counts the changes to `y`, and holds none of its memory."""
    counter = y.detach()
    counter.data = _NOTHING
    return counter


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
    seeded, operands, gradients = [], list(inputs), [None] * len(needed)
    for i, grad in enumerate(grads):
        if grad is not None and grad.is_floating_point():
            seeded.append(i)
            operands.append(grad)
    if seeded and (wanted := tuple(itertools.compress(range(len(needed)), needed))):
        for i, gradient in zip(wanted, run(tuple(seeded), wanted, operands), strict=True):
            gradients[i] = gradient
    return gradients


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """It costs a fraction of a call through PyTorch's dispatcher.

    With `saves`, forward keeps values that spare a first-order backward some work.
    """

    @staticmethod
    def forward(ctx: Any, computation: Computation, saves: bool, *tensors: Any) -> tuple[Any, ...]:
        needed, count = ctx.needs_input_grad[2:], len(computation.results)
        saving = computation.saving(needed) if saves and True in needed else computation
        try:
            results = saving.run(tensors)
        except MissingResidualError:
            saving.forget_residuals()
            results = saving.run(tensors)
        kept, watched = [], []
        for i, shape, strides in saving.kept:
            if i < count:  # Autograd would refuse a changed result, so it gets an unrelated view.
                watched.append(_version_of(results[i]))
                kept.append(_reinterpret_tensor(results[i], shape, strides, 0))
            else:
                kept.append(results[i])
        ctx.call = computation, saving, needed, watched
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *kept)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (computation, saving, needed, watched), tensors = ctx.call, ctx.saved_tensors
        run = saving.run_gradient
        if torch.is_grad_enabled():  # What is differentiated again must depend on the inputs alone.
            tensors, run = tensors[: len(needed)], computation.differentiable_gradient
        elif any(y._version for y in watched):  # The caller has changed a result in place.
            tensors, run = tensors[: len(needed)], computation.run_gradient
        return None, None, *pull_back(tensors, needed, grads, run)


def differentiable(computation: Computation, saves: bool, tensors: Tensors) -> tuple[Any, ...]:
    """`Differentiable.apply`, without the Python around it, which is a sixth of a small call."""
    apply = Differentiable.apply if torch._C._are_functorch_transforms_active() else _native_apply
    results: tuple[Any, ...] = apply(computation, saves, *map(unwrap_if_dead, tensors))
    return results


_native_apply = super(torch.autograd.Function, Differentiable).apply
