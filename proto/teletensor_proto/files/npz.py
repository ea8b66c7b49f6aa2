"""The `.npz` format: a zip archive of `.npy` files."""

import functools
import zipfile
from collections.abc import Sequence

from ..errors import FileFormatError, shown
from . import npy
from .entries import Contents, Entry, Fetch, alone, by_name, require_few
from .problems import labelled, parsing
from .streams import Cutter, File

_SUFFIX = ".npy"
# The archive's comment, where its one member is a tensor that was saved alone.
_SINGLE = b"teletensor 1 single"
_LONGEST_NAME = 0xFFFF - len(_SUFFIX)


def read(archive: zipfile.ZipFile) -> Contents:
    members = [member for member in archive.infolist() if not member.is_dir()]
    require_few(len(members))
    tensors = {}
    for member in members:
        name, label = member.filename.removesuffix(_SUFFIX), shown(member.filename)
        if name == member.filename:
            raise FileFormatError(f"it is a zip archive with {label} in it, and neither NumPy's nor PyTorch's")
        with parsing(label):
            array = npy.read_array(name, functools.partial(archive.open, member), member.file_size, is_member=True)
        tensors[name] = labelled(array, label)
    arrays = list(tensors.values())
    return alone(arrays[0]) if archive.comment == _SINGLE and len(arrays) == 1 else by_name(arrays)


def write(file: File, entries: Sequence[Entry], single: bool, fetch: Fetch) -> None:
    members = {entry.name + _SUFFIX: entry for entry in entries}
    for member, entry in members.items():
        npy.require_storable(entry)
        # zipfile changes some names, and NumPy takes "a.npy" to mean "a" if there is one.
        changed = zipfile.ZipInfo(member).filename != member
        if changed or entry.name in members or len(entry.name.encode()) > _LONGEST_NAME:
            raise FileFormatError(f"a .npz file cannot keep the name {shown(entry.name)}; use .safetensors")
    data = Cutter(fetch(entries))
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = _SINGLE if single else b""
        for member, entry in members.items():
            with archive.open(member, "w", force_zip64=True) as array:
                npy.write_array(array, entry, data)
    data.finish()
