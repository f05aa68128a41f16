"""Matrix products on the GPU: cuBLASLt, or an own kernel where they are small or it has none."""

from __future__ import annotations

from nnlayers.cuda import device, epilogue, tiles
from nnlayers.cuda.kernel import Kernel, index_constants, read_source
from nnlayers.cuda.tensor_cores.problems import HasRival
from nnlayers.functions.linalg.products import MatMul
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.expression import argument
from nnlayers.ir.kernel import KernelIR, plain_store
from nnlayers.ir.symbols import estimate
from nnlayers.plan.epilogue import TakesEpilogue
from nnlayers.plan.family import generalised
from nnlayers.plan.stage import ReplaysSetup, SharesSetup, takes_addresses

#: Up to here a launch's overhead outweighs what tensor cores gain.
SMALL_FLOPS = 1 << 24
_SHORT_SUM = 1024


class TiledMatMulCuda(ReplaysSetup, HasRival, TakesEpilogue, MatMul, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (a, b), (y,) = inputs, super().setup(inputs)
        plain = plain_store(y.shape, y.dtype, self.context.wide_dtype)
        self._finish = generalised(self.epilogue) if self.epilogue else plain
        batches, m, n = (1, *y.shape)[-3:]
        processors = device.gpu_of(self.context).processors
        tiling = tiles.tiling(m, n, a.shape[-1], batches, self.context.wide_dtype, processors)
        coordinates = ("batch", "m", "n")[-y.ndim :]
        finish = epilogue.epilogue_source(
            self._finish, coordinates, "Index batch, Index m, Index n"
        )
        self.kernel = Kernel(
            self.context,
            read_source("tiled_product.cuh") + finish + read_source("matmul.cu"),
            "matmul",
            tiling.blocks,
            tiles.THREADS,
            T=a.dtype,
            ALONG_K=(a.strides[-1] == 1, b.strides[-2] == 1),
            LANES=(_lanes(a, along=-1), _lanes(b, along=-2)),
            **index_constants(a, b, y),
            **tiling.constants("matmul", A=(0, *a.strides)[-3:], B=(0, *b.strides)[-3:]),
        )
        return (y,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        operands = epilogue.epilogue_operands(self._finish, inputs[2:], self.context)
        self.kernel(*inputs[:2], *outputs, operands)


class MatMulCuda(SharesSetup, HasRival, TakesEpilogue, MatMul, extension="cuda", priority=1):
    by_library = True

    def accepts(self, inputs: Specs) -> bool:
        a, b = inputs
        small = (
            estimate(2 * a.size * b.shape[-1]) <= SMALL_FLOPS
            and estimate(a.shape[-1]) <= _SHORT_SUM
        )
        return not small and device.gpu_of(self.context).has_libraries

    def can_apply(self, epilogue: KernelIR) -> bool:
        """cuBLASLt can add a row of biases, or store a 16-bit product as float32."""
        (result,), (store,), bias = epilogue.results, epilogue.stores, epilogue.loads[-1]
        if result is argument(0):
            return store.dtype == self.context.wide_dtype
        is_row = bias.strides == (0, 1) and bias.alignment >= 16
        same_type = bias.dtype == store.dtype == self.context.dtype
        return result is argument(0) + argument(1) and is_row and same_type

    def setup(self, inputs: Specs) -> Specs:
        from nnlayers.cuda.libraries.cublas import product

        (y,) = super().setup(inputs)
        stored = Spec(y.shape, self.epilogue.stores[0].dtype) if self.epilogue else y
        has_bias = bool(self.epilogue and self.epilogue.loads[1:])
        self._product = product(self.context, *inputs, stored, has_bias)
        return y, Spec((max(self._product.workspace_bytes, 1),), "uint8")

    @takes_addresses
    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self._product.run(list(map(device.gpu_of(self.context).address, inputs + outputs)))


def _lanes(x: Spec, along: int) -> int:
    """The kernel reads along k, which is axis `along`, if that is contiguous, and else across."""
    axis = (along if x.strides[along] == 1 else -3 - along) % x.ndim
    steps = (step for other, step in enumerate(x.strides) if other != axis)
    return tiles.fetch_lanes(x, x.shape[axis], *steps) if x.strides[axis] == 1 else 1
