"""Batches of sequences of several lengths, with and without padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnlayers.functions.elementwise.arithmetic import choose
from nnlayers.functions.indexing.dynamic_shapes import FindIndices
from nnlayers.functions.indexing.gathering import take_at
from nnlayers.functions.indexing.rows import take
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.elementwise import full
from nnlayers.graph.function import BUILDER, Variables
from nnlayers.graph.registry import registered
from nnlayers.graph.variable import Variable

__all__ = ["pack_padded_sequence", "pad_packed_sequence"]


def _counts(values: np.ndarray, name: str) -> np.ndarray:
    counts = values.astype(np.int64)
    if counts.ndim != 1 or (np.diff(counts, append=0) > 0).any():
        raise ValueError(f"{name} must be a list of counts in descending order, got {counts}")
    return counts


class _FindSteps(FindIndices):
    """The step and the sequence of each packed element, and the batch size at each step."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def find(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        lengths = _counts(inputs[0], "pack_padded_sequence: lengths")
        if lengths.max(initial=0) > self.steps:
            raise ValueError(
                f"pack_padded_sequence: length {lengths[0]} is over the {self.steps} padded steps"
            )
        present = np.arange(self.steps)[:, None] < lengths
        return (*present.nonzero(), present.sum(1))


class PackPaddedSequence(Composite):
    def __init__(self, find: _FindSteps, batch_first: bool) -> None:
        self._find, self.batch_first = find, batch_first

    def expand(self, inputs: Variables) -> Variables:
        steps, sequences, batch_sizes = self._find(inputs[1])
        index = (sequences, steps) if self.batch_first else (steps, sequences)
        return take_at(inputs[0], index), batch_sizes


@registered("PackPaddedSequence")
def pack_padded_sequence(
    padded_sequence: Variable, lengths: Variable, batch_first: bool = False
) -> tuple[Variable, ...]:
    """The elements within `lengths`, step by step, and how many sequences reach each step.

    (T, B, *D), or (B, T, *D) with `batch_first`, and descending lengths (B,) give
    (sum(lengths), *D) and (T,). That sum is settled at this call; a later run with another raises.
    """
    shape, batch_axis = padded_sequence.shape, 0 if batch_first else 1
    if len(shape) < 2 or np.shape(lengths) != (shape[batch_axis],):
        raise ValueError(
            f"pack_padded_sequence: lengths of shape {np.shape(lengths)} must have one entry for "
            f"each sequence on axis {batch_axis} of shape {shape}"
        )
    find = _FindSteps(shape[1 - batch_axis]).fitted("pack_padded_sequence", lengths)
    return BUILDER.get().call(
        PackPaddedSequence(find, bool(batch_first)), (padded_sequence, lengths)
    )


class _FindPadding(FindIndices):
    """For each padded place, its packed row and whether it has one; and the lengths."""

    def __init__(self, rows: int, total_length: int, batch_first: bool) -> None:
        self.rows, self.total_length, self.batch_first = rows, total_length, batch_first

    def find(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        sizes = _counts(inputs[0], "pad_packed_sequence: batch_sizes")
        if sizes.sum() != self.rows:
            raise ValueError(
                f"pad_packed_sequence: batch_sizes add up to {sizes.sum()}, but packed_sequence "
                f"has {self.rows} rows"
            )
        sizes = np.pad(sizes, (0, max(self.total_length - len(sizes), 0)))
        present = np.arange(sizes.max(initial=0)) < sizes[:, None]
        rows = present.cumsum().reshape(present.shape) - 1
        return (*(a.T if self.batch_first else a for a in (rows, present)), present.sum(0))


class PadPackedSequence(Composite):
    def __init__(self, find: _FindPadding, padding_value: float) -> None:
        self._find, self.batch_first = find, find.batch_first
        self.padding_value, self.total_length = padding_value, find.total_length

    def expand(self, inputs: Variables) -> Variables:
        packed, batch_sizes = inputs
        rows, present, lengths = self._find(batch_sizes)
        present = views.reshape(present, present.shape + (1,) * (packed.ndim - 1))
        exact = packed.dtype.kind in "iu" and self.padding_value.is_integer()
        padding = full((), self.padding_value, np.int64 if exact else None)
        return choose(present, take(packed, rows), padding), lengths


@registered("PadPackedSequence")
def pad_packed_sequence(
    packed_sequence: Variable,
    batch_sizes: Variable,
    batch_first: bool = False,
    padding_value: float | None = None,
    total_length: int | None = None,
) -> tuple[Variable, ...]:
    """The inverse of `pack_padded_sequence`: the sequences, padded, and their lengths.

    (N, *D) and descending batch sizes (T,) give (max(T, total_length), B, *D), or B first with
    `batch_first`, and (B,). B is settled at this call; a later run with another raises.
    """
    if packed_sequence.ndim == 0:
        raise ValueError("pad_packed_sequence: packed_sequence needs an axis, got shape ()")
    steps = -1 if total_length is None else int(total_length)
    find = _FindPadding(packed_sequence.shape[0], steps, bool(batch_first))
    function = PadPackedSequence(
        find.fitted("pad_packed_sequence", batch_sizes), float(padding_value or 0)
    )
    return BUILDER.get().call(function, (packed_sequence, batch_sizes))
