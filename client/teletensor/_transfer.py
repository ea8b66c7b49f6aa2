"""Data to and from the server. Small data rides in a batch; bulk data is a window of chunks in flight."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from teletensor_proto import dtypes, hostdata, wire
from teletensor_proto.dtypes import DType
from teletensor_proto.errors import DTypeError, OutOfMemoryError, format_bytes, shown
from teletensor_proto.hostdata import HostArray
from teletensor_proto.layout import dense

from . import _dispatch, _tensor
from ._queue import COST_PER_BYTE, OpQueue
from ._request import Request
from ._sites import caller_site

if TYPE_CHECKING:
    from collections.abc import Mapping

    from ._tensor import Tensor

Key = TypeVar("Key")

_INLINE_BYTES = 1 << 19
_CHUNKS_IN_FLIGHT = 12
_TENSORS_IN_BATCH = 4096


def _replies(queue: OpQueue, requests: Iterable[Request]) -> Iterator[wire.Reply]:
    """One round trip, as far as the caller can tell: later requests go out while earlier ones are answered."""
    queue.round_trips += 1
    in_flight: collections.deque[Request] = collections.deque()
    for request in requests:
        in_flight.append(queue.submit(request))
        if len(in_flight) == _CHUNKS_IN_FLIGHT:
            yield queue.wait(in_flight.popleft())
    while in_flight:
        yield queue.wait(in_flight.popleft())


def upload(queue: OpQueue, array: HostArray, dtype: DType) -> "Tensor":
    """A tensor with the array's values. The array may change once this returns."""
    dtypes.require_cast(array.dtype, dtype)
    spec = dense(array.shape, dtype, queue.device)
    tensor = _tensor.new_tensor(queue, spec)
    attrs = {"shape": spec.shape, "dtype": dtypes.name_of(dtype)}
    inline = (hostdata.cast(array, dtype).tobytes(),) if spec.nbytes <= _INLINE_BYTES else ()
    cost = 1 + sum(map(len, inline)) * COST_PER_BYTE
    queue.push(((wire.UPLOAD, (tensor._id,), inline, attrs, caller_site(1)),), cost)
    if not inline:
        hostdata.keep_chunks_mapped()
        chunks = hostdata.chunks_of(array, dtype, wire.CHUNK_BYTES)
        try:
            for _ in _replies(queue, (Request((wire.FILL, tensor._id), chunk) for chunk in chunks)):
                pass
        except BaseException:
            tensor.free()  # now, since a traceback may keep it for a long time
            raise
    return tensor


def _read_requests(tensors: Sequence["Tensor"]) -> Iterator[Request]:
    """Requests of up to a chunk each, whose replies are the tensors' bytes end to end."""
    pieces: list[tuple[int, int, int]] = []
    room = wire.CHUNK_BYTES
    for tensor in tensors:
        size, itemsize = tensor.size, tensor.dtype.itemsize
        step = wire.CHUNK_BYTES // itemsize
        # An empty tensor is asked for too, since it may carry an error.
        for start in range(0, size or 1, step):
            stop = min(start + step, size)
            if (stop - start) * itemsize > room or len(pieces) == _TENSORS_IN_BATCH:
                yield Request((wire.READ, pieces))
                pieces, room = [], wire.CHUNK_BYTES
            pieces.append((tensor._id, start, stop))
            room -= (stop - start) * itemsize
    yield Request((wire.READ, pieces))


def _read_into(queue: OpQueue, tensors: Sequence["Tensor"], arrays: Sequence[HostArray]) -> None:
    # The waiting thread copies, and with NumPy, which lets go of the GIL, so the next chunk arrives meanwhile.
    targets = collections.deque(array.reshape(-1).view(np.uint8) for array in arrays)
    for reply in _replies(queue, _read_requests(tensors)):
        data = np.frombuffer(reply.data, np.uint8)
        while data.size:
            target = targets.popleft()
            count = min(target.size, data.size)
            target[:count], data = data[:count], data[count:]
            if count < target.size:
                targets.appendleft(target[count:])


def _read_small(tensor: "Tensor") -> HostArray:
    """The commonest read, whose time is all latency."""
    queue, spec = tensor._queue, tensor._spec
    request = queue.submit(Request((wire.READ, ((tensor._id, 0, spec.size),))))
    queue.round_trips += 1
    return np.ndarray(spec.shape, spec.dtype, queue.wait(request).data).copy()


def download(tensors: Sequence["Tensor"]) -> list[HostArray]:
    if not tensors:
        return []
    if len(tensors) == 1 and tensors[0]._spec.nbytes <= _INLINE_BYTES:
        return [_read_small(tensors[0])]
    queue = _dispatch.queue_of(tuple(tensors))
    nbytes = sum(tensor._spec.nbytes for tensor in tensors)
    try:
        arrays = [np.empty(tensor.shape, tensor.dtype) for tensor in tensors]
    except MemoryError:
        raise OutOfMemoryError(f"this process has no room for the {format_bytes(nbytes)} to be read") from None
    if nbytes <= wire.CHUNK_BYTES and len(tensors) <= _TENSORS_IN_BATCH:
        _read_into(queue, tensors, arrays)
        return arrays
    hostdata.keep_chunks_mapped()
    # Copy-on-write snapshots keep another thread's write out of the middle of a read that takes many batches.
    snapshots = [_tensor.new_tensor(queue, tensor._spec) for tensor in tensors]
    new_ids, ids = [snapshot._id for snapshot in snapshots], [tensor._id for tensor in tensors]
    groups = (slice(start, start + _TENSORS_IN_BATCH) for start in range(0, len(ids), _TENSORS_IN_BATCH))
    try:
        queue.push(tuple((wire.SNAPSHOT, new_ids[group], ids[group], None, None) for group in groups), 1)
        _read_into(queue, snapshots, arrays)
    finally:
        for snapshot in snapshots:
            snapshot.free()
    return arrays


@overload
def read(tensors: "Mapping[Key, Tensor]", /) -> dict[Key, HostArray]: ...
@overload
def read(tensors: "Sequence[Tensor]", /) -> list[HostArray]: ...
def read(tensors: Any, /) -> Any:
    """Fetch a list or a dict of tensors in one round trip, as a list or a dict of NumPy arrays."""
    is_mapping = hasattr(tensors, "keys")
    if not (is_mapping or isinstance(tensors, Sequence)):
        raise DTypeError(f"takes a list or a dict of tensors, not a {type(tensors).__name__}; try into_data()", "read")
    values = list(tensors.values() if is_mapping else tensors)
    for value in values:
        if not isinstance(value, _tensor.Tensor):
            raise DTypeError(f"expected a tensor, but got {shown(value)}", "read")
    arrays = download(values)
    return dict(zip(tensors, arrays, strict=True)) if is_mapping else arrays
