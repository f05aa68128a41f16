"""The few calls that go from a lower package up to a higher one, such as `Variable.forward`.

Imports point only downwards, so `nnlayers.wiring` hands these objects over, all at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnlayers.attention.fusion import AttentionChooser
    from nnlayers.functions.indexing.subscripts import Indexer
    from nnlayers.graph.node import Node
    from nnlayers.io.solver_states import StateFiles
    from nnlayers.runtime.executor import Executor


class Services:
    def provide(
        self,
        *,
        chooser: type[AttentionChooser],
        executor: Executor,
        indexer: Indexer,
        state_files: StateFiles,
        loop_nest: Callable[..., Callable[..., Any]],
        nnabla_arguments: Callable[[Node], dict[str, Any]],
    ) -> None:
        self.chooser = chooser
        self.executor = executor
        self.indexer = indexer
        self.state_files = state_files
        self.loop_nest = loop_nest
        self.nnabla_arguments = nnabla_arguments


services = Services()
