"""Source: a user's layer with its recent traces, which operators find by name."""

from __future__ import annotations

import functools
import secrets
import weakref
from collections.abc import Callable
from typing import Any

from nnlayers.pytorch.arguments import Template, bound
from nnlayers.pytorch.computation import Computation
from nnlayers.pytorch.layer_graph import LayerGraph
from nnlayers.pytorch.signature import Settings, Signature, context_of, specs_of
from nnlayers.pytorch.tracing import trace

_KEPT_TRACES = 128
_sources: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()
_immortal: set[Source] = set()


class Source:
    def __init__(self, layer: Callable[..., Any]) -> None:
        self.layer = layer
        self.name: str = getattr(layer, "__name__", type(layer).__name__)
        # torch.compile caches graphs on disk, and another process may give this name another body.
        self.unique_name = f"{self.name}-{secrets.token_hex(8)}"
        #: Takes the arguments of `trace`.
        self.computation = functools.lru_cache(_KEPT_TRACES)(self._computation)
        _sources[self.unique_name] = self

    def trace(
        self, template: Template, numbers: str, signature: Signature, settings: Settings
    ) -> LayerGraph:
        specs = specs_of(self.name, signature)
        context = context_of(self.name, signature, settings)
        return trace(bound(self.layer, template, numbers), self.name, context, specs)

    def keep_alive(self) -> None:
        """A compiled graph knows it only by name, and may outlive the user's reference."""
        _immortal.add(self)

    def _computation(self, *call: Any) -> Computation:
        return Computation(self.trace(*call))


def find_source(unique_name: str) -> Source:
    if (source := _sources.get(unique_name)) is None:
        raise RuntimeError(
            f"the layer {unique_name} does not exist: a graph that calls a layer from nn.to_torch "
            "runs only in the process that made the layer, while the layer is alive"
        )
    return source
