"""Module: a model as an object that holds its own parameters."""

from nnlayers.module.module import Module, Sequential

__all__ = ["Module", "Sequential"]
