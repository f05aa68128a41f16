"""Runs the passes in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from nnlayers.graph.storage import Storage
from nnlayers.plan.blocks import work_in_blocks
from nnlayers.plan.bundle import bundle
from nnlayers.plan.epilogue import absorb_epilogues, redirect_outputs, rewrite_stages
from nnlayers.plan.fuse import fuse
from nnlayers.plan.indices import keep_indices_exact
from nnlayers.plan.layout import lay_out
from nnlayers.plan.lower import lower
from nnlayers.plan.ops import SKIPPED
from nnlayers.plan.overlap import overlap_collectives
from nnlayers.plan.overwrite import protect_old_values
from nnlayers.plan.recompute import repeat_marked
from nnlayers.plan.siblings import merge_siblings
from nnlayers.plan.simplify import merge_common, remove_dead, rewrite
from nnlayers.plan.slices import join_slices
from nnlayers.plan.stage import Stage
from nnlayers.plan.trace import Trace
from nnlayers.plan.transfer import insert_transfers
from nnlayers.plan.transposes import transpose_products

T = TypeVar("T")

#: The passes that only optimise, and so can be skipped.
OPTIONAL_PASSES = (
    *("patches", "slices", "siblings", "blocks", "simplify"),
    *("fuse", "rematerialize", "epilogue", "overlap", "bundle", "reuse"),
)
#: An observer is given each pass's name and its result: a Graph, or a list of stages.
Observer = Callable[[str, Any], None]


def run_passes(
    trace: Trace, native: bool, show: Observer | None = None
) -> tuple[list[Stage], list[Storage], frozenset[int]]:
    """The stages, their constants, and the user's nodes that they compute. Compiles nothing."""
    options = trace.job.options

    def on(name: str) -> bool:
        return name not in options.skip

    def shown(name: str, result: T) -> T:
        if show:
            show(name, result)
        return result

    with SKIPPED.scope(options.skip):
        graph, constants = lower(trace, native)
    graph = shown("differentiate", keep_indices_exact(remove_dead(graph), native))
    computed_nodes = frozenset(op.origin.node for op in graph.ops if op.primal)
    if on("simplify"):
        graph = transpose_products(merge_common(graph), native)
    if on("slices"):
        graph = shown("slices", join_slices(graph, native))
    # Unfused, these two would only add copies.
    if on("siblings") and on("fuse"):
        graph = shown("siblings", merge_siblings(graph, native))
    # A split plan learns the loss's gradient only after the forward has ended.
    if on("blocks") and on("fuse") and not options.split:
        graph = shown("blocks", work_in_blocks(graph, native))
    if on("simplify"):
        graph = shown("simplify", rewrite(graph))
    graph = shown("recompute", repeat_marked(graph))
    stages = shown("layout", lay_out(graph, options.split))
    stages = shown("transfer", insert_transfers(stages))
    stages = fuse(stages, merge=on("fuse"), rematerialize=on("rematerialize"), split=options.split)
    shown("fuse", stages)
    stages = rewrite_stages(stages, may_fuse=on("epilogue"))
    if on("epilogue"):
        stages = shown("epilogue", redirect_outputs(absorb_epilogues(stages)))
    stages = protect_old_values(stages)
    if on("overlap"):
        stages = shown("overlap", overlap_collectives(stages))
    if on("bundle"):
        stages = shown("bundle", bundle(stages))
    return stages, constants, computed_nodes
