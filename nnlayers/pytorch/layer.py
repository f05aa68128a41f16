"""TorchLayer: what `nn.to_torch` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nnlayers.pytorch import operators
from nnlayers.pytorch.arguments import as_text, flatten
from nnlayers.pytorch.computation import Tensors, differentiable, fresh_key
from nnlayers.pytorch.signature import current_settings, signature_of
from nnlayers.pytorch.source import Source

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class TorchLayer:
    """Call it as the layer, with tensors for Variables. Several results come back as a tuple."""

    def __init__(self, layer: Callable[..., Any]) -> None:
        self._source = Source(layer)
        self._unique_name = self._source.unique_name

    def __repr__(self) -> str:
        return f"to_torch({self._source.layer!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchLayer, (self._source.layer,)

    def __deepcopy__(self, memo: Any) -> TorchLayer:
        return self  # It has no state, so the copies of a model can share its plans.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors, numbers, template = flatten(args, kwargs)
        if not tensors:
            raise TypeError(f"{self._source.name}: expected at least one tensor")
        if torch.compiler.is_compiling() or _needs_dispatcher(tensors):
            results = torch.ops.nnlayers.call(tensors, self._unique_name, repr(template), numbers)
        elif torch.is_inference_mode_enabled() and torch.is_grad_enabled():
            with torch.no_grad():  # PyTorch's own operators record nothing here either.
                return self(*args, **kwargs)
        else:
            signature, settings = signature_of(tensors), current_settings(tensors[0].is_cuda)
            text = as_text(numbers) if numbers else ""
            computation = self._source.computation(template, text, signature, settings)
            if computation.graph.draws:
                tensors.append(fresh_key(tensors[0].device))
            results = differentiable(computation, torch.is_grad_enabled(), tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def as_operator(self, /, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        """The operator that does this call, and its arguments, for `torch.library.opcheck`."""
        tensors, numbers, template = flatten(args, kwargs)
        self._source.keep_alive()
        operands = operators.operands_of_run(tensors, self._unique_name, template, numbers)
        return torch.ops.nnlayers.run.default, operands


def _needs_dispatcher(tensors: Tensors) -> bool:
    """Whether a tensor has no memory of its own, or something records the operators that run."""
    for x in tensors:
        if type(x) not in _PLAIN_TYPES or x.is_meta:
            return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
