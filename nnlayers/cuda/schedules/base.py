"""What the GPU's schedules share: the table for CUDA, and a kernel as a device function's body.

A body sees `arrays` (loads, stores, any scratch, extents, then Sizes), `numbers`, `block` (counted
from its own first), `shared` and `fault`.
"""

from __future__ import annotations

from typing import NamedTuple

from nnlayers.cuda.kernel import C_NAMES, ceil_div
from nnlayers.ir.emit import C_TYPES, Emitter, Language
from nnlayers.ir.expression import Expr, Kind
from nnlayers.ir.kernel import Access, KernelIR, Position
from nnlayers.ir.reducers import parts_of
from nnlayers.ir.symbols import most

CUDA = Language(
    element_type=C_NAMES.__getitem__,
    reads={},
    writes={"float16": "float16({})", "bfloat16": "bfloat16({})"},
    number="word_as<{}>(numbers[{}])",
    lanes="#pragma unroll\nfor (int lane = 0; lane < {}; ++lane)",
    part="{}.p{}",
)
_LARGEST_INT = 2**31 - 1


class Body(NamedTuple):
    text: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    scratch_bytes: int = 0
    #: How many counters, which start and end at 0, follow the scratch among the arrays.
    counters: int = 0
    #: How many blocks its registers must allow on one processor, or 0 for any number.
    resident_blocks: int = 0


def declare_types(out: Emitter, threads: int = 0) -> None:
    """`Index` and `Count` have 32 bits if every index and address fits with room to spare."""
    kernel = out.kernel
    operands: list[Access | Position] = [*kernel.accesses, *kernel.positions, *kernel.guards]
    reaches = (kernel.reach(x.strides) + abs(x.offset) for x in operands)
    counts = (kernel.count(kernel.kept), kernel.count(kernel.swept), threads)
    limits = (guard.limit or 0 for guard in kernel.guards)
    name = "int" if most(*counts, *reaches, *limits) < _LARGEST_INT // 2 else "long long"
    out.line(f"using Index = {name}; using Count = unsigned {name};")


def define_state(out: Emitter, reduction: Expr, lanes: int) -> str:
    """Define the type of `lanes` neighbouring states, which can `merge`, and return its name."""
    name = out.state(reduction).upper()
    with out.block(f"struct {name}", end=";"):
        for i, part in enumerate(parts_of(reduction)):
            out.line(f"{C_TYPES[part.kind]} p{i}[{1 if out.is_shared(part) else lanes}];")
        with out.block(f"__device__ void merge(const {name}& other)"):
            own, other = (out.parts(reduction, "lane", state) for state in ("(*this)", "other"))
            out.merge(reduction, lanes, own, other)
    return name


def state_bytes(kernel: KernelIR, lanes: int) -> int:
    """The size of the largest state, rounded up to whole words of 8 bytes."""
    sizes = (
        sum(8 if part.kind is Kind.INT else kernel.real.itemsize for part in parts_of(e))
        for e in kernel.reductions
    )
    return ceil_div(lanes * max(sizes, default=0), 8) * 8
