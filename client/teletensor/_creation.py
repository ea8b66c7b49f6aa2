"""Functions that make a tensor from host data or from numbers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from teletensor_proto import dtypes, hostdata
from teletensor_proto.dtypes import DType, Scalar
from teletensor_proto.errors import ArgumentError, DTypeError, TeletensorError, shown
from teletensor_proto.hostdata import HostArray
from teletensor_proto.layout import dense
from teletensor_proto.ops import Op, creation, elementwise, manipulation, params

from . import _dispatch, _dtypes, _tensor, _transfer
from ._dtypes import DTypeLike
from ._queue import OpQueue
from ._session import current_queue

if TYPE_CHECKING:
    from ._tensor import Tensor


class _HoldsArraysError(Exception):
    """Nested lists hold something other than Python numbers."""


def _python_number(leaf: Any) -> Scalar:
    if isinstance(leaf, np.generic) or hasattr(leaf, "__array__"):
        raise _HoldsArraysError
    if isinstance(leaf, int | float | complex):  # a subclass, such as an IntEnum
        return int(leaf) if isinstance(leaf, int) else float(leaf) if isinstance(leaf, float) else complex(leaf)
    raise DTypeError(f"expected a number, an array or lists of them, but got {shown(leaf)}")


def _first_tensor(data: Any) -> "Tensor | None":
    if isinstance(data, list | tuple):
        return next((found for item in data if (found := _first_tensor(item)) is not None), None)
    return data if isinstance(data, _tensor.Tensor) else None


def _through_numpy(data: Any) -> HostArray:
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ArgumentError(f"the data is ragged: {error}") from None
    if array.dtype.kind in "OUS":
        raise DTypeError(f"expected a number, an array or lists of them, but got {shown(data)}")
    dtypes.as_dtype(array.dtype)
    return array


def tensor_from(data: Any, dtype: DType | None, queue: OpQueue | None) -> "Tensor":
    """`data` as a tensor. Host data goes to `queue`, or else to the current session."""
    if isinstance(data, _tensor.Tensor):
        return data if dtype is None or dtype == data.dtype else _dispatch.apply(elementwise.ASTYPE, data, dtype=dtype)
    if isinstance(data, list | tuple | range | int | float | complex) and not isinstance(data, np.generic):
        try:
            array = hostdata.from_nested(data, dtype, _dtypes.default_float, _python_number)
        except _HoldsArraysError:
            if (first := _first_tensor(data)) is not None and isinstance(data, list | tuple):
                parts = (tensor_from(item, dtype, first._queue) for item in data)
                return _dispatch.apply(manipulation.STACK, *parts)
            array = _through_numpy(data)
    else:
        array = _through_numpy(data)
    return _transfer.upload(queue or current_queue(), array, dtype or dtypes.as_dtype(array.dtype))


def require_device(device: str | None, actual: str | None = None) -> None:
    if device is not None and device != (actual := actual or current_queue().device):
        raise ArgumentError(f"there is no device {shown(device)}; the server computes on {actual!r}")


def asarray(
    obj: Any, /, *, dtype: DTypeLike | None = None, device: str | None = None, copy: bool | None = None
) -> "Tensor":
    """A tensor from a NumPy array, a number, nested lists or another tensor.

    An array keeps its dtype. Python integers become int64, and floats the default dtype. The data may change
    once this returns. A tensor is returned as it is, unless `copy=True` or its dtype differs.
    """
    try:
        wanted = None if dtype is None else _dtypes.resolve(dtype)
        is_tensor = isinstance(obj, _tensor.Tensor)
        require_device(device, obj.device if is_tensor else None)
        if copy is False and not (is_tensor and (wanted is None or wanted == obj.dtype)):
            raise ArgumentError("copy=False, but uploading or converting makes a copy")
        tensor = tensor_from(obj, wanted, None)
    except TeletensorError as error:
        error.op = error.op or "asarray"
        raise
    return tensor.clone() if copy and tensor is obj else tensor


def from_data(buffer: Any, /, shape: int | Sequence[int], dtype: DTypeLike) -> "Tensor":
    """A tensor from raw little-endian bytes in C order, such as `bytes`, a `memoryview` or an `mmap`."""
    try:
        spec = dense(params.integers(shape), _dtypes.resolve(dtype), "")
        try:
            raw = np.frombuffer(buffer, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise DTypeError(f"needs contiguous bytes: {error}") from None
        hostdata.require_byte_count(raw.size, spec)
    except TeletensorError as error:
        error.op = "from_data"
        raise
    return _transfer.upload(current_queue(), raw.view(spec.dtype).reshape(spec.shape), spec.dtype)


def _create(op: Op, *operands: Any, dtype: DTypeLike, device: str | None, **attrs: Any) -> "Tensor":
    require_device(device)
    return _dispatch.apply(op, *operands, dtype=_dtypes.resolve(dtype), **attrs)


def empty(shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: str | None = None) -> "Tensor":
    """A tensor whose values are not specified."""
    return _create(creation.EMPTY, shape=shape, dtype=float if dtype is None else dtype, device=device)


def zeros(shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: str | None = None) -> "Tensor":
    """A tensor of zeros."""
    return _create(creation.ZEROS, shape=shape, dtype=float if dtype is None else dtype, device=device)


def ones(shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: str | None = None) -> "Tensor":
    """A tensor of ones."""
    return _create(creation.ONES, shape=shape, dtype=float if dtype is None else dtype, device=device)


def full(
    shape: int | Sequence[int],
    fill_value: Scalar,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> "Tensor":
    """A tensor that holds one value. By default it has the dtype that `asarray` would give the value."""
    if dtype is None:
        dtype = getattr(fill_value, "dtype", type(fill_value))
    return _create(creation.FULL, fill_value, shape=shape, dtype=dtype, device=device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> "Tensor":
    """Evenly spaced values from `start` up to, but without, `stop`; with one argument, from 0 up to that."""
    if stop is None:
        start, stop = 0, start
    if dtype is None:
        dtype = float if any(isinstance(number, float | np.floating) for number in (start, stop, step)) else int
    return _create(creation.ARANGE, start=start, stop=stop, step=step, dtype=dtype, device=device)
