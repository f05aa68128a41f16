"""`nnabla.utils.rnn`: sequences of unequal lengths. The lengths' values are read at each call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import nnlayers.functions as F
from nnlayers.graph.variable import Variable

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
]


@dataclass
class PackedSequence:
    """The elements step by step, how many sequences reach each step, and any reordering."""

    data: Any = None
    batch_sizes: Any = None
    sorted_indices: Variable | None = None
    unsorted_indices: Variable | None = None


def pad_sequence(
    sequences: Sequence[Variable], batch_first: bool = False, padding_value: float = 0.0
) -> Variable:
    """Sequences (T_i, *D) as (T, B, *D), or (B, T, *D) with `batch_first`."""
    steps = max(x.shape[0] for x in sequences)
    padded = (
        F.pad(x, (0, steps - x.shape[0]) + (0, 0) * (x.ndim - 1), "constant", padding_value)
        for x in sequences
    )
    return F.stack(*padded, axis=0 if batch_first else 1)


def pack_padded_sequence(
    padded_sequence: Variable,
    lengths: Variable,
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """`lengths` must descend, unless `enforce_sorted` is off."""
    if enforce_sorted:
        return PackedSequence(*F.pack_padded_sequence(padded_sequence, lengths, batch_first))
    counts = np.asarray(lengths).astype(np.int64)
    ranking = np.argsort(-counts, kind="stable")
    order, back, descending = map(
        Variable.from_numpy_array, (ranking, ranking.argsort(), counts[ranking])
    )
    ordered = F.gather(padded_sequence, order, axis=0 if batch_first else 1)
    data, batch_sizes = F.pack_padded_sequence(ordered, descending, batch_first)
    return PackedSequence(data, batch_sizes, order, back)


def pack_sequence(
    sequences: Sequence[Variable], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    lengths = Variable.from_numpy_array([x.shape[0] for x in sequences])
    padded = pad_sequence(sequences, batch_first)
    return pack_padded_sequence(padded, lengths, batch_first, enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Variable, Variable]:
    """The padded sequences and their lengths, in the order in which they were given."""
    padded, lengths = F.pad_packed_sequence(
        sequence.data, sequence.batch_sizes, batch_first, padding_value, total_length
    )
    if (back := sequence.unsorted_indices) is None:
        return padded, lengths
    return F.gather(padded, back, axis=0 if batch_first else 1), F.gather(lengths, back, axis=0)
