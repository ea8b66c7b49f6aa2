"""Devices: kernels and raw memory behind the interface in `interface.py`."""

import logging
import re

from .cpu import CpuBackend
from .interface import Backend

log = logging.getLogger(__name__)


class DeviceError(Exception):
    """The device that was asked for cannot be used; the message says why."""


def open_backend(device: str, threads: int | None = None) -> Backend:
    """The backend for `auto`, `cpu`, `cuda` or `cuda:N`."""
    name = device.strip().lower()
    if name == "cpu":
        return CpuBackend(threads)
    if name == "auto":
        try:
            return _open_cuda(0)
        except DeviceError as error:
            log.info("no GPU taken: %s", error)
            return CpuBackend(threads)
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name):
        return _open_cuda(int(match[1] or 0))
    raise DeviceError(f"unknown device {device!r}; use auto, cpu or cuda:N")


def _open_cuda(ordinal: int) -> Backend:
    from .cuda import CudaUnavailableError, open_cuda

    try:
        return open_cuda(ordinal)
    except CudaUnavailableError as error:
        raise DeviceError(f"cannot use cuda:{ordinal}: {error}") from error
