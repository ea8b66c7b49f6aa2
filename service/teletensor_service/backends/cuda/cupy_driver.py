"""The driver for a real GPU, and the only module that calls CuPy.

CuPy's own pool is never used, so no array is allocated behind the engine's accounting.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType
from teletensor_proto.layout import Shape
from teletensor_proto.wire import Bytes

from .driver import BLOCK, CudaUnavailableError, DeviceMemory, Gemm, Launcher, Library
from .nvrtc import INSTALL_HINT, Compiler

# From CUDA's and cuBLAS's headers; CuPy does not export them all.
_OUT_OF_MEMORY = 2
_NO_DEVICE = 100
_COMPUTE_32F = 68  # full float32: TF32 is another compute type
_COMPUTE_64F = 70
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}

_FIRST_WITH_BFLOAT16_GEMM = 80


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"cannot be imported ({error})"
        raise CudaUnavailableError(f"CuPy {cause}; {INSTALL_HINT}") from error
    return cupy


def _import_cublas() -> Any:
    try:
        from cupy.cuda import cublas
    except ImportError as error:
        raise CudaUnavailableError(f"cuBLAS cannot be loaded ({error}); {INSTALL_HINT}") from error
    return cublas


def _count_devices(runtime: Any) -> int:
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            return 0
        cause = explain_driver(runtime.driverGetVersion(), runtime.runtimeGetVersion(), str(error))
        raise CudaUnavailableError(cause) from error


def explain_driver(driver_version: int, runtime_version: int, error: str) -> str:
    """Why CUDA does not start. A version is 1000 * major + 10 * minor, and 0 where there is no driver."""
    if driver_version == 0:
        return "no NVIDIA driver was found; install one, or start the container with `--gpus all`"
    supported, needed = driver_version // 1000, runtime_version // 1000
    if supported < needed:
        return f"update the NVIDIA driver: it supports CUDA {supported}, but CuPy was built for CUDA {needed}"
    return f"CUDA does not start: {error}"


def require_device(ordinal: int, count: int) -> None:
    if count == 0:
        raise CudaUnavailableError("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if not 0 <= ordinal < count:
        present = "is 1 GPU, cuda:0" if count == 1 else f"are {count} GPUs, cuda:0 to cuda:{count - 1}"
        raise CudaUnavailableError(f"there is no such device: there {present}")


class CupyDriver:
    def __init__(self, ordinal: int) -> None:
        self._cupy = _import_cupy()
        self._cuda = self._cupy.cuda
        self._runtime = self._cuda.runtime
        self._ordinal = ordinal
        require_device(ordinal, _count_devices(self._runtime))
        self._runtime.setDevice(ordinal)
        properties = self._runtime.getDeviceProperties(ordinal)
        self._capability: int = 10 * properties["major"] + properties["minor"]
        self.description = f"{properties['name'].decode()}, compute capability {self._capability / 10}"
        self._compiler = Compiler(self._capability)
        self._stream = self._cuda.Stream(non_blocking=True)
        self._cublas = _import_cublas()
        # A handle of our own, whose math mode nothing else can change. It lasts as long as the process.
        self._handle = self._cublas.create()
        self._cublas.setMathMode(self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def attach(self) -> None:
        self._runtime.setDevice(self._ordinal)

    def free_bytes(self) -> int:
        with self._cuda.Device(self._ordinal):
            free, _total = self._runtime.memGetInfo()
        return int(free)

    def allocate(self, nbytes: int) -> DeviceMemory:
        try:
            # Plain cudaMalloc, not CuPy's pool. The cudaFree that ends it waits for the device.
            memory: DeviceMemory = self._cuda.Memory(nbytes)
        except self._runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(str(error)) from None
            raise
        return memory

    def to_device(self, address: int, data: Bytes) -> None:
        # CUDA has read pageable memory, into a staging buffer at least, by the time that it returns.
        host = np.frombuffer(data, np.uint8)
        kind = self._runtime.memcpyHostToDevice
        self._runtime.memcpyAsync(address, host.ctypes.data, host.nbytes, kind, self._stream.ptr)

    def to_host(self, address: int, nbytes: int) -> bytes:
        host = np.empty(nbytes, np.uint8)
        kind = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(host.ctypes.data, address, nbytes, kind, self._stream.ptr)
        self.synchronize()
        return host.tobytes()

    def load(self, source: str) -> Launcher:
        module = self._cuda.Module()
        module.load(self._compiler.compile(source))
        function, stream = module.get_function("run"), self._stream

        def launch(blocks: int, parameter: bytes) -> None:
            # CuPy passes a NumPy array of one element by value.
            function((blocks,), (BLOCK,), (np.frombuffer(parameter, f"V{len(parameter)}"),), stream=stream)

        return launch

    def has_gemm(self, dtype: DType) -> bool:
        name = dtypes.name_of(dtype)
        return name in _DATA_TYPES and (name != "bfloat16" or self._capability >= _FIRST_WITH_BFLOAT16_GEMM)

    def gemm(self, product: Gemm) -> None:
        with self._stream:  # CuPy gives cuBLAS the thread's current stream
            factors = np.array([1, 0], dtypes.widened(product.dtype))
            one = factors.ctypes.data
            self._cublas.gemmStridedBatchedEx(self._handle, *cublas_arguments(product, one, one + factors.itemsize))

    @contextlib.contextmanager
    def library(self, allocate: Callable[[int], DeviceMemory]) -> Iterator[Library]:
        import cupyx

        def pointer(address: int, nbytes: int, owner: DeviceMemory | None = None) -> Any:
            return self._cuda.MemoryPointer(self._cuda.UnownedMemory(address, nbytes, owner, self._ordinal), 0)

        def allocator(nbytes: int) -> Any:
            memory = allocate(nbytes) if nbytes else None
            return pointer(memory.ptr if memory else 0, nbytes, memory)

        def array_at(address: int, shape: Shape, dtype: DType) -> Any:
            return self._cupy.ndarray(shape, dtype, pointer(address, math.prod(shape) * dtype.itemsize))

        with self._stream, self._cuda.using_allocator(allocator), cupyx.errstate(linalg="raise"):
            try:
                yield Library(self._cupy, array_at)
            finally:
                self._drop_plans_that_hold_memory()

    def _drop_plans_that_hold_memory(self) -> None:
        """A cached FFT plan would go on using its work area after that has become some tensor."""
        plans = self._cupy.fft.config.get_plan_cache()
        if plans.get_curr_memsize():
            try:
                self.synchronize()
            finally:
                plans.clear()

    def synchronize(self) -> None:
        self._stream.synchronize()


def cublas_arguments(product: Gemm, alpha: int, beta: int) -> tuple[int, ...]:
    """What follows the handle in `cublasGemmStridedBatchedEx`.

    cuBLAS is column-major, so it sees each matrix transposed, and is asked for right.T @ left.T.
    """
    left, right, out = product.left, product.right, product.out
    data_type = _DATA_TYPES[dtypes.name_of(product.dtype)]
    compute_type = _COMPUTE_64F if dtypes.real_dtype(product.dtype) == dtypes.FLOAT64 else _COMPUTE_32F
    return (
        *(int(right.transposed), int(left.transposed), product.columns, product.rows, product.inner, alpha),
        *(right.address, data_type, right.row_stride, right.batch_stride),
        *(left.address, data_type, left.row_stride, left.batch_stride),
        *(beta, out.address, data_type, out.row_stride, out.batch_stride),
        *(product.batch, compute_type, _DEFAULT_ALGORITHM),
    )
