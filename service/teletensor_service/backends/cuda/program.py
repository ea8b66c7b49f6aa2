"""A kernel's source, and the cache that compiles and launches it."""

import functools
import struct
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType

from ..interface import Scratch
from .driver import BLOCK, Driver, Launcher
from .walk import Words

# CUDA allows a kernel 4 KiB of parameters.
_PARAMETER_WORDS = 512
# Enough to fill any GPU many times over. Kernels loop over what is left.
_MOST_BLOCKS = 1 << 16
_CACHED_KERNELS = 1024


class Program(NamedTuple):
    """Holds structure and dtypes but no sizes or values, so that it can be the key of the kernel cache."""

    headers: tuple[str, ...]
    # A device function that takes the words.
    entry: str
    most_words: int
    definitions: str = ""

    def source(self, capacity: int | None) -> str:
        """A kernel whose parameter is `capacity` words, or with None the address of the words."""
        words = "parameters.words" if capacity else "reinterpret_cast<Words>(parameters.words[0])"
        return "\n".join(
            (
                f"constexpr int BLOCK = {BLOCK};",
                *(f"#include <{header}.cuh>" for header in self.headers),
                self.definitions,
                f"KERNEL(Parameters<{capacity or 1}> parameters) {{ {self.entry}({words}); }}\n",
            )
        )


@functools.cache
def c_type(dtype: DType) -> str:
    """`dtypes.cuh` gives each dtype its own name. `as_dtype` refuses any name that is not in the table."""
    return dtypes.name_of(dtypes.as_dtype(dtype))


def instance(template: str, arguments: Sequence[DType]) -> str:
    return f"{template}<{', '.join(map(c_type, arguments))}>"


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK)


class KernelCache:
    def __init__(self, driver: Driver, limit: int = _CACHED_KERNELS) -> None:
        self._driver = driver
        self._limit = limit
        self._loaded: OrderedDict[tuple[Program, int | None], Launcher] = OrderedDict()

    def launch(self, program: Program, blocks: int, words: Words, scratch: Scratch) -> None:
        """`scratch` is used only for more words than fit in a parameter."""
        blocks = min(blocks, _MOST_BLOCKS)
        data = struct.pack(f"{len(words)}q", *words)
        capacity = min(program.most_words, _PARAMETER_WORDS)
        if len(words) <= capacity:
            self._launcher(program, capacity)(blocks, data.ljust(8 * capacity, b"\0"))
            return
        spilled = scratch((len(words),), dtypes.INT64)
        self._driver.to_device(spilled.address, data)
        self._launcher(program, None)(blocks, struct.pack("q", spilled.address))

    def _launcher(self, program: Program, capacity: int | None) -> Launcher:
        key = (program, capacity)
        if key in self._loaded:
            self._loaded.move_to_end(key)
            return self._loaded[key]
        if len(self._loaded) >= self._limit:
            self._driver.synchronize()  # the oldest kernel may still be waiting to run
            self._loaded.popitem(last=False)
        launcher = self._loaded[key] = self._driver.load(program.source(capacity))
        return launcher
