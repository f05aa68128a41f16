"""The `cuda` extension: CuPy raw kernels, cuBLASLt, and replay as CUDA graphs.

Importing it needs neither CuPy nor a GPU, so kernel source can be made and compiled anywhere.
"""

from nnlayers.cuda.flow import Flow
from nnlayers.cuda.kernel import Kernel

__all__ = ["Flow", "Kernel"]
