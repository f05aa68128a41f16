"""A scan as CUDA. A block owns some lines, and one thread owns one segment of a line.

The thread sums up its segment, merges the segments before its own, and runs again to store.
"""

from __future__ import annotations

from nnlayers.cuda.kernel import ceil_div, power_of_two_above
from nnlayers.cuda.schedules.base import CUDA, Body, declare_types, define_state, state_bytes
from nnlayers.ir.emit import Emitter
from nnlayers.ir.kernel import KernelIR, Sweep

_THREADS = 256
_ENOUGH_THREADS = 1 << 16
_SHORTEST_SEGMENT = 8


def scan_body(kernel: KernelIR) -> Body:
    (axis,), (scan,), (sweep,) = kernel.swept, kernel.reductions, kernel.sweeps
    length, lines = kernel.shape[axis], kernel.count(kernel.kept)
    # Adjacent lines are read together. A contiguous line needs its own threads for that.
    wanted = _THREADS if axis == len(kernel.shape) - 1 else ceil_div(_ENOUGH_THREADS, lines)
    segments = power_of_two_above(min(wanted, length // _SHORTEST_SEGMENT, _THREADS))
    width, span = _THREADS // segments, ceil_div(length, segments)

    out = Emitter(kernel, CUDA)
    declare_types(out, kernel.size)
    out.declare_numbers()
    out.declare_arrays()
    out.line(
        f"const Count line = Count(block) * {width} + threadIdx.x % {width};",
        f"const Index start = threadIdx.x / {width} * Index({span});",
        f"const Index end = line < {lines} ? min(start + {span}, Index({length})) : 0;",
    )
    out.unravel("line", kernel.kept)
    state, kind = out.state(scan), define_state(out, scan, 1)
    out.line(f"{kind} {state}, *const totals = ({kind}*)shared;")

    def run(sweep: Sweep) -> None:
        with out.block(f"for (Index i{axis} = start; i{axis} < end; ++i{axis})"):
            work = out.step(sweep, "0", out.storing)
            out.assign(work, out.operands() | out.states("0"), out.known)

    out.reset(scan, 1)
    if segments > 1:
        run(sweep._replace(stores=[]))
        out.line(f"totals[threadIdx.x] = {state};", "__syncthreads();")
        out.reset(scan, 1)
        earlier = f"unsigned i = threadIdx.x % {width}; i < threadIdx.x; i += {width}"
        out.line(f"for ({earlier}) {state}.merge(totals[i]);")
    run(sweep)
    shared = _THREADS * state_bytes(kernel, 1)
    return Body("\n".join(out.lines), ceil_div(lines, width), _THREADS, shared)
