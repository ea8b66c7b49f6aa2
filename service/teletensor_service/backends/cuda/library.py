"""What the kernels that call the driver's array library share: its memory, and operands that it can take."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from teletensor_proto.dtypes import UINT8, DType

from ..interface import Scratch
from .array import DeviceArray

if TYPE_CHECKING:
    from .backend import CudaBackend

# cuFFT wants even real input aligned as complex numbers are.
_ALIGNMENT = 16


class _Loan:
    def __init__(self, ptr: int) -> None:
        self.ptr = ptr


class Temporaries:
    """Scratch space is not released before its kernel ends, so what the library drops is lent to it again.

    That is safe at once, since all work is on one stream.
    """

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._dropped: defaultdict[int, list[DeviceArray]] = defaultdict(list)

    def allocate(self, nbytes: int) -> _Loan:
        dropped = self._dropped[nbytes]
        block = dropped.pop() if dropped else self._scratch((nbytes,), UINT8)
        loan = _Loan(block.address)
        weakref.finalize(loan, dropped.append, block)
        return loan


@contextlib.contextmanager
def opened(backend: "CudaBackend", scratch: Scratch) -> Iterator[tuple[Any, Callable[[DeviceArray], Any]]]:
    """The array module, and a function that gives its view of a contiguous array."""
    with backend.driver.library(Temporaries(scratch).allocate) as (xp, array_at):
        yield xp, lambda array: array_at(array.address, array.shape, array.dtype)


def packed(backend: "CudaBackend", scratch: Scratch, x: DeviceArray, dtype: DType, copy: bool = False) -> DeviceArray:
    """`x` as an aligned, contiguous array of `dtype`. The cast is ours, since CuPy's would flush denormals."""
    if not copy and x.dtype == dtype and x.contiguous and x.address % _ALIGNMENT == 0:
        return x
    result: DeviceArray = scratch(x.shape, dtype)
    backend.copy(result, x)
    return result
