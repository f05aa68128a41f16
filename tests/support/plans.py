"""The structure of a compiled step's plan."""

from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.ops import Phase
from nnlayers.plan.pipeline import run_passes
from nnlayers.plan.trace import Trace


def stages(step, phase=None):
    """Those of the next call: all, or those of "forward", "backward" or "update"."""
    return [s for s in step._plan().stages if phase is None or s.phase is Phase[phase.upper()]]


def uncompiled_stages(step):
    """As `stages`, but no kernel is set up or compiled."""
    return run_passes(Trace(step._next()[0]), native=True)[0]


def is_generated(stage):
    return isinstance(stage.function, KernelCall)


def function_names(stages):
    return [stage.function.name for stage in stages]


def node_names(stages):
    """The user's nodes whose work `stages` do, once for each stage that has a part in it."""
    return [origin.name for stage in stages for origin in stage.origins]


def extensions(stages):
    return {stage.extension for stage in stages}


def arena_bytes(step):
    return sum(step._plan().allocation.sizes.values())
