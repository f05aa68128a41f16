"""A convolution whose stride equals its kernel, as a product of patches and filters."""

from __future__ import annotations

import math
import operator

from nnlayers.functions.convolutions.windows import Windows, channels_first
from nnlayers.functions.linalg.products import MatMul, swap_last
from nnlayers.graph import views
from nnlayers.graph.function import Function, Specs, Variables
from nnlayers.plan.ops import SKIPPED

#: With more channels, a convolution's kernel is as fast as a product's, and copies no patches.
_MOST_CHANNELS = 8
#: A product's kernel wants rows at least this long, and a multiple of the step.
_SHORTEST_PATCH, _PATCH_STEP = 32, 8


class ProductOfPatches:
    """A base for an extension's `ConvolutionForward`. Its gradients are those of the product."""

    windows: Windows
    groups: int
    backward = Function.backward

    def accepts(self, inputs: Specs) -> bool:
        windows, channels = self.windows, inputs[0].shape[1]
        tiled = windows.stride == windows.kernel and max(windows.dilation) == self.groups == 1
        inside = not any(windows.pad) and all(map(operator.le, windows.spans, windows.input))
        patch = channels * windows.taps
        pays = channels <= _MOST_CHANNELS and patch >= _SHORTEST_PATCH and patch % _PATCH_STEP == 0
        return tiled and inside and pays and "patches" not in SKIPPED.get()

    def expand(self, inputs: Variables) -> Variables:
        (x, w), windows = inputs, self.windows
        covered = views.window(x, slice(None), slice(None), *map(slice, windows.spans))
        sizes = (n for pair in zip(windows.output, windows.kernel, strict=True) for n in pair)
        cells = views.reshape(covered, (*x.shape[:2], *sizes))
        places, taps = range(2, cells.ndim, 2), range(3, cells.ndim, 2)
        patch = math.prod(w.shape[1:])
        patches = views.reshape(views.transpose(cells, (0, *places, 1, *taps)), (-1, patch))
        y = MatMul()(patches, swap_last(views.reshape(w, (-1, patch))))
        return (channels_first(views.reshape(y, (x.shape[0], *windows.output, w.shape[0]))),)
