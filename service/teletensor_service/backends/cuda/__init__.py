"""The CUDA backend: generated kernels over a small driver. It imports without CuPy or a GPU."""

from .driver import CudaUnavailableError
from .startup import open_cuda

__all__ = ["CudaUnavailableError", "open_cuda"]
