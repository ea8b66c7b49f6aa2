"""The `.npy` format as a stream. NumPy parses and writes the header; pickled objects are never read."""

import io
import warnings
from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType
from teletensor_proto.errors import DTypeError, MalformedError
from teletensor_proto.layout import Spec, dense
from teletensor_proto.ops.params import integers

# NumPy refuses longer headers, so this much of a file always holds a whole one.
_MAX_HEADER_BYTES = 10_012


class NpyStream(NamedTuple):
    spec: Spec
    fortran_order: bool
    pieces: AsyncIterator[bytes]


async def open_npy(pieces: AsyncIterator[bytes], device: str) -> NpyStream:
    start = b""
    async for piece in pieces:
        start += piece
        if len(start) >= _MAX_HEADER_BYTES:
            break
    file = io.BytesIO(start)
    try:
        with warnings.catch_warnings(action="ignore"):
            first_version = npy_format.read_magic(file) == (1, 0)
            read_header = npy_format.read_array_header_1_0 if first_version else npy_format.read_array_header_2_0
            shape, fortran_order, stored = read_header(file)
    except Exception as error:  # the parser lets the errors of Python's own tokenizer through
        raise MalformedError(
            f"the body is not a .npy file: {str(error)[:200]} (curl needs --data-binary, not -d)"
        ) from None
    spec = dense(integers(shape), dtypes.as_dtype(stored), device)
    return NpyStream(spec, fortran_order, _native(file.read(), pieces, stored))


async def _native(first: bytes, pieces: AsyncIterator[bytes], stored: DType) -> AsyncIterator[bytes]:
    """The rest of the file in this machine's byte order."""
    piece: bytes | None = first
    partial = b""
    while piece is not None:
        if not stored.isnative:
            piece = partial + piece
            whole = len(piece) // stored.itemsize
            piece, partial = (
                np.frombuffer(piece, stored, whole).byteswap().tobytes(),
                piece[whole * stored.itemsize :],
            )
        yield piece
        piece = await anext(pieces, None)
    yield partial


def npy_header(spec: Spec) -> bytes:
    if dtypes.name_of(spec.dtype) == "bfloat16":
        raise DTypeError(".npy has no bfloat16; convert with astype, or ask for application/octet-stream")
    file = io.BytesIO()
    npy_format.write_array_header_1_0(file, {"descr": spec.dtype.str, "fortran_order": False, "shape": spec.shape})
    return file.getvalue()
