"""Functions that rearrange or convert elements."""

from collections.abc import Sequence

from teletensor_proto.ops import elementwise, manipulation

from . import _dtypes
from ._dispatch import apply
from ._dtypes import DTypeLike
from ._tensor import Tensor


def astype(x: Tensor, dtype: DTypeLike, /) -> Tensor:
    """A copy in another dtype. Floats truncate and saturate to integers, with NaN as 0."""
    return apply(elementwise.ASTYPE, x, dtype=_dtypes.resolve(dtype))


def reshape(x: Tensor, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, in which one length may be -1. A view where the strides allow."""
    return apply(manipulation.RESHAPE, x, shape=shape, copy=copy)


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """A view whose axis `i` is axis `axes[i]` of `x`."""
    return apply(manipulation.PERMUTE_DIMS, x, axes=axes)


def broadcast_to(x: Tensor, /, shape: int | Sequence[int]) -> Tensor:
    """A view that repeats `x` to fill a shape. It cannot be written where its elements repeat."""
    return apply(manipulation.BROADCAST_TO, x, shape=shape)


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Join tensors along an axis, or flattened if `axis` is None."""
    return apply(manipulation.CONCAT, *arrays, axis=axis)


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return apply(manipulation.STACK, *arrays, axis=axis)
