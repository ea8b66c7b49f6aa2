"""Matrix products through BLAS."""

from typing import TYPE_CHECKING

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType
from teletensor_proto.hostdata import HostArray

from ..interface import Scratch

if TYPE_CHECKING:
    from .backend import CpuBackend


def _for_blas(backend: "CpuBackend", x: HostArray, dtype: DType, scratch: Scratch) -> HostArray:
    """`x`, copied only if BLAS cannot read it as it is. NumPy would make the copy outside the memory limit."""
    (rows, columns), (row_step, column_step), size = x.shape[-2:], x.strides[-2:], x.itemsize
    by_rows = (column_step == size or columns == 1) and (row_step >= columns * size or rows == 1)
    by_columns = (row_step == size or rows == 1) and (column_step >= rows * size or columns == 1)
    if x.dtype == dtype and (by_rows or by_columns):
        return x
    distinct = x[tuple(slice(None) if step else slice(1) for step in x.strides[:-2])]
    # A transposed matrix stays transposed, since copying across its rows is several times slower.
    if by_columns and not by_rows:
        copied = backend.contiguous(distinct.mT, dtype, scratch).mT
    else:
        copied = backend.contiguous(distinct, dtype, scratch)
    return np.broadcast_to(copied, x.shape)


def matmul(backend: "CpuBackend", scratch: Scratch, out: HostArray, x1: HostArray, x2: HostArray) -> None:
    if x1.size == 0:
        out[...] = 0
        return
    if x2.ndim == 1:
        x2, out = x2[:, None], out[..., None]
    if x1.ndim == 1:
        x1, out = x1[None], out[..., None, :]
    # NumPy's half-precision loop is about 60 times slower than casting and calling BLAS.
    wide = dtypes.widened(out.dtype)
    if wide != out.dtype:
        x1, x2 = (x if x.dtype == out.dtype else backend.contiguous(x, out.dtype, scratch) for x in (x1, x2))
    x1, x2 = (_for_blas(backend, x, wide, scratch) for x in (x1, x2))
    if x2.ndim == 2 and x1.flags.c_contiguous:
        # One large product is faster than one for each matrix of the batch.
        x1, out = x1.reshape(-1, x1.shape[-1]), out.reshape(-1, out.shape[-1])
    if wide == out.dtype:
        np.matmul(x1, x2, out=out)
    else:
        backend.copy(out, np.matmul(x1, x2, out=scratch(out.shape, wide)))
