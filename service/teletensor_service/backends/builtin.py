"""The entry points of the backends that come with teletensor. Each imports its backend only when it is opened."""

from .interface import Backend, DeviceError


def open_cpu(ordinal: int | None, threads: int | None) -> Backend:
    from .cpu import CpuBackend

    return CpuBackend(threads, "cpu" if ordinal is None else f"cpu:{ordinal}")


def open_cuda(ordinal: int | None, threads: int | None) -> Backend:
    from . import cuda

    try:
        return cuda.open_cuda(ordinal or 0)
    except cuda.CudaUnavailableError as error:
        raise DeviceError(str(error)) from error
