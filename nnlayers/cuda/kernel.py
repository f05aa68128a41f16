"""Kernel: CUDA source specialised by constants, with its launch size."""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.cuda import device
from nnlayers.graph.context import COMPUTE_TYPES, Context
from nnlayers.graph.spec import DType, Spec
from nnlayers.ir.sizes import Size, lifted, varies
from nnlayers.ir.symbols import as_int, divisor, most, of_numbers
from nnlayers.plan.family import varying

VECTOR_BYTES = 16
WARP = 32
_FOLDER = Path(__file__).parent / "kernels"
_LARGEST_INT = 2**31 - 1
C_NAMES: dict[DType, str] = {
    COMPUTE_TYPES["bfloat16"]: "bfloat16",
    np.dtype(np.float16): "float16",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    np.dtype(bool): "bool",
    np.dtype(np.int8): "signed char",
    np.dtype(np.int16): "short",
    np.dtype(np.int32): "int",
    np.dtype(np.int64): "long long",
    np.dtype(np.uint8): "unsigned char",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.uint32): "unsigned",
    np.dtype(np.uint64): "unsigned long long",
}


@functools.cache
def read_source(file: str | Path) -> str:
    """A file in `kernels/`, or at an absolute path."""
    return (_FOLDER / file).read_text(encoding="utf-8")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def launch_size(elements: int) -> tuple[int, int]:
    """Blocks and threads for one thread an element. Small jobs get small blocks, to spread out."""
    threads = as_int(_block_threads(elements))  # Not a Size, since a source may need it.
    return ceil_div(elements, threads), threads


@of_numbers
def _block_threads(elements: int) -> int:
    return min(256, max(WARP, power_of_two_above(ceil_div(elements, 128))))


def index_type(*specs: Spec) -> DType:
    """int32 if it reaches every element of every array with room to spare, and else int64."""
    spans = (sum(n * abs(step) for n, step in zip(s.shape, s.strides, strict=True)) for s in specs)
    reach = most(*spans, *(spec.size for spec in specs))
    return np.dtype(np.int32 if reach < _LARGEST_INT // 2 else np.int64)


def vector_width(length: int, dtype: DType) -> int:
    """How many elements of a contiguous, aligned line of `length` one access can move."""
    return divisor(length, VECTOR_BYTES // dtype.itemsize)


def _declaration(name: str, value: Any) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {C_NAMES[value]};"
    if isinstance(value, (bool, np.bool_)):
        return f"constexpr bool {name} = {str(bool(value)).lower()};"
    if varies(value):
        return f"#define {name} {value}"
    if isinstance(value, (int, np.integer)):
        kind = "int" if abs(int(value)) <= _LARGEST_INT else "long long"
        return f"constexpr {kind} {name} = {value};"
    if isinstance(value, float) and math.isfinite(value):
        return f"constexpr double {name} = {float(value)!r};"
    if isinstance(value, tuple):
        return ("\n" if varies(*value) else " ").join(
            _declaration(f"{name}_{i}", item) for i, item in enumerate(value)
        )
    raise TypeError(f"kernel constant {name} must be a dtype, finite number or tuple: {value!r}")


def full_source(body: str, real: DType, **constants: Any) -> str:
    """`body` after the prelude and the constants."""
    declarations = [_declaration(name, value) for name, value in constants.items()]
    prelude = (
        read_source("intrinsics.cuh"),
        _declaration("real", real),
        read_source("prelude.cuh"),
    )
    return "\n".join((*prelude, *declarations, body))


def family_sizes(kernel: str, **sizes: int | tuple[int, ...]) -> dict[str, Any]:
    """Constants for a Kernel, of which those that vary in its family become launch arguments.

    Its source must not need them at compile time, and must use the macros of `launch_sizes.cuh`.
    """
    rows = {name: x if isinstance(x, tuple) else (x,) for name, x in sizes.items()}
    divisors = iter(varying((kernel, *rows), [n for row in rows.values() for n in row]))
    rows = {k: tuple(Size(n) if next(divisors) else n for n in row) for k, row in rows.items()}
    return {name: row if isinstance(sizes[name], tuple) else row[0] for name, row in rows.items()}


def _launch_argument(position: int, value: int) -> str:
    return f"(({'int' if abs(value) <= _LARGEST_INT else 'long long'})launch_sizes[{position}])"


class Kernel:
    """An `extern "C" __global__` function, which compiles in the background from now on.

    Its source follows `prelude.cuh`, in which `real` is the context's arithmetic type. Each of
    `constants` is declared before it: a dtype as a type, a number as a constexpr, and a tuple as
    NAME_0, NAME_1 and so on. Call it with arrays, and with NumPy scalars of the right types.
    The option `shared_bytes` is each block's dynamic shared memory.
    """

    def __init__(
        self,
        context: Context,
        source: str,
        name: str,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        **constants: Any,
    ) -> None:
        shared_bytes = constants.pop("shared_bytes", 0)
        real = constants.pop("real", context.wide_dtype)
        self._sizes: list[int] = []
        if "LOAD_SIZES" in source:
            head = "".join(f"{_declaration(name, value)}\n" for name, value in constants.items())
            text, self._sizes = lifted(head + source, _launch_argument)
            source = f"#define SIZES {len(self._sizes)}\n{read_source('launch_sizes.cuh')}{text}"
            constants = {}
        self.source = full_source(source, real, **constants)
        self.grid, self.block = _dim3(grid), _dim3(block)
        self._launch = device.gpu_of(context).load(self.source, name, shared_bytes)

    @classmethod
    def from_file(
        cls,
        context: Context,
        file: str | Path,
        name: str,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        **constants: Any,
    ) -> Kernel:
        """As the constructor, from a built-in file's name or from an absolute path."""
        return cls(context, read_source(file), name, grid, block, **constants)

    def __call__(self, *arguments: Any) -> None:
        if self._sizes:
            arguments += (by_value([n % 2**64 for n in self._sizes]),)
        if all(self.grid):
            self._launch(self.grid, self.block, arguments)


def by_value(words: Sequence[int]) -> np.ndarray:
    """An argument for a parameter of type `Words<N>`: addresses, and the bits of numbers."""
    return np.frombuffer(array.array("Q", words or [0]), _words_type(len(words) or 1))


@functools.lru_cache(1024)
def _words_type(count: int) -> DType:
    return np.dtype([("words", np.uint64, (count,))])


def _dim3(size: int | Sequence[int]) -> device.Dim3:
    x, y, z, *_ = *((size,) if isinstance(size, int) else size), 1, 1
    return x, y, z


def index_constants(*specs: Spec) -> dict[str, DType]:
    """`Index` and its unsigned twin `Count`, by which dividing is cheaper."""
    index = index_type(*specs)
    return {"Index": index, "Count": np.dtype(f"u{index.itemsize}")}
