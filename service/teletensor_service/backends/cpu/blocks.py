"""Cutting a shape into blocks that stay in cache, and spreading them over threads."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from teletensor_proto.dtypes import UINT8
from teletensor_proto.layout import Shape

from ..interface import Scratch

# Smaller blocks stay in a nearer cache, but then threads spend their time handing over the GIL.
# Reductions add block by block, so changing this changes their rounding.
BLOCK_ELEMENTS = 1 << 18
# A thread's temporaries for one block are not counted against the memory limit.
_UNCHARGED_BYTES = 16 << 20

Block: TypeAlias = tuple[slice | EllipsisType, ...]


class Blocks:
    """A partition of a shape, in C order, that depends on nothing else.

    A block takes one index of each axis before `axis`, a range of `axis`, and all of each later axis.
    `whole` trailing axes are never cut.
    """

    def __init__(self, shape: Shape, whole: int = 0, elements: int | None = None) -> None:
        elements = elements or BLOCK_ELEMENTS
        self._length = self._step = 1
        self.grid: Shape = ()
        self.largest = math.prod(shape)
        self.axis = len(shape) - whole - 1
        if self.largest > elements and self.axis >= 0:
            inner = math.prod(shape[self.axis + 1 :])
            while inner * shape[self.axis] <= elements:
                inner *= shape[self.axis]
                self.axis -= 1
            self._length = shape[self.axis]
            pieces = -(-self._length // max(elements // inner, 1))
            self._step = -(-self._length // pieces)
            self.grid = (*shape[: self.axis], -(-self._length // self._step))
            self.largest = self._step * inner
        self.count = math.prod(self.grid)

    def __getitem__(self, number: int) -> Block:
        """Indexing with the block keeps every axis."""
        if not self.grid:
            return (...,)
        *leading, piece = unravel(number, self.grid)
        start = piece * self._step
        return (*(slice(index, index + 1) for index in leading), slice(start, start + self._step))

    def __iter__(self) -> Iterator[Block]:
        return map(self.__getitem__, range(self.count))


def unravel(number: int, shape: Shape) -> list[int]:
    position = []
    for length in reversed(shape):
        number, index = divmod(number, length)
        position.append(index)
    return position[::-1]


def ignore_float_errors() -> None:
    """NaN and infinity are results, not warnings. NumPy keeps this setting for each thread."""
    np.seterr(all="ignore")


class Workers:
    """The calling thread and `count - 1` others."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(max(count - 1, 1), "teletensor-cpu", initializer=ignore_float_errors)

    def each(self, items: int, task: Callable[[int], object]) -> None:
        """Run `task` for each number below `items`, in any order."""
        if items == 1:
            task(0)
            return
        numbers = itertools.count()

        def drain() -> None:
            while (number := next(numbers)) < items:
                task(number)

        others = [self._pool.submit(drain) for _ in range(min(self.count, items) - 1)]
        try:
            drain()
        finally:
            # Nobody may still be writing when the buffers go back to the pool.
            wait(others)
        for other in others:
            other.result()


ONE_THREAD = Workers(1)


def reserve(scratch: Scratch, nbytes: int) -> None:
    """Charge what a library is about to allocate by itself. The pages that stand for it are never touched."""
    if nbytes > _UNCHARGED_BYTES:
        scratch((nbytes,), UINT8)
