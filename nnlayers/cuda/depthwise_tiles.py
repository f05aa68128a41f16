"""How a depthwise convolution's work is dealt to threads."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnlayers.cuda.kernel import WARP, ceil_div
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.spec import Shape
from nnlayers.ir.sizes import varies
from nnlayers.ir.symbols import is_symbolic

THREADS = 128
#: The most taps whose weights a thread holds at once, and the most in one row.
_MOST_TAPS, _LONGEST_ROW = 81, 40
_LONGEST_SIDE, _LONGEST_STRIDE = 16, 4
#: With more taps, arithmetic takes longer than memory does.
_FEW_TAPS = 25
#: Stands for a size that varies in a family, so that its shapes get one tile.
_ANY_SIZE = 840


class Part(enum.IntEnum):
    FORWARD = 0
    INPUT_GRAD = 1
    WEIGHT_GRAD = 2


class Tiling(NamedTuple):
    channels: int
    lanes: int
    channel_threads: int
    #: Along each of three axes: a thread's points, its unrolled taps, and an image's tiles.
    tile: Shape
    taken: Shape
    tiles: Shape
    #: Whether one tile is known to span the axis.
    spans: tuple[bool, ...]
    #: How many times a tile is walked, for the taps that are not unrolled.
    passes: int
    #: How many blocks the registers must allow on one processor.
    resident_blocks: int

    @property
    def workers(self) -> int:
        return THREADS // self.channel_threads

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.channels // self.lanes, self.channel_threads)

    def constants(self) -> dict[str, Any]:
        own = {name.upper(): value for name, value in self._asdict().items()}
        del own["TILES"], own["PASSES"]  # The kernel works these out.
        return own | {"THREADS": THREADS}


def tiling(
    windows: Windows, part: Part, channels: int, widest: int, planar: bool, words: int
) -> Tiling:
    """`widest` is the most lanes that an access can move, and a sum takes `words` registers."""
    windows, backward = windows.in_3d(), part is Part.INPUT_GRAD
    taken = _unrolled_taps(windows, backward)
    taps, sizes = math.prod(taken), windows.input if backward else windows.output
    is_free = [varies(n, m) or is_symbolic(n, m) for n, m in zip(*windows[:2], strict=True)]
    targets = [_ANY_SIZE if free else n for n, free in zip(sizes, is_free, strict=True)]
    lanes, registers, resident = _budget(part, taps * words, targets[2])
    # A row of the weight's gradient passes through shared memory, which must hold all its lanes.
    lanes = math.gcd(lanes, widest) if taken[2] * words <= _LONGEST_ROW else 1
    gaps = [d if k > 1 else 1 for k, d in zip(taken, windows.dilation, strict=True)]

    def sides(axis: int) -> range:
        """A gradient's tiles start at multiples of the stride."""
        if taken[axis] < windows.kernel[axis] or not _can_unroll(windows, axis, backward):
            return range(1, 2)
        step = windows.stride[axis] if backward else 1
        longest = min(_LONGEST_SIDE, targets[axis] + step - 1)
        if planar and axis == 2:  # Neighbouring threads must read neighbouring elements.
            longest = min(longest, 2 if targets[1] > 1 else 4)
        return range(step, max(longest, step) + 1, step)

    def counts(tile: Shape, sizes: Sequence[int] = targets) -> Shape:
        return tuple(ceil_div(n, t * g) * g for n, t, g in zip(sizes, tile, gaps, strict=True))

    def instructions(tile: Shape) -> float:
        """For one image. An access takes about four, with its test and its conversion."""
        steps = [1 / s if backward else s for s in windows.stride]
        patch = math.prod((t - 1) * s + k for t, s, k in zip(tile, steps, taken, strict=True))
        products = math.prod(tile) * taps / (math.prod(windows.stride) if backward else 1)
        return math.prod(counts(tile)) * (lanes * products + 4 * (patch + taps + math.prod(tile)))

    tiles = list(itertools.product([1], sides(1), sides(2)))
    fitting = [tile for tile in tiles if math.prod(tile) * lanes * words <= registers]
    tile = min(fitting or tiles[:1], key=instructions)
    threads = 1 if planar else _side_by_side(channels // lanes)
    spans = tuple(count == 1 for count in counts(tile))
    passes = windows.taps // taps
    return Tiling(
        channels, lanes, threads, tile, taken, counts(tile, sizes), spans, passes, resident
    )


def _side_by_side(vectors: int) -> int:
    """The most threads along the channels, of which at most an eighth are idle."""
    threads = WARP
    while 8 * (-vectors % threads) > vectors:
        threads //= 2
    return threads


def _budget(part: Part, filter_words: int, width: int) -> tuple[int, int, int]:
    """The most lanes, the registers for a tile, and the resident blocks. They were timed."""
    if filter_words <= _FEW_TAPS:
        return 4 if filter_words <= 9 else 2, 48, 3
    resident = 2 if part is Part.WEIGHT_GRAD else 3
    if filter_words > 49:
        return 1, 56, 2
    if width <= 14:  # A tile that spans its rows leaves out the padding's products.
        return 1, 98, resident
    return 2, 64 if part is Part.WEIGHT_GRAD else 32, resident


def _can_unroll(windows: Windows, axis: int, backward: bool) -> bool:
    stride = windows.stride[axis]
    return stride <= _LONGEST_STRIDE and not (backward and min(stride, windows.dilation[axis]) > 1)


def _unrolled_taps(windows: Windows, backward: bool) -> Shape:
    _, height, width = windows.kernel
    width = width if width <= _LONGEST_ROW and _can_unroll(windows, 2, backward) else 1
    height = height if height * width <= _MOST_TAPS and _can_unroll(windows, 1, backward) else 1
    return 1, height, width
