"""Convolution on the GPU without cuDNN: tiled products, channels-last."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from nnlayers.cuda import device, epilogue, tiles
from nnlayers.cuda.kernel import Kernel, index_constants, read_source
from nnlayers.cuda.pooling import window_constants
from nnlayers.cuda.tensor_cores.problems import HasRival, large_problem
from nnlayers.functions.convolutions import convolution
from nnlayers.functions.convolutions.patches import ProductOfPatches
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph import views
from nnlayers.graph.function import Arrays, Specs, Variables
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import Spec, channels_last, dense_strides
from nnlayers.ir.kernel import plain_store
from nnlayers.plan.epilogue import TakesEpilogue
from nnlayers.plan.family import generalised
from nnlayers.plan.layout import Layouts
from nnlayers.plan.stage import ReplaysSetup
from nnlayers.transforms.sample_gradients import SampleWeightGrads

_PIXEL = "Index image, Index channel, Point p"
#: Groups with this many channels on both sides fill the tiles of cuDNN's kernels.
_WIDE_GROUP = 32


class _Tiled(ReplaysSetup, convolution.ConvolutionPart):
    part: ClassVar[int]

    def accepts(self, inputs: Specs) -> bool:
        return len(self.windows.kernel) <= 3

    def layouts(self, inputs: Specs) -> Layouts:
        order = channels_last(inputs[0].ndim)
        return Layouts([order, order], [order])

    def _kernel(self, specs: Specs, tiling: tiles.Tiling, finish: str = "") -> Kernel:
        """`specs` are those of x, w and y."""
        strides: dict[str, Any] = {}
        for name, spec in zip("XY", specs[::2], strict=True):
            steps = dense_strides(spec.shape, channels_last(spec.ndim))
            strides[name] = (*steps[:2], *(0,) * (5 - spec.ndim), *steps[2:])
        x, w, y = specs
        maps, channels = y.shape[1] // self.groups, w.shape[1]
        fetched = [
            ((x, channels), (w, channels)),
            ((y, maps), (w, channels)),
            ((x, channels), (y, maps)),
        ]
        headers = read_source("windows.cuh") + read_source("tiled_product.cuh")
        return Kernel(
            self.context,
            f"#define PART {self.part}\n{headers}{finish}{read_source('convolution.cu')}",
            "convolve",
            tiling.blocks,
            tiles.THREADS,
            T=self.context.dtype,
            IN=channels,
            OUT=maps,
            GROUPS=self.groups,
            LANES=tuple(tiles.fetch_lanes(*operand) for operand in fetched[self.part]),
            **index_constants(*specs),
            **tiling.constants(f"convolution {self.part}", **strides),
            **window_constants(self.windows),
        )


class _TiledImages(HasRival, TakesEpilogue, _Tiled):
    """The two parts whose result is a batch of images."""

    def setup(self, inputs: Specs) -> Specs:
        (result,) = super().setup(inputs)
        plain = plain_store(result.shape, result.dtype, self.context.wide_dtype)
        self._finish = generalised(self.epilogue) if self.epilogue else plain
        channels = result.shape[1]
        tiling = tiles.tiling(
            result.size // channels,
            channels // self.groups,
            inputs[0].shape[1] // self.groups * self.windows.taps,
            self.groups,
            self.context.wide_dtype,
            device.gpu_of(self.context).processors,
        )
        coordinates = ("image", "channel", *("p.z", "p.y", "p.x")[5 - result.ndim :])
        finish = epilogue.epilogue_source(self._finish, coordinates, _PIXEL)
        self.kernel = self._kernel(self.roles_of(inputs, (result,)), tiling, finish)
        return (result,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        operands = epilogue.epilogue_operands(self._finish, inputs[2:], self.context)
        self.kernel(*inputs[:2], *outputs, operands)


class ConvolutionForwardCuda(_TiledImages, convolution.ConvolutionForward, extension="cuda"):
    part = 0


class ConvolutionInputGradCuda(_TiledImages, convolution.ConvolutionInputGrad, extension="cuda"):
    part = 1


class ConvolutionWeightGradCuda(convolution.ConvolutionWeightGrad, extension="cuda"):
    accepts = _Tiled.accepts

    def expand(self, inputs: Variables) -> Variables:
        return _WeightGradShares(self.windows, self.groups, 1).summed(inputs)


class LargeWeightGradCuda(
    HasRival, convolution.ConvolutionWeightGrad, extension="cuda", priority=1
):
    """It has no kernel, since `use_tensor_cores` replaces its stage."""

    layouts = _Tiled.layouts

    def accepts(self, inputs: Specs) -> bool:
        order, specs = channels_last(inputs[0].ndim), (*inputs, *self.setup(inputs))
        x, dy, dw = (Spec(s.shape, s.dtype, dense_strides(s.shape, order)) for s in specs)
        return large_problem(self, (x, dy), dw) is not None


class SampleWeightGradsCuda(SampleWeightGrads, extension="cuda"):
    def accepts(self, inputs: Specs) -> bool:
        is_wide = min(x.shape[1] for x in inputs) >= _WIDE_GROUP * self.groups
        return len(self.windows.kernel) <= 3 and not (is_wide and self.context.extension == "cudnn")

    def expand(self, inputs: Variables) -> Variables:
        return _WeightGradShares(self.windows, self.groups, self.samples).summed(inputs)


class _WeightGradShares(convolution.ConvolutionPart):
    """Each sample's weight gradient over several parts of its pixels, which fill the GPU."""

    def __init__(self, windows: Windows, groups: int, samples: int) -> None:
        super().__init__(windows, groups)
        self.samples = samples

    def summed(self, inputs: Variables) -> Variables:
        shares = self(*inputs)
        _, batches, _, channels, maps = shares.shape
        total = views.transpose(reduce("sum", shares, (0,)), (0, 1, 4, 3, 2))
        return (views.reshape(total, (batches * maps, channels, *self.windows.kernel)),)

    def setup(self, inputs: Specs) -> Specs:
        x, dy = inputs
        channels, maps = x.shape[1] // self.groups, dy.shape[1] // self.groups
        pixels = dy.shape[0] // self.samples * math.prod(self.windows.output)
        processors, real = device.gpu_of(self.context).processors, self.context.wide_dtype
        batches = self.samples * self.groups
        sizes = (channels * self.windows.taps, maps, pixels, batches)
        self._tiling = tiles.tiling(*sizes, real, processors, can_split=True).split(processors)
        return (Spec((self._tiling.splits, batches, self.windows.taps, channels, maps), real),)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return 2 * math.prod(self._tiling[:4])


class _WeightGradSharesCuda(_Tiled, _WeightGradShares, extension="cuda"):
    part = 2

    def layouts(self, inputs: Specs) -> Layouts:
        return Layouts(super().layouts(inputs).inputs, [tuple(range(5))])

    def setup(self, inputs: Specs) -> Specs:
        (x, dy), (shares,) = inputs, super().setup(inputs)
        maps = self.samples * dy.shape[1]
        w = Spec((maps, x.shape[1] // self.groups, *self.windows.kernel), x.dtype)
        self.kernel = self._kernel((x, w, dy), self._tiling)
        return (shares,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs)


class PatchesCuda(ProductOfPatches, convolution.ConvolutionForward, extension="cuda", priority=3):
    pass
