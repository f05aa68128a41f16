"""Puts the formula of one nest in place of another nest's reads of its output."""

from __future__ import annotations

import math
from dataclasses import replace

from nnlayers.ir.affine import Affine
from nnlayers.ir.expression import argument, arguments_of, substitute
from nnlayers.ir.nest import Nest, Read


def expands(nest: Nest) -> bool:
    """Whether each element has one term, and the output is larger than all that it comes from."""
    plain = nest.target == tuple(map(Affine.variable, range(len(nest.extents))))
    larger = all(math.prod(shape) < nest.size for shape in nest.operands)
    return plain and larger and nest.extents == nest.shape and not nest.guards


def inlined(nest: Nest, operand: int, source: Nest) -> Nest:
    """`nest`, computing what it read of `operand`. The operands of `source` follow its own.

    `source` is one that `expands`. A read that may fall outside its output stays as it is.
    """
    leaves, replacements = list(nest.leaves), {}
    for e in arguments_of(nest.values):
        read = nest.leaves[e.payload]
        if not isinstance(read, Read) or read.operand != operand:
            continue
        if not nest.checks(read.subscripts, source.shape):
            moved = source.in_terms_of(nest.extents, dict(enumerate(read.subscripts)))
            later = {
                x: argument(len(leaves) + x.payload, x.kind) for x in arguments_of(moved.values)
            }
            (replacements[e],) = substitute(moved.values, later)
            leaves += (
                x._replace(operand=len(nest.operands) + x.operand) if isinstance(x, Read) else x
                for x in moved.leaves
            )
    values, operands = substitute(nest.values, replacements), nest.operands + source.operands
    return replace(nest, operands=operands, leaves=tuple(leaves), values=values)
