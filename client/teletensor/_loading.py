"""Turns a file's entries into tensors.

The client queues every upload itself, whoever then fills it. So it owns the ids, a model that is too large is refused
before its bytes move, and after an error or Ctrl-C it can free all that there is.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from teletensor_proto import dtypes, files, hostdata, wire
from teletensor_proto.dtypes import DType, Kind
from teletensor_proto.errors import DTypeError, FileFormatError, OutOfMemoryError, TeletensorError, format_bytes, shown
from teletensor_proto.files import Entry, Stored, listing
from teletensor_proto.files.entries import assembled
from teletensor_proto.ops.elementwise import ASTYPE
from teletensor_proto.ops.objects import UNPACK

from . import _dispatch, _storage, _transfer
from ._progress import progress
from ._request import Request
from ._session import Place
from ._tensor import Tensor

# Up to this size a tensor rides in a batch with others, and so does not take a place in the window of requests.
_INLINE_BYTES = 1 << 18


def _final_dtype(entry: Entry, wanted: DType | None) -> DType:
    def is_floating(dtype: DType) -> bool:
        return not dtypes.is_object(dtype) and dtypes.kind_of(dtype) >= Kind.FLOAT

    if wanted is None:
        return entry.dtype
    if is_floating(wanted):
        converts = is_floating(entry.dtype) and dtypes.kind_of(entry.dtype) <= dtypes.kind_of(wanted)
        return wanted if converts else entry.dtype
    try:
        dtypes.require_cast(entry.dtype, wanted)
    except DTypeError as error:
        raise DTypeError(f"{shown(entry.name)}: {error.message}") from None
    return wanted


class _Load:
    def __init__(self, place: Place, entries: Sequence[Entry], dtype: DType | None) -> None:
        self._place = place
        self._entries = entries
        self._dtypes = [_final_dtype(entry, dtype) for entry in entries]
        # By the entry's position: first its upload, and in the end its tensor.
        self.tensors: dict[int, Tensor] = {}

    def _upload_dtype(self, at: int) -> DType:
        """Numbers are converted on their way, so the server never holds them in both dtypes."""
        entry, dtype = self._entries[at], self._dtypes[at]
        return entry.carrier if dtypes.is_object(entry.dtype) or dtypes.is_object(dtype) else dtype

    def _upload_bytes(self, at: int) -> int:
        entry = self._entries[at]
        return entry.nbytes // entry.carrier.itemsize * self._upload_dtype(at).itemsize

    def _begin(self, at: int, data: bytes | None = None) -> None:
        entry = self._entries[at]
        is_final = entry.strides is None and not dtypes.is_object(entry.dtype)
        shape = entry.shape if is_final else (entry.nbytes // entry.carrier.itemsize,)
        self.tensors[at] = _transfer.begin_upload(self._place, shape, self._upload_dtype(at), data)

    def _reserve(self, positions: Sequence[int]) -> Iterator[Request]:
        """The largest upload goes last, so if any finds no room then it finds none, and an empty fill tells."""
        by_size = sorted(positions, key=self._upload_bytes)
        for at in by_size:
            self._begin(at)
        if by_size and self._upload_bytes(by_size[-1]):
            yield Request((wire.FILL, self.tensors[by_size[-1]]._id))

    def _replace(self, at: int, successor: Tensor) -> None:
        self.tensors[at], used = successor, self.tensors[at]
        used.free()

    def _finish(self, at: int) -> None:
        """Queue the ops that make the tensor of its upload."""
        entry = self._entries[at]
        if dtypes.is_object(entry.dtype):
            shape = entry.shape if entry.strides is None else (entry.elements,)
            self._replace(at, _dispatch.apply(UNPACK, self.tensors[at], shape=shape, dtype=entry.dtype))
        if entry.strides is not None:
            self._replace(at, _storage.as_strided(self.tensors[at], entry.shape, entry.strides))
            self._replace(at, self.tensors[at].clone())
        if self.tensors[at].dtype != self._dtypes[at]:
            self._replace(at, _dispatch.apply(ASTYPE, self.tensors[at], dtype=self._dtypes[at]))

    def from_here(self, stored: Sequence[Stored], advance: Callable[[int], None]) -> None:
        def chunks(at: int) -> Iterator[wire.Bytes]:
            for chunk in stored[at].chunks_as(self._upload_dtype(at)):
                yield chunk
                advance(len(chunk))

        def requests() -> Iterator[Request]:
            positions = range(len(stored))
            yield from self._reserve([at for at in positions if self._upload_bytes(at) > _INLINE_BYTES])
            for at in positions:
                if at in self.tensors:
                    yield from (Request((wire.FILL, self.tensors[at]._id), chunk) for chunk in chunks(at))
                else:
                    self._begin(at, b"".join(chunks(at)))
                self._finish(at)
            yield from _transfer.describe_requests(self.tensors.values())

        hostdata.keep_chunks_mapped()
        _transfer.perform(self._place.queue, requests())

    def from_the_server(self, path: str, digest: bytes) -> None:
        positions = range(len(self._entries))

        def requests() -> Iterator[Request]:
            yield from self._reserve(positions)
            uploads = [(self.tensors[at]._id, dtypes.name_of(self.tensors[at].dtype)) for at in positions]
            yield Request((wire.LOAD_FILE, path, digest, uploads))

        _transfer.perform(self._place.queue, requests())
        filled = [tensor._id for tensor in self.tensors.values()]
        for at in positions:
            self._finish(at)
        if filled != [tensor._id for tensor in self.tensors.values()]:
            _transfer.perform(self._place.queue, _transfer.describe_requests(self.tensors.values()))

    @property
    def nbytes(self) -> int:
        return sum(map(self._upload_bytes, range(len(self._entries))))

    @contextlib.contextmanager
    def all_or_none(self, label: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Now, since a traceback may keep them for a long time.
            for tensor in self.tensors.values():
                tensor.free()
            if isinstance(error, OutOfMemoryError):
                raise OutOfMemoryError(
                    f"{label}: its tensors take {format_bytes(self.nbytes)}: {error.message}"
                ) from None
            if isinstance(error, TeletensorError) and error.op == UNPACK.name:
                raise FileFormatError(f"{label}: it is damaged: {error.message}") from None
            raise


def load(path: str, on_server: bool, place: Place, dtype: DType | None) -> Any:
    if on_server:
        (reply,) = _transfer.replies(place.queue, [Request((wire.LIST_FILE, path))])
        tree, entries = listing.decode(reply.data)
        work = _Load(place, entries, dtype)
        with work.all_or_none(wire.SERVER_PATH + path):
            work.from_the_server(path, reply.result)
    else:
        with files.reading(files.Disk(), path) as contents:
            tree, entries = listing.of(contents)
            work = _Load(place, entries, dtype)
            with work.all_or_none(path), progress(path, work.nbytes) as advance:
                work.from_here(contents.tensors, advance)
    return assembled(tree, [work.tensors[at] for at in range(len(entries))])
