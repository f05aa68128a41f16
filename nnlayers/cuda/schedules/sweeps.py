"""What a thread can save when its part of a row stays in registers through several sweeps."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nnlayers.ir.expression import Expr, walk
from nnlayers.ir.kernel import KernelIR, Sweep


def roots_of(kernel: KernelIR, *sweeps: Sweep) -> list[Expr]:
    terms = [term for sweep in sweeps for e in sweep.reductions for term in e.args]
    return terms + [kernel.results[k] for sweep in sweeps for k in sweep.stores]


def _nodes_of(kernel: KernelIR, *sweeps: Sweep, known: Collection[Expr] = ()) -> list[Expr]:
    """What `sweeps` compute, from the results of earlier ones and from `known`."""
    return walk(roots_of(kernel, *sweeps), stop=lambda e: e.op == "part" or e in known)


def storing_early(kernel: KernelIR) -> list[Sweep]:
    """The sweeps, each with the stores that need no later one. All loads must come first."""
    sweeps, waiting = [], kernel.sweeps[-1].stores
    for i, (reductions, _) in enumerate(kernel.sweeps):
        unknown = {e for sweep in kernel.sweeps[i:] for e in sweep.reductions}
        ready = [k for k in waiting if unknown.isdisjoint(walk([kernel.results[k]]))]
        sweeps.append(Sweep(reductions, ready))
        waiting = [k for k in waiting if k not in ready]
    return sweeps


def needed_again(kernel: KernelIR, sweep: Sweep, later: Sequence[Sweep]) -> list[Expr]:
    """The last values that `sweep` computes at each point, and `later` ones would compute too."""
    own = _varying(kernel, sweep)
    return [e for e in _nodes_of(kernel, *later, known=own) if e in own and e.args]


def _varying(kernel: KernelIR, sweep: Sweep) -> set[Expr]:
    """The nodes of `sweep` that differ along the innermost axis."""
    varying = {e for e in kernel.arguments if kernel.operand(e).strides[-1]}
    for e in _nodes_of(kernel, sweep):
        if e.op != "part" and not varying.isdisjoint(e.args):
            varying.add(e)
    return varying
