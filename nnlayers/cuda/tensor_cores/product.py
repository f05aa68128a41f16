"""A problem's kernel for one tiling, and the stages that run it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import WARP, Kernel, by_value, ceil_div, read_source
from nnlayers.cuda.tensor_cores.problems import Problem
from nnlayers.cuda.tensor_cores.tail_source import row_loads, tail_source
from nnlayers.cuda.tensor_cores.tails import Tail, after_sum, generated_stage, in_parts
from nnlayers.cuda.tensor_cores.tensor_maps import has_depth, tensor_map
from nnlayers.cuda.tensor_cores.tilings import BARRIER_BYTES, Tiling
from nnlayers.graph.function import Arrays, Function, Specs
from nnlayers.ir.emit import number_words
from nnlayers.plan.stage import Buffer, ComputeBound, Ref, Stage

_REGISTERS, _MOST_REGISTERS = 65536, 168
_MULTIPLYING_THREADS = 256
#: What a warpgroup that multiplies needs beside its sums.
_SPARE_REGISTERS = 32
_BAND = 16
_LONGEST_BATCH = 4
_BATCH_BYTES = 192
_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "tf32"}


class TensorCores(ComputeBound, Function):
    """Its inputs are the two operands and then the tail's loads. With no tail, it stores shares."""

    def __init__(self, problem: Problem, tiling: Tiling, tail: Tail | None, size: int) -> None:
        """`size` is the product's. The tail's arrays are left out, so that no buffer is held."""
        self.problem, self.tiling, self.size = problem, tiling, size
        self.tail = tail and tail._replace(arrays=())

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return self.problem.flops


