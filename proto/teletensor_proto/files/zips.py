"""Zip archives, which `.npz` files and PyTorch's files are."""

import struct
import zipfile

from ..errors import FileFormatError, shown
from .problems import truncated
from .streams import File, read_at, size_of

MAGICS = (b"PK\3\4", b"PK\5\6")

# The fixed part of a member's own header ends with the lengths of the rest.
_LOCAL_HEADER = struct.Struct("<26xHH")
_ENCRYPTED = 1
_MOST_DEFLATE_RATIO = 1032


def open_archive(file: File) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise FileFormatError("it is truncated or damaged: it starts as a zip archive, but has no directory") from None
    size, members = size_of(file), archive.infolist()
    for member in members:
        # The other methods cannot be unpacked a bounded piece at a time.
        if member.flag_bits & _ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FileFormatError(f"{shown(member.filename)} is encrypted, or compressed by other than deflate")
        most = member.compress_size * (_MOST_DEFLATE_RATIO if member.compress_type else 1)
        if member.file_size > most or not 0 <= member.header_offset < size:
            raise FileFormatError(f"it is damaged: {shown(member.filename)} cannot have the size or place it states")
    # Members that overlap are how a small archive unpacks to more than deflate allows.
    if (needed := sum(member.compress_size for member in members)) > size:
        raise truncated(size, needed)
    return archive


def data_start(file: File, member: zipfile.ZipInfo) -> int:
    """Where in the file the member's bytes are."""
    lengths: tuple[int, int] = _LOCAL_HEADER.unpack(read_at(file, member.header_offset, _LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + sum(lengths)
