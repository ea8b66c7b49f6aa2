"""The least and the greatest of some indices, found on the device and fetched only when asked for."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..interface import Scratch
from .array import DeviceArray
from .driver import DeviceMemory

if TYPE_CHECKING:
    from .backend import CudaBackend

_SLOT_BYTES = 16
_SLOTS_PER_PAGE = 4096


class Extremes:
    """Results outlive scratch space, so they wait in reused slots: freeing memory would stall the GPU."""

    def __init__(self) -> None:
        self._free_slots: list[tuple[DeviceMemory, int]] = []

    def start(self, backend: "CudaBackend", indices: DeviceArray, scratch: Scratch) -> Callable[[], tuple[int, int]]:
        if not self._free_slots:
            page = backend.allocate(_SLOTS_PER_PAGE * _SLOT_BYTES)
            self._free_slots += [(page, page.ptr + at * _SLOT_BYTES) for at in range(_SLOTS_PER_PAGE)]
        slot = self._free_slots.pop()
        pair = DeviceArray(*slot, (2,), (indices.dtype.itemsize,), indices.dtype)

        def fetch() -> tuple[int, int]:
            least, greatest = np.frombuffer(backend.driver.to_host(pair.address, pair.nbytes), pair.dtype)
            return int(least), int(greatest)

        weakref.finalize(fetch, self._free_slots.append, slot)
        for at, kernel in enumerate(("min", "max")):
            backend.reduce(kernel, pair[at], indices, tuple(range(indices.ndim)), scratch)
        return fetch
