"""Gather and scatter by integer tensors. `include/indexing.cuh` says what points and places are."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from teletensor_proto.dtypes import INT64
from teletensor_proto.layout import broadcast_shapes

from ..interface import Array, Scratch
from . import walk
from .array import DeviceArray
from .program import Program, blocks_for, instance
from .walk import Words

if TYPE_CHECKING:
    from .backend import CudaBackend


class _Selection:
    """What index arrays pick from consecutive axes of `x`, the first of which is `axis`."""

    def __init__(self, x: DeviceArray, indices: Sequence[DeviceArray], axis: int) -> None:
        end = axis + len(indices)
        self.points = broadcast_shapes(*(index.shape for index in indices))
        self.shape = (*x.shape[:axis], *self.points, *x.shape[end:])
        self.place_count = math.prod(x.shape[axis:end])
        self.axis_words = tuple(word for at in range(axis, end) for word in (x.shape[at], x.strides[at]))
        # `x` as it would be selected if every index were 0.
        self.origin = x.with_layout(self.shape, (*x.strides[:axis], *(0,) * len(self.points), *x.strides[end:]))
        self._trailing = (None,) * (x.ndim - end)

    def aligned(self, per_point: DeviceArray) -> DeviceArray:
        """An array that broadcasts to the points as one that broadcasts to the selection."""
        return per_point[(..., *self._trailing)]


def _for_each(
    backend: "CudaBackend", scratch: Scratch, entry: str, leading: Words, arrays: Sequence[DeviceArray]
) -> None:
    """Launch a kernel over the elements of the first array."""
    program = Program(("indexing",), entry, len(leading) + walk.most_words(len(arrays)))
    words = leading + walk.elements(arrays[0].shape, arrays).words
    backend.cache.launch(program, blocks_for(arrays[0].size), words, scratch)


def index(
    backend: "CudaBackend",
    scratch: Scratch,
    out: DeviceArray,
    x: DeviceArray,
    *indices: DeviceArray,
    axis: int,
) -> None:
    selection = _Selection(x, indices, axis)
    entry = instance("gather", [array.dtype for array in (x, *indices)])
    arrays = (out, selection.origin, *map(selection.aligned, indices))
    _for_each(backend, scratch, entry, selection.axis_words, arrays)


def index_assign(
    backend: "CudaBackend",
    scratch: Scratch,
    target: DeviceArray,
    value: Array,
    *indices: DeviceArray,
    axis: int,
) -> None:
    """Threads run in no order, so the last point for each place is found first, and only it writes."""
    selection = _Selection(target, indices, axis)
    if 0 in selection.shape:
        return
    places = scratch(selection.points, INT64)
    bits = (2 * min(places.size, selection.place_count) - 1).bit_length()
    slots = scratch((1 << bits,), INT64)
    value = backend.on_device(value, scratch)
    claims = (slots.address, bits)

    backend.copy(slots, np.zeros((), INT64))
    entry = instance("find_places", [array.dtype for array in indices])
    _for_each(backend, scratch, entry, selection.axis_words, (places, *indices))
    _for_each(backend, scratch, "claim_places", claims, (places,))
    entry = instance("scatter", [target.dtype, value.dtype])
    _for_each(backend, scratch, entry, claims, (selection.origin, value, selection.aligned(places)))
