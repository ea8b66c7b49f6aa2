"""Reductions, block by block, in an order that depends on shape, axes and dtype alone."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType, Kind
from teletensor_proto.hostdata import HostArray, cast
from teletensor_proto.layout import Shape

from ..interface import Kernel, Scratch
from .blocks import Block, Blocks, Workers, unravel

if TYPE_CHECKING:
    from .backend import CpuBackend

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "all": np.logical_and,
    "any": np.logical_or,
}
# A reduction with few independent results is split into about this many tasks, however many threads there are.
_TASKS = 16


def _running_dtype(combine: np.ufunc, dtype: DType) -> DType:
    """Sums of many blocks are kept in double precision, which costs little beside the blocks themselves."""
    if combine is np.add and dtypes.kind_of(dtype) >= Kind.FLOAT:
        return dtypes.promote(dtype, dtypes.FLOAT64)
    return dtype


def reduce_blocks(
    kernel: str,
    values_of: Callable[[Block], HostArray],
    shape: Shape,
    blocks: Blocks,
    axes: Shape,
    out: HostArray,
    workers: Workers,
) -> None:
    """Reduce the values of every block, each asked for once, into `out`, which has length 1 along `axes`."""
    combine = _COMBINE[kernel]
    count = math.prod(shape[axis] for axis in axes)
    # Blocks that differ only along reduced axes form a group, and feed one region of the output.
    group_grid = tuple(1 if axis in axes else length for axis, length in enumerate(blocks.grid))
    member_grid = tuple(length if axis in axes else 1 for axis, length in enumerate(blocks.grid))
    groups, members = math.prod(group_grid), math.prod(member_grid)
    parts = min(members, max(_TASKS // groups, 1))
    totals: dict[int, HostArray] = {}

    def reduce_block(group: int, member: int) -> HostArray:
        position = map(sum, zip(unravel(group, group_grid), unravel(member, member_grid), strict=True))
        block = blocks.at(position)
        values = values_of(block)
        values = cast(values, dtypes.widened(values.dtype))
        return np.asarray(combine.reduce(values, axis=axes, dtype=values.dtype, keepdims=True))

    def store(group: int, total: HostArray) -> None:
        if kernel == "mean":
            total = total.astype(_running_dtype(combine, total.dtype), copy=False) / count
        out[blocks.at(unravel(group, group_grid))] = total

    def reduce_part(task: int) -> None:
        group, part = divmod(task, parts)
        first, *others = range(members * part // parts, members * (part + 1) // parts)
        total = reduce_block(group, first)
        if members > 1:
            total = total.astype(_running_dtype(combine, total.dtype), copy=False)
        for member in others:
            combine(total, reduce_block(group, member), out=total)
        if parts == 1:
            store(group, total)
        else:
            totals[task] = total

    workers.each(groups * parts, reduce_part)
    for group in range(groups if parts > 1 else 0):
        total = totals[group * parts]
        for part in range(1, parts):
            combine(total, totals[group * parts + part], out=total)
        store(group, total)


def position_kernel(find: Callable[..., HostArray]) -> Kernel:
    """`argmax` or `argmin` from NumPy's, which alone would copy all of a strided tensor."""

    def kernel(backend: "CpuBackend", scratch: Scratch, out: HostArray, x: HostArray, *, axes: Shape) -> None:
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        rows = x.transpose(*kept, *axes)
        out = out.reshape(rows.shape[: len(kept)])
        wide = dtypes.widened(x.dtype)
        blocks = Blocks(rows.shape, whole=len(axes))

        def search(number: int) -> None:
            block, region = rows[blocks[number]], out[blocks[number]]
            # More than one piece only where a single row is longer than a block.
            best, start, positions = [], 0, []
            for piece in Blocks(block.shape):
                values = cast(block[piece], wide).reshape(region.size, -1)
                found = find(values, axis=1)
                positions.append(found + start)
                best.append(values[0, found[0]])
                start += values.shape[1]
            region[...] = positions[find(np.array(best))].reshape(region.shape)

        backend.workers.each(blocks.count, search)

    return kernel
