"""Writes tensors to a file, as they were at one moment."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from teletensor_proto import dtypes, files, hostdata, wire
from teletensor_proto.errors import DTypeError, TooLargeError, shown
from teletensor_proto.files import Entry, listing
from teletensor_proto.files.entries import ALONE, TENSOR, Tree, dense_entry, require_few
from teletensor_proto.layout import dense

from . import _dispatch, _transfer
from ._progress import progress
from ._queue import OpQueue
from ._request import Request
from ._tensor import Tensor

# In a format that has no tensors without a name.
_NAME_WHEN_ALONE = "tensor"
_DEEPEST = 32


def _tree_of(value: object, path: tuple[object, ...], tensors: dict[str, Tensor]) -> Tree:
    """Each tensor on the way is added to `tensors`, under its dotted path."""
    name = ".".join(map(str, path))
    if len(path) > _DEEPEST:
        raise TooLargeError(f"the value is nested more than {_DEEPEST} deep, or contains itself")
    if isinstance(value, Tensor):
        require_few(len(tensors) + 1)
        while name in tensors:
            name += "#"
        tensors[name] = value
        return [TENSOR, len(tensors) - 1]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int):
                raise DTypeError(f"a name is a string or an integer, not {shown(key)}")
        return ["dict", *(part for key in value for part in (key, _tree_of(value[key], (*path, key), tensors)))]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, *(_tree_of(item, (*path, at), tensors) for at, item in enumerate(value))]
    if isinstance(value, np.floating | np.integer | np.bool_):
        return value.item()
    if not isinstance(value, str | int | float | None):
        raise DTypeError(f"{shown(name)} is a {type(value).__name__}, and no tensor, number or string; use tt.asarray")
    return value


def _arranged(value: object) -> tuple[Tree, dict[str, Tensor]]:
    """The tree, or None for a flat dict; and the tensors by name."""
    if isinstance(value, Tensor):
        return ALONE, {_NAME_WHEN_ALONE: value}
    if not isinstance(value, Mapping):
        advice = "; save its state_dict()" if hasattr(value, "state_dict") else ""
        raise DTypeError(f"takes a tensor or a dict, not a {type(value).__name__}{advice}")
    tensors: dict[str, Tensor] = {}
    tree = _tree_of(value, (), tensors)
    is_flat = all(isinstance(name, str) and isinstance(item, Tensor) for name, item in value.items())
    return None if is_flat else tree, tensors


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
    tree, tensors = _arranged(value)
    queue = _dispatch.queue_of(tuple(tensors.values()))
    with _runs(queue, list(tensors.values())) as runs:
        run_of = dict(zip(tensors, runs, strict=True))
        entries = [dense_entry(name, x.dtype, x.shape, run_of[name]._spec.nbytes) for name, x in tensors.items()]
        if on_server:
            data = listing.encode(listing.Listing(tree, entries))
            (_,) = _transfer.replies(queue, [Request((wire.SAVE_FILE, path, [run._id for run in runs]), data)])
            return
        hostdata.keep_chunks_mapped()
        with progress(path, sum(entry.nbytes for entry in entries)) as advance:

            def fetch(some: Sequence[Entry]) -> Iterator[wire.Bytes]:
                for reply in _transfer.replies(queue, _transfer.read_requests([run_of[each.name] for each in some])):
                    yield reply.data
                    advance(len(reply.data))

            files.write(files.Disk(), path, entries, tree, fetch)
