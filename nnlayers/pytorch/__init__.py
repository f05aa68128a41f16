"""Layers as PyTorch operations. PyTorch is imported by the first call of `to_torch`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnlayers.pytorch.layer import TorchLayer


def to_torch(layer: Callable[..., Any]) -> TorchLayer:
    """`layer` as a function of PyTorch tensors, with gradients of every order.

    `layer` is a formula, a nest or any function that returns one Variable or several. It gets a
    Variable for each tensor, and numbers, strings and None as they are. It is traced once for
    each combination of those values with the tensors' shapes and types.
    """
    if not callable(layer):
        raise TypeError(f"to_torch: expected a function of Variables, got {type(layer).__name__}")
    from nnlayers.pytorch.layer import TorchLayer

    return TorchLayer(layer)
