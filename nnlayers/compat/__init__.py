"""nnabla's import paths, and the names kept only for old scripts."""

from nnlayers.compat.importer import install

__all__ = ["install"]
