"""The `cudnn` extension. Importing this registers its subclasses."""

from __future__ import annotations

from importlib.util import find_spec

from nnlayers.cuda.cudnn import attention, channels, convolutions, depthwise, strides  # noqa: F401
from nnlayers.cuda.device import INSTALL_HINT, GpuUnavailableError
from nnlayers.cuda.extension import CudaExtension
from nnlayers.graph.context import Context


class CudnnExtension(CudaExtension):
    name = "cudnn"
    chain = ("cudnn", "cuda", "numpy")
    generates_kernels = False

    def check(self, context: Context) -> None:
        super().check(context)
        if find_spec("cudnn") is None:
            raise GpuUnavailableError(f"the cudnn extension needs cuDNN's frontend: {INSTALL_HINT}")
