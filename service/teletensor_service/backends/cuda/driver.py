"""All that the backend asks of a GPU. Work runs in the order in which it is given."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from teletensor_proto.dtypes import DType
from teletensor_proto.layout import Shape
from teletensor_proto.wire import Bytes

# Threads in every block of every kernel.
BLOCK = 256


class CudaUnavailableError(Exception):
    """The GPU cannot be used; the message names the cause and the way out."""


class DeviceMemory(Protocol):
    """Freed when the last reference goes, but not before the work that was already given has run."""

    @property
    def ptr(self) -> int: ...


class Matrices(NamedTuple):
    """Evenly spaced row-major matrices, or the transposes of such. Strides count elements."""

    address: int
    transposed: bool
    row_stride: int
    batch_stride: int


class Gemm(NamedTuple):
    """`batch` products of (rows, inner) by (inner, columns), summed in float32 or wider."""

    dtype: DType
    batch: int
    rows: int
    inner: int
    columns: int
    left: Matrices
    right: Matrices
    # Never transposed.
    out: Matrices


class Library(NamedTuple):
    """An array module with NumPy's `linalg` and `fft`, whose arrays are on the device."""

    xp: Any
    # Gives its array over the contiguous elements at an address, without a copy.
    array_at: Callable[[int, Shape, DType], Any]


class Launcher(Protocol):
    def __call__(self, blocks: int, parameter: bytes) -> None:
        """Start a kernel with the bytes of its one parameter."""


class Driver(Protocol):
    description: str

    def attach(self) -> None:
        """Make the device current in the calling thread."""

    def free_bytes(self) -> int: ...

    def allocate(self, nbytes: int) -> DeviceMemory:
        """At least 64-byte aligned. Raises MemoryError if the device has no room."""

    def to_device(self, address: int, data: Bytes) -> None:
        """`data` may change once this returns."""

    def to_host(self, address: int, nbytes: int) -> bytes:
        """Waits for the work before it."""

    def load(self, source: str) -> Launcher:
        """Compile a kernel. It is unloaded when the launcher goes, which must not be while it runs."""

    def has_gemm(self, dtype: DType) -> bool: ...

    def gemm(self, product: Gemm) -> None:
        """Lengths and row strides fit a signed 32-bit integer."""

    def library(self, allocate: Callable[[int], DeviceMemory]) -> AbstractContextManager[Library]:
        """Inside the block, the library takes its memory from `allocate`, and raises NumPy's LinAlgError.

        Afterwards it uses none of that memory. Calls may wait for the device.
        """

    def synchronize(self) -> None: ...
