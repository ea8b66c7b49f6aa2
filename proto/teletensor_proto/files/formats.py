"""Picks a file's format: by its content to read it, and by its name to write it."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from ..errors import FileError, FileFormatError, MissingFileError, shown
from . import foreign, npy, npz, pytorch, safetensors, shards, zips
from .disk import Disk
from .entries import ALONE, Contents, Entry, Fetch, Tree, require_few
from .problems import labelled, naming, parsing
from .streams import File

_HEAD_BYTES = 512
_INDEX, _UNSHARDED = "model.safetensors.index.json", "model.safetensors"
# What a folder stands for: the first of these that it has.
_IN_A_FOLDER = (_INDEX, _UNSHARDED, "pytorch_model.bin.index.json", "pytorch_model.bin")
_WRITERS = {".npy": npy.write, ".npz": npz.write}


def _parsed(path: str) -> PurePath:
    try:
        if path and b"\0" not in os.fsencode(path):
            return PurePath(path)
    except UnicodeError:
        pass
    raise FileError("no file can have this name")


def _read_one(file: File, head: bytes) -> Contents:
    if safetensors.is_start(head):
        return safetensors.read(file)
    if head.startswith(npy.MAGIC):
        return npy.read(file)
    if head.startswith(zips.MAGICS):
        archive = zips.open_archive(file)
        folder = pytorch.folder_in(archive)
        return npz.read(archive) if folder is None else pytorch.read_archive(file, archive, folder)
    if head.startswith(b"\x80") and pytorch.LEGACY_MAGIC in head[:32]:
        return pytorch.read_legacy(file)
    raise FileFormatError(foreign.description(head))


@contextlib.contextmanager
def reading(disk: Disk, path: str) -> Iterator[Contents]:
    """What a file, an index of shards or a model's folder holds. The bytes can be had until the block ends."""
    with contextlib.ExitStack() as files:

        def opened(name: PurePath) -> tuple[File, bytes]:
            file = files.enter_context(disk.open(name))
            return file, file.read(_HEAD_BYTES)

        with naming(label := disk.label(path)):
            target = _parsed(path)
            if stat.S_ISDIR(disk.mode(target)):
                if (name := next((name for name in _IN_A_FOLDER if disk.mode(target / name)), None)) is None:
                    raise MissingFileError(f"it is a folder with none of {', '.join(_IN_A_FOLDER)}; name a file in it")
                label = disk.label(target := target / name)
        with parsing(label):
            file, head = opened(target)
            if not safetensors.is_start(head) and foreign.text_of(head).startswith("{"):
                contents = shards.read(file, lambda shard: _read_one(*opened(target.parent / shard)))
            else:
                contents = _read_one(file, head)
            require_few(len(contents.tensors))
        yield Contents(contents.tree, [labelled(tensor, label) for tensor in contents.tensors])


def write(disk: Disk, path: str, entries: Sequence[Entry], tree: Tree, fetch: Fetch) -> None:
    """Atomically. Without a `tree` the entries are a flat dict."""
    require_few(len(entries))
    with naming(disk.label(path)):
        for entry in entries:
            try:
                entry.name.encode()
            except UnicodeError:
                raise FileFormatError(f"the name {shown(entry.name)} is not valid Unicode") from None
        target = _parsed(path)
        is_folder = path.endswith(("/", os.sep)) or stat.S_ISDIR(disk.mode(target))
        if tree is not None and (is_folder or path.endswith(shards.INDEX_SUFFIX)):
            raise FileFormatError("a folder of shards holds a dict of tensors that is flat; name a file for all else")
        write_numpy = _WRITERS.get(target.suffix.lower()) if not is_folder else None
        if write_numpy and tree not in (None, ALONE):
            raise FileFormatError("NumPy's formats hold no nesting and no plain values; use safetensors")
        if is_folder:
            # A model that is one file stays one, or other programs would go on reading the old one.
            target /= _UNSHARDED if disk.mode(target / _UNSHARDED) and not disk.mode(target / _INDEX) else _INDEX
        if target.name.endswith(shards.INDEX_SUFFIX):
            shards.write(disk, target, entries, fetch)
            return
        with disk.replacing(target, sum(entry.nbytes for entry in entries)) as file:
            if write_numpy:
                write_numpy(file, entries, tree == ALONE, fetch)
            else:
                safetensors.write(file, entries, tree, fetch)
