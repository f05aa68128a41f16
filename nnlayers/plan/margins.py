"""The margins around an array's pieces, which are all of it that padding has to fill."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnlayers.graph.views import Region
from nnlayers.ir.spans import length, span
from nnlayers.ir.symbols import estimate, least, most
from nnlayers.plan.stage import Ref

#: A smaller array takes less time to fill than further kernels take to start.
_FEWEST_BYTES = 4 << 20
#: The ends of shorter lines share most of their cache lines with the pieces.
_SHORTEST_LINE = 128


def margins(whole: Ref, regions: Sequence[Region]) -> list[Region]:
    """The rest of `whole`, or nothing if filling all of it is as quick.

    `regions` must make up one box, which is large.
    """
    if estimate(whole.buffer.nbytes) < _FEWEST_BYTES or not regions:
        return []
    if any(r.step != 1 or not r for region in regions for r in region):
        return []
    box = [
        span(least(n, *(r.start for r in ranges)), most(0, *(r.stop for r in ranges)))
        for n, *ranges in zip(whole.shape, *regions, strict=True)
    ]
    size = math.prod(map(length, box))
    if size != sum(math.prod(map(length, region)) for region in regions) or 2 * size < whole.size:
        return []
    found = []
    for axis, (n, inside) in enumerate(zip(whole.shape, box, strict=True)):
        if length(inside) < n and whole.strides[axis] == 1 and estimate(n) < _SHORTEST_LINE:
            return []
        later = [span(0, m) for m in whole.shape[axis + 1 :]]
        sides = span(0, inside.start), span(inside.stop, n)
        found += [(*box[:axis], side, *later) for side in sides if side]
    return found
