"""Host memory, and the table of CPU kernels."""

import contextlib
import functools
import logging
import mmap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType, Kind
from teletensor_proto.hostdata import HostArray, bytes_of, cast_into
from teletensor_proto.layout import Spec
from teletensor_proto.wire import Bytes

from .. import portable
from ..graph import Graph
from ..interface import Kernel, Scratch
from ..routines import ROUTINES
from ..steps import Launch, NewScratch, Step
from . import fft, indexing, linalg, machine, matmul, optimizers, random, reduce, rows, scan, sorting
from .blocks import BLOCK_ELEMENTS, Blocks, Workers, ignore_float_errors
from .elementwise import Loop
from .fused import Arena, BlockedPlan, direct_loop
from .native.compiler import BuildError
from .native.graphs import Builder, compiled_graph
from .native.kernels import BINDERS
from .native.library import Library, open_library
from .native.loops import own_loops
from .sequence import BoundSequence

log = logging.getLogger(__name__)

# From this size a buffer is a mapping of its own, which unlike malloc's memory surely goes back when freed.
_MAPPED_BYTES = 1 << 20
# The rest is for the interpreter, requests in flight and the threads' temporaries.
_SHARE_OF_MEMORY = 0.8
_CACHED_PLANS = 1024
# Python looks at this many numbers sooner than NumPy starts two reductions.
_FEW_INDICES = 64


