"""What a program can ask and change about a tensor's layout and the storage behind it."""

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from teletensor_proto import dtypes, wire
from teletensor_proto.errors import ArgumentError, DTypeError, TeletensorError, TooLargeError
from teletensor_proto.layout import Spec, dense
from teletensor_proto.ops import manipulation, params

from . import _creation, _dispatch, _tensor
from ._request import Request

if TYPE_CHECKING:
    from ._autograd.tape import Edge, Saved
    from ._tensor import Tensor

# Whether two layouts meet is a knapsack problem. This is a fraction of a second, and far more than slices need.
_MOST_OVERLAP_WORK = 1 << 20
_serials = itertools.count(1)


class Storage:
    """The client's record of one storage, which all its views share."""

    __slots__ = ("edge", "saved", "serial", "spec", "views")

    def __init__(self, spec: Spec, first_id: int) -> None:
        # A layout that fills it, and where its contents in that layout stand in the graph of gradients.
        self.spec = spec
        self.edge: Edge | None = None
        # What that graph has saved of it, by tensor id.
        self.saved: weakref.WeakValueDictionary[int, Saved] | None = None
        self.serial = next(_serials)
        # Ids and not a count, since adding and discarding are atomic, as a finalizer needs.
        self.views = {first_id}


def storage_of(x: "Tensor") -> Storage:
    """A tensor gets a record only when it is needed. Until then it is its storage's only view, and fills it."""
    if x._storage is None:
        x._storage = Storage(x._spec, x._id)
        x._storage.edge = x._edge if x._link is x._edge else None
    return x._storage


def _buffers(*tensors: "Tensor") -> list[tuple[int, bool]]:
    """For each: a number that tensors on one buffer have in common, and whether an op could reuse it."""
    queue = _dispatch.queue_of(tensors)
    queue.round_trips += 1
    return list(queue.wait(queue.submit(Request((wire.BUFFERS, [x._id for x in tensors])))).result)


def can_mut(x: "Tensor") -> bool:
    return _buffers(x)[0][1]


class _Addresses:
    """Shows NumPy a layout at made-up addresses, which it can compare but must never read."""

    def __init__(self, spec: Spec) -> None:
        size = spec.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "shape": spec.shape,
            "strides": tuple(stride * size for stride in spec.strides),
            "typestr": f"|V{size}",
            "data": (64 + spec.offset * size, True),
        }


def shares_memory(x1: "Tensor", x2: "Tensor", /) -> bool:
    """Whether some element of both is in the same memory: as in overlapping views, or a clone until a write.

    It waits once, unless the layouts or their being views of one another give the answer.
    """
    if not (isinstance(x1, _tensor.Tensor) and isinstance(x2, _tensor.Tensor)):
        raise DTypeError("takes two tensors", "shares_memory")
    for x in (x1, x2):
        x._queue.require_open()
    if x1._place != x2._place or not x1._spec.may_overlap(x2._spec):
        return False
    try:
        first, second = (np.asarray(_Addresses(x._spec)) for x in (x1, x2))
        if not np.shares_memory(first, second, _MOST_OVERLAP_WORK):  # type: ignore[arg-type]
            return False
    except np.exceptions.TooHardError:
        raise TooLargeError("these strides interleave in too many ways to tell", "shares_memory") from None
    return storage_of(x1) is storage_of(x2) or len({buffer for buffer, _ in _buffers(x1, x2)}) == 1


def as_strided(
    x: "Tensor", /, shape: int | Sequence[int], strides: int | Sequence[int], storage_offset: int | None = None
) -> "Tensor":
    """A view of the storage of `x` with any layout that stays inside it. Strides and the offset count elements.

    The offset is by default that of `x`. A view whose elements repeat cannot be written.
    """
    x = _creation.asarray(x)
    layout = {"shape": shape, "strides": strides, "storage_offset": storage_offset}
    try:
        manipulation.AS_STRIDED.infer((x._spec,), layout, x.device).outputs[0].require_within(storage_of(x).spec.nbytes)
    except TeletensorError as error:
        error.op = manipulation.AS_STRIDED.name
        raise
    return _dispatch.apply(manipulation.AS_STRIDED, x, **layout)


def _resized_spec(x: "Tensor", shape: int | Sequence[int], strides: Sequence[int] | None) -> Spec:
    x._queue.require_open()
    if x.requires_grad:
        raise ArgumentError("cannot resize a tensor that requires gradients")
    if others := len(storage_of(x).views) - 1:
        raise ArgumentError(f"its storage has {others} other view{'s' * (others > 1)}; free those, or clone it first")
    spec = dense(params.integers(shape), x.dtype, x.device)
    if strides is None:
        return spec
    if min(params.integers(strides), default=0) < 0:
        raise ArgumentError(f"strides {tuple(strides)} cannot be negative")
    return manipulation.AS_STRIDED.infer((spec,), {"shape": shape, "strides": strides}, x.device).outputs[0]


def resize(x: "Tensor", shape: int | Sequence[int], strides: Sequence[int] | None) -> None:
    try:
        spec = _resized_spec(x, shape, strides)
    except TeletensorError as error:
        error.op = "resize_"
        raise
    flat = x.reshape(-1) if x.is_contiguous() and not x.storage_offset else x.reshape(-1, copy=True)
    if spec.extent > x.size:
        blank: Any = {dtypes.STRING: "", dtypes.BYTES: b""}.get(x.dtype, 0)
        added = _creation.tensor_from(blank, x.dtype, x._place)
        flat = _dispatch.apply(manipulation.CONCAT, flat, as_strided(added, spec.extent - x.size, 0))
    resized = as_strided(flat, spec.shape, spec.strides)
    if resized._storage is not x._storage:
        x._queue.round_trips += 1
        x._queue.wait(x._queue.submit(Request((wire.DESCRIBE, (resized._id,)))))
    take_over(x, resized)


def take_over(x: "Tensor", source: "Tensor") -> None:
    """Make `x` the tensor that `source` is, and free what it was."""
    for field in ("_id", "_spec", "_storage", "_owner", "_edge", "_link"):
        old = getattr(x, field)
        setattr(x, field, getattr(source, field))
        setattr(source, field, old)
    source.free()