class TensorCoresCuda(TensorCores, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        self._gpu = device.gpu_of(self.context)
        problem, tiling, tail = self.problem, self.tiling, self.tail
        reduces = bool(tail and tail.reduces_all_rows)
        self._windows = tail.windows if tail else 1
        self._numbers = number_words(tail.kernel.numbers, tail.kernel.real) if tail else []
        constants = _problem_constants(problem) | _thread_constants(problem, tiling)
        if tail:
            constants |= {
                "LANES": tail.lanes,
                "BATCH": _batch(tail, tiling),
                "STRETCH": tail.stretch,
                "STAGED_BYTES": tiling.staged_bytes(problem),
            }
        else:
            strides = (1, self.size // problem.n) if problem.is_transposed else (problem.n, 1)
            constants |= {"SHARE": self.size, "RESULT_STRIDE": strides}
        self.kernel = Kernel(
            self.context,
            self._source(),
            "product",
            tiling.blocks(problem, self._gpu.processors, reduces),
            constants["THREADS"],
            shared_bytes=tiling.shared_bytes(problem),
            TILE_M=tiling.m,
            TILE_N=tiling.n,
            STAGES=tiling.stages,
            WINDOWS=self._windows,
            SPLITS=tiling.splits,
            BAND=1 if reduces else _BAND,
            WORDS=len(tail.kernel.accesses) + len(self._numbers) if tail else 1,
            **constants,
        )
        return ()

    def _source(self) -> str:
        problem, tail = self.problem, self.tail
        forms = {
            "GATHERS": problem.gather,
            "MAKES_IMAGES": problem.images,
            "IN_SHARES": not tail,
            "REDUCES": tail and tail.kernel.reductions,
        }
        parts = [f"#define {name} {int(bool(holds))}" for name, holds in forms.items()]
        parts += [*_tables(problem), read_source("warp_mma.cuh"), read_source("product_boxes.cuh")]
        parts += [tail_source(tail) if tail else "", read_source("product_tiles.cuh")]
        if not self.tiling.hopper:
            return "\n".join([*parts, read_source("product_warps.cu")])
        instruction = _wgmma(problem, self.tiling.n)
        return "\n".join(
            [*parts, read_source("hopper.cuh"), instruction, read_source("product_hopper.cu")]
        )

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        problem, tiling = self.problem, self.tiling
        a, b, *others = map(self._gpu.address, inputs + outputs)
        # The tail's first loads are the product, which has no array.
        words = by_value([0] * self._windows + others + self._numbers if self.tail else others)
        if tiling.hopper:
            left = tensor_map(a, problem.dtype, problem.a, problem.gather, tiling.m)
            right = tensor_map(b, problem.dtype, problem.b, None, tiling.n // self._windows)
            self.kernel(left, right, words)
        else:
            self.kernel(np.uint64(a), np.uint64(b), words)


def stages_for(product: Stage, problem: Problem, tiling: Tiling, tail: Tail) -> list[Stage]:
    """What takes the place of `product` and its tail."""
    context, (result,) = product.function.context, product.outputs
    operands = product.inputs[:: -1 if problem.swapped else 1]

    def multiplying(tail: Tail | None, loads: tuple[Ref, ...], stores: tuple[Ref, ...]) -> Stage:
        function = TensorCoresCuda(problem, tiling, tail, result.size)
        function.context = context
        arrays = operands + loads, stores
        return Stage(function, "cuda", *arrays, product.phase, product.origins, len(loads))

    if tiling.in_shares:
        buffer = Buffer(tiling.splits * result.size, context.wide_dtype, result.buffer.memory)
        shares = Ref(buffer, (tiling.splits, result.size), (result.size, 1))
        return [
            multiplying(None, (), (shares,)),
            generated_stage(product, *after_sum(tail, shares)),
        ]
    merging = []
    if tail.kernel.reductions:
        blocks = tiling.blocks(problem, device.gpu_of(context).processors, reduces=True)
        parts = tail.stretch // tiling.m or blocks // tiling.counts(problem)[1]
        tail, merge, arrays = in_parts(tail, parts)
        merging = [generated_stage(product, merge, arrays)]
    count = len(tail.kernel.loads)
    return [multiplying(tail, tail.arrays[tail.windows : count], tail.arrays[count:]), *merging]


def _problem_constants(problem: Problem) -> dict[str, Any]:
    gather, images = problem.gather, problem.images
    reach = max(problem.a.reach, problem.b.reach)
    constants: dict[str, Any] = {"T": problem.dtype, "BATCHES": problem.batches}
    constants |= {"M": problem.m, "N": problem.n, "STEPS": problem.steps}
    constants["HAS_EMPTY_BATCH"] = bool(images and not all(images.taps))
    for name, operand in (("A", problem.a), ("B", problem.b)):
        constants |= {f"{name}_{field.upper()}": n for field, n in operand._asdict().items()}
    if gather:
        constants |= {"FRAME": gather.frame, "GRID": gather.grid, "START": gather.start}
        constants |= {"STRIDE": gather.stride, "HAS_DEPTH": has_depth(gather)}
        reach = max(reach, problem.a.reach // math.prod(gather.grid) * math.prod(gather.frame))
    if images:
        constants |= {"RESULT": images.extents, "CELL": images.cell}
    return constants | {"Index": np.dtype(np.int32 if reach < 2**30 else np.int64)}


def _tables(problem: Problem) -> list[str]:
    def braces(values: Iterable[Any]) -> str:
        return f"{{{', '.join(map(str, values))}}}"

    tables = {}
    if problem.gather:
        tables["unsigned short SHIFT[][3]"] = braces(map(braces, problem.gather.shifts))
    if problem.images:
        taps = problem.images.taps
        tables["int FIRST_TAP[]"] = braces(itertools.accumulate(map(len, taps), initial=0))
        tables["int FILTER_TAP[]"] = braces(itertools.chain(*taps))
    return [f"__constant__ const {name} = {values};" for name, values in tables.items()]


def _thread_constants(problem: Problem, tiling: Tiling) -> dict[str, Any]:
    if not tiling.hopper:
        threads = _MULTIPLYING_THREADS
        return {
            "THREADS": threads,
            "TAIL_THREADS": threads,
            "RESIDENT_BLOCKS": tiling.resident_blocks,
        }
    others = (1 + tiling.tail_warps) * WARP
    threads = _MULTIPLYING_THREADS + others
    each = min(_REGISTERS // threads, _MOST_REGISTERS) // 8 * 8
    sums = tiling.m * tiling.n // _MULTIPLYING_THREADS
    multiplying = each if tiling.in_shares else sums + _SPARE_REGISTERS
    left = (each * threads - multiplying * _MULTIPLYING_THREADS) // others // 8 * 8
    return {
        "THREADS": threads,
        "TAIL_THREADS": tiling.tail_warps * WARP,
        "BARRIERS_AT": tiling.shared_bytes(problem) - BARRIER_BYTES,
        "REGISTERS": (each, multiplying, left),
    }


def _batch(tail: Tail, tiling: Tiling) -> int:
    """How many rows' loads a thread has in flight. It divides its rows as evenly as it can."""
    lanes = tail.lanes
    passes = ceil_div(tiling.m, tiling.tail_warps * WARP // (tiling.n // tail.windows // lanes))
    row_bytes = sum(lanes * tail.kernel.loads[k].dtype.itemsize for k in row_loads(tail))
    most = max(1, min(_LONGEST_BATCH, _BATCH_BYTES // max(row_bytes, 1)))
    return ceil_div(passes, ceil_div(passes, most))


def _wgmma(problem: Problem, columns: int) -> str:
    """`wgmma(sums, a, b, adds)` for 64 rows by `columns`. PTX names each register."""
    count, kind = columns // 2, _PTX_TYPES[problem.dtype.name]
    shape = f"m64n{columns}k{problem.depth // 4}"
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(sums[{i // 4}][{i % 4}])' for i in range(count))
    flips = "" if kind == "tf32" else f", {1 - problem.a.along_k}, {1 - problem.b.along_k}"
    return f"""
__device__ inline void wgmma(float (&sums)[{count // 4}][4], unsigned long long a,
                             unsigned long long b, int adds) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0;"
               "wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} "
               "{{{registers}}}, %{count}, %{count + 1}, adds, 1, 1{flips}; }}"
               : {outputs}
               : "l"(a), "l"(b), "r"(adds));
}}"""
