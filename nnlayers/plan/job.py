"""Job: what one call of forward, backward or a compiled step is asked to do."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.plan.numbering import UpdateGraph


class Keep(enum.IntEnum):
    """Which intermediates stay readable. Roots, persistent and shared ones always do."""

    ALL = enum.auto()
    FOR_BACKWARD = enum.auto()
    NONE = enum.auto()


class Leaves(enum.IntEnum):
    """What backward does with the gradients that the leaves already hold."""

    AS_FOUND = enum.auto()  # Adds to the touched ones; the plan is guarded on which those are.
    OVERWRITE = enum.auto()
    ADD = enum.auto()


class Options(NamedTuple):
    forward: Keep | None = None
    backward: Keep | None = None
    leaves: Leaves = Leaves.AS_FOUND
    keep_grads: bool = True
    #: Forward and backward are planned together, but run by separate calls.
    split: bool = False
    #: Whether native code is used from the first run on.
    hot: bool = False
    #: Whether a backward in another plan may follow, and need the state that this one overwrites.
    saves_state: bool = True
    skip: frozenset[str] = frozenset()


class Job(NamedTuple):
    roots: tuple[Variable, ...]
    options: Options
    #: The first root's gradient; None means 1.
    seed: NdArray | None = None
    #: A second graph, which runs last and reads the new gradients through their storage.
    update: UpdateGraph = UpdateGraph()
    #: Results of nodes with a lower serial number count as given.
    since: int = 0
    #: The nodes to run, in this order, in place of those behind the roots. All their results are
    #: kept, whatever the options say, but for those in `dropped`.
    nodes: Sequence[Node] | None = None
    dropped: Collection[Storage] = ()
