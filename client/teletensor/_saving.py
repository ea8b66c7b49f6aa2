"""Writes tensors to a file, as they were at one moment."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from teletensor_proto import dtypes, files, hostdata, wire
from teletensor_proto.errors import DTypeError, shown
from teletensor_proto.files import Entry, listing
from teletensor_proto.files.entries import TENSOR, dense_entry, require_few
from teletensor_proto.layout import dense

from . import _dispatch, _transfer
from ._progress import progress
from ._queue import OpQueue
from ._request import Request
from ._tensor import Tensor

# In a format that has no tensors without a name.
_NAME_WHEN_ALONE = "tensor"


def _named(tensors: object) -> dict[str, Tensor]:
    if isinstance(tensors, Tensor):
        return {_NAME_WHEN_ALONE: tensors}
    if not isinstance(tensors, Mapping):
        raise DTypeError(f"takes a tensor or a dict of tensors, not a {type(tensors).__name__}")
    require_few(len(tensors))
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise DTypeError(f"a tensor's name is a string, not {shown(name)}")
        if not isinstance(value, Tensor):
            advice = "flatten it into names such as 'a.b'" if isinstance(value, Mapping) else "use tt.asarray"
            raise DTypeError(f"{shown(name)} is a {type(value).__name__}, and not a tensor; {advice}")
    return dict(tensors)


@contextlib.contextmanager
def _runs(queue: OpQueue, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """For each, a numeric tensor that nobody else can write, whose bytes are those to be stored."""
    with contextlib.ExitStack() as stack:
        runs = list(stack.enter_context(_transfer.snapshots(tensors))) if tensors else []
        packs = {at: _transfer.pack([run]) for at, run in enumerate(runs) if dtypes.is_object(run.dtype)}
        for at, packed in packs.items():
            stack.callback(packed.free)
            runs[at] = packed
        if packs:
            lengths = _transfer.replies(queue, (Request((wire.DESCRIBE, (each._id,))) for each in packs.values()))
            for packed, reply in zip(packs.values(), lengths, strict=True):
                packed._spec = dense(reply.result[0][1], dtypes.UINT8, packed.device)
        yield runs


def save(path: str, on_server: bool, value: object) -> None:
    tensors, single = _named(value), isinstance(value, Tensor)
    queue = _dispatch.queue_of(tuple(tensors.values()))
    with _runs(queue, list(tensors.values())) as runs:
        run_of = dict(zip(tensors, runs, strict=True))
        entries = [dense_entry(name, x.dtype, x.shape, run_of[name]._spec.nbytes) for name, x in tensors.items()]
        if on_server:
            data = listing.encode(listing.Listing([TENSOR, 0] if single else None, entries))
            (_,) = _transfer.replies(queue, [Request((wire.SAVE_FILE, path, [run._id for run in runs]), data)])
            return
        hostdata.keep_chunks_mapped()
        with progress(path, sum(entry.nbytes for entry in entries)) as advance:

            def fetch(some: Sequence[Entry]) -> Iterator[wire.Bytes]:
                for reply in _transfer.replies(queue, _transfer.read_requests([run_of[each.name] for each in some])):
                    yield reply.data
                    advance(len(reply.data))

            files.write(files.Disk(), path, entries, single, fetch)
