"""The one place where the lower packages are given what they call in the higher ones."""

from nnlayers.attention.fusion import AttentionChooser
from nnlayers.functions.indexing.subscripts import Indexer
from nnlayers.graph.builder import GraphBuilder
from nnlayers.graph.function import BUILDER
from nnlayers.io.schema.catalog import nnabla_arguments
from nnlayers.io.solver_states import StateFiles
from nnlayers.notation.loop_nest import loop_nest
from nnlayers.runtime.executor import Executor
from nnlayers.services import services


def connect() -> None:
    BUILDER.set_default(GraphBuilder())
    services.provide(
        chooser=AttentionChooser,
        executor=Executor(),
        indexer=Indexer(),
        state_files=StateFiles(),
        loop_nest=loop_nest,
        nnabla_arguments=nnabla_arguments,
    )
