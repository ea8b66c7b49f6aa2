"""NumPy's indexing, as a view by the basic part of a key followed by a gather or scatter by its arrays."""

import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.errors import DTypeError, OutOfRangeError, shown
from teletensor_proto.ops import indexing, manipulation
from teletensor_proto.ops.indexing import ELLIPSIS, KeyItem

from . import _creation, _dispatch, _tensor

if TYPE_CHECKING:
    from ._tensor import Operand, Tensor

# Slice bounds are clipped to the axis anyway, and beyond this they would not fit the wire.
_FAR = 1 << 62


class _Selection(NamedTuple):
    view: "Tensor"
    # Integer tensors for consecutive axes of the view, starting at `axis`.
    indices: list["Tensor"]
    axis: int


def _slice_part(part: Any) -> int | None:
    try:
        return None if part is None else max(-_FAR, min(operator.index(part), _FAR))
    except TypeError:
        raise DTypeError(f"a slice takes integers or None, not {shown(part)}") from None


def _key_item(x: "Tensor", item: Any) -> "KeyItem | Tensor":
    if item is None:
        return None
    if item is ...:
        return ELLIPSIS
    if isinstance(item, slice):
        return _slice_part(item.start), _slice_part(item.stop), _slice_part(item.step)
    if isinstance(item, _tensor.Tensor | np.ndarray | list | tuple | range):
        is_empty_list = isinstance(item, list | tuple | range) and not item
        indices = _creation.tensor_from(item, dtypes.INT64 if is_empty_list else None, x._queue)
        if indices.dtype == dtypes.BOOL:
            raise OutOfRangeError("boolean masks are not supported as indices; use tt.where(mask, a, b)")
        if indices.dtype.kind not in "iu":
            raise OutOfRangeError(f"an array of indices must hold integers, not {indices.dtype}")
        return indices
    if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__"):
        raise OutOfRangeError(f"an index is an integer, a slice, ..., None or an integer array, not {shown(item)}")
    if abs(position := operator.index(item)) > _FAR:
        raise OutOfRangeError(f"index {shown(position)} is out of range")
    return position


def _select(x: "Tensor", key: Any) -> _Selection:
    items = [_key_item(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    basic = [(None, None, None) if isinstance(item, _tensor.Tensor) else item for item in items]
    view = _dispatch.apply(indexing.SLICE, x, key=basic)
    indices = [item for item in items if isinstance(item, _tensor.Tensor)]
    if not indices:
        return _Selection(view, [], 0)

    axes, axis = [], 0
    for item in items:
        if isinstance(item, _tensor.Tensor):
            axes.append(axis)
        axis += indexing.axes_left_over(basic, x.shape) if isinstance(item, str) else not isinstance(item, int)
    # As in NumPy, the selected points stay in place if arrays and integers stand side by side, and else go first.
    places = [place for place, item in enumerate(items) if isinstance(item, int | _tensor.Tensor)]
    if places[-1] - places[0] == len(places) - 1:
        return _Selection(view, indices, axes[0])
    order = (*axes, *(axis for axis in range(view.ndim) if axis not in axes))
    return _Selection(_dispatch.apply(manipulation.PERMUTE_DIMS, view, axes=order), indices, 0)


def get_item(x: "Tensor", key: Any) -> "Tensor":
    view, indices, axis = _select(x, key)
    return _dispatch.apply(indexing.INDEX, view, *indices, axis=axis) if indices else view


def set_item(x: "Tensor", key: Any, value: "Operand") -> None:
    view, indices, axis = _select(x, key)
    if isinstance(value, list | tuple | range | np.ndarray):
        value = _creation.tensor_from(value, x.dtype, x._queue)
    if isinstance(value, _tensor.Tensor):
        _dispatch.queue_of((x, value))
        # `x[key] += 1` has already written through the view that it now assigns to itself.
        if not indices and value._family is view._family and value._spec.same_elements(view._spec):
            return
        rank = view.ndim - len(indices) + max((index.ndim for index in indices), default=0)
        if value.ndim > rank and set(value.shape[: value.ndim - rank]) == {1}:
            value = value[(0,) * (value.ndim - rank)]
    if indices:
        _dispatch.apply_write(indexing.INDEX_ASSIGN, view, value, *indices, axis=axis)
    else:
        _dispatch.apply_write(indexing.ASSIGN, view, value)


def take(x: "Tensor", indices: "Tensor", /, *, axis: int | None = None) -> "Tensor":
    """The entries at `indices` along an axis, which only a 1-d tensor may leave out."""
    return _dispatch.apply(indexing.TAKE, x, indices, axis=axis)