def _arange(backend: "CpuBackend", scratch: Scratch, out: HostArray, *, start: float, step: float) -> None:
    # Unsigned 64-bit arithmetic wraps, which makes it exact for every integer dtype.
    whole = dtypes.kind_of(out.dtype) is Kind.INTEGER
    dtype = dtypes.UINT64 if whole else dtypes.FLOAT64
    origin, distance = (np.array(number % (1 << 64) if whole else number, dtype) for number in (start, step))

    def fill(number: int) -> None:
        first = number * BLOCK_ELEMENTS
        block = out[first : first + BLOCK_ELEMENTS]
        cast_into(np.arange(first, first + block.size, dtype=dtype) * distance + origin, block)

    backend.workers.each(-(-out.size // BLOCK_ELEMENTS), fill)


KERNELS: dict[str, Kernel] = {
    **portable.KERNELS,
    **optimizers.KERNELS,
    "arange": _arange,
    "index": indexing.index,
    "index_assign": indexing.index_assign,
    "index_add": indexing.index_add,
    "nonzero": indexing.nonzero,
    "cumulative_sum": scan.running_kernel(np.add),
    "cumulative_prod": scan.running_kernel(np.multiply),
    "sort": sorting.sort,
    "argsort": sorting.argsort,
    "topk": sorting.topk,
    "searchsorted": sorting.searchsorted,
    "random_uniform": random.uniform,
    "random_normal": random.normal,
    "random_integers": random.integers,
    **{name: fft.transform_kernel(name) for name in ("fftn", "ifftn", "rfftn", "irfftn")},
    **{name: linalg.factorization_kernel(name) for name in ROUTINES},
    "solve": linalg.solve,
    "argmax": reduce.position_kernel(np.argmax),
    "argmin": reduce.position_kernel(np.argmin),
    "matmul": matmul.matmul,
    "softmax": rows.softmax,
    "layer_norm": rows.layer_norm,
}


def _in_c_where_it_fits(name: str, otherwise: Kernel) -> Kernel:
    def kernel(backend: "CpuBackend", scratch: Scratch, *arrays: HostArray, **arguments: Any) -> None:
        if backend.library and (call := BINDERS[name](backend.library, *arrays, **arguments)):
            backend.library.run(call)
        else:
            otherwise(backend, scratch, *arrays, **arguments)

    return kernel


KERNELS |= {name: _in_c_where_it_fits(name, KERNELS[name]) for name in BINDERS}


class CpuBackend:
    # Below this, planning costs more than the passes over memory that it saves.
    fuse_from = 1 << 16
    asynchronous = False
    kernels: Mapping[str, Kernel] = KERNELS

    def __init__(self, threads: int | None = None, device: str = "cpu") -> None:
        self.device = device
        self.workers = Workers(threads or machine.usable_cores())
        self.description = f"{self.workers.count} thread{'s' * (self.workers.count > 1)}"
        # Settled here for good, since the kernels in C do not all give NumPy's bits.
        self.library: Library | None = None
        try:
            self.library = open_library(self.workers.count)
        except BuildError as error:
            log.info("no compiled CPU kernels: %s", error)
            self.description += ", no compiled kernels"
        self.builder = Builder(self.library) if self.library else None
        self._loops = own_loops(self.library) if self.library else {}
        # For the temporaries of programs, whose steps are bound to it and may run on another thread each time.
        self.arena = Arena()
        # A plan holds its compiled code, so eager ops and programs must get the same one.
        self._plans = functools.lru_cache(_CACHED_PLANS)(self._new_plan)
        self.work_per_second = 1e9 * self.workers.count
        # Not in `attach`: this walks the loaded libraries, which deadlocks if another thread is importing one.
        self._libraries = ThreadpoolController()

    def attach(self) -> None:
        ignore_float_errors()
        self._libraries.limit(limits=self.workers.count, user_api="blas")

    def default_memory_limit(self) -> int:
        return int(machine.usable_memory() * _SHARE_OF_MEMORY)

    def allocate(self, nbytes: int) -> HostArray:
        if nbytes < _MAPPED_BYTES:
            padded = np.empty(nbytes + 63, np.uint8)
            return padded[-padded.ctypes.data % 64 :][:nbytes]
        try:
            private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
            mapping = mmap.mmap(-1, nbytes, **private)
        except (OSError, OverflowError) as error:
            raise MemoryError(str(error)) from None
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)

    def view(self, memory: HostArray, spec: Spec) -> HostArray:
        size = spec.dtype.itemsize
        strides = None if spec.contiguous else [stride * size for stride in spec.strides]
        return np.ndarray(spec.shape, spec.dtype, memory, spec.offset * size, strides)

    def upload(self, target: HostArray, data: Bytes) -> None:
        target.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)

    def download(self, source: HostArray, scratch: Scratch) -> Bytes:
        # Unlike `tobytes`, this copies without the GIL.
        return bytes_of(np.array(source, order="C"))

    def copy(self, target: HostArray, source: HostArray) -> None:
        if target.size <= BLOCK_ELEMENTS:
            cast_into(source, target)
            return
        blocks = Blocks(target.shape)
        source = np.broadcast_to(source, target.shape)
        self.workers.each(blocks.count, lambda number: cast_into(source[blocks[number]], target[blocks[number]]))

    def contiguous(self, source: HostArray, dtype: DType, scratch: Scratch) -> HostArray:
        """`source` as a contiguous array of `dtype`, in scratch space unless it is one already."""
        if source.dtype == dtype and source.flags.c_contiguous:
            return source
        copied: HostArray = scratch(source.shape, dtype)
        self.copy(copied, source)
        return copied

    def plan(self, graph: Graph) -> BlockedPlan:
        return self._plans(graph)

    def _new_plan(self, graph: Graph) -> BlockedPlan:
        compiled = compiled_graph(self.builder, graph) if self.builder else None
        return BlockedPlan(graph, self.workers, self._loops, compiled)

    def direct(self, graph: Graph) -> Loop:
        return direct_loop(graph, self.workers, self._loops)

    def sequence(self, steps: Sequence[Step], new_scratch: NewScratch) -> Launch:
        return BoundSequence(self, steps, new_scratch)

    def extremes(self, indices: HostArray, scratch: Scratch) -> Callable[[], tuple[int, int]]:
        if indices.size <= _FEW_INDICES:
            numbers = indices.ravel().tolist()
            found = min(numbers), max(numbers)
        else:
            found = int(indices.min()), int(indices.max())
        return lambda: found

    def wait(self) -> None:
        """Kernels have finished when they return."""
