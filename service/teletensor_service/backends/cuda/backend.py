"""The Backend protocol over a Driver, and the table of CUDA kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType, Kind
from teletensor_proto.layout import Shape, Spec
from teletensor_proto.wire import Bytes

from .. import portable
from ..graph import INPUT, SCALAR, Graph, Node, Reduction, copy_graph
from ..interface import Array, Kernel, Plan, Scratch, Verdict
from ..routines import ROUTINES
from ..steps import Launch, NewScratch, Step
from . import fft, indexing, linalg, matmul, random, replay, rows, scan, sorting, walk
from .array import DeviceArray
from .driver import DeviceMemory, Driver
from .fused import ElementwisePlan, ReductionPlan
from .program import KernelCache, Program, blocks_for, instance
from .slots import Slots
from .transfers import Transfers

# The rest is for loaded kernels, staging buffers, graphs and what cudaMalloc loses to rounding.
_SHARE_OF_MEMORY = 0.9
_CACHED_PLANS = 512


def _arange(backend: "CudaBackend", scratch: Scratch, out: DeviceArray, *, start: float, step: float) -> None:
    # Unsigned 64-bit arithmetic wraps, which makes it exact for every integer dtype.
    whole = dtypes.kind_of(out.dtype) is Kind.INTEGER
    dtype = dtypes.UINT64 if whole else dtypes.FLOAT64
    first, distance = (walk.scalar_words(np.array(n % (1 << 64) if whole else n, dtype)) for n in (start, step))
    words = first + distance + walk.elements(out.shape, (out,)).words
    program = Program(("elementwise",), instance("arange", [out.dtype, dtype]), len(words))
    backend.cache.launch(program, blocks_for(out.size), words, scratch)


def _no_scratch(shape: Shape, dtype: DType) -> NoReturn:
    raise ValueError("this graph has too many operands to run without scratch space")


def _noting_writes(kernel: Kernel) -> Kernel:
    """Nothing says which of its arrays a kernel writes, so all count as written."""

    def noting(backend: "CudaBackend", scratch: Scratch, *arrays: Array, **arguments: Any) -> Verdict | None:
        try:
            return kernel(backend, scratch, *arrays, **arguments)
        finally:
            backend.transfers.note_writes(arrays)

    return noting


# These call CuPy's array functions, which may wait or copy from the host, so no graph can hold them.
_LIBRARY_KERNELS: dict[str, Kernel] = {
    **{name: linalg.factorization_kernel(name) for name in ROUTINES},
    "solve": linalg.solve,
    **{name: fft.transform_kernel(name) for name in ("fftn", "ifftn", "rfftn", "irfftn")},
}
KERNELS: dict[str, Kernel] = {
    **portable.KERNELS,
    **_LIBRARY_KERNELS,
    "arange": _arange,
    "index": indexing.index,
    "index_assign": indexing.index_assign,
    "index_add": indexing.index_add,
    "nonzero": scan.nonzero,
    "cumulative_sum": scan.running_kernel("RunningSum", 0),
    "cumulative_prod": scan.running_kernel("Product", 1),
    "sort": sorting.sort,
    "argsort": sorting.argsort,
    "topk": sorting.topk,
    "searchsorted": sorting.searchsorted,
    "random_uniform": random.uniform,
    "random_normal": random.normal,
    "random_integers": random.integers,
    "argmax": rows.position_kernel("argmax"),
    "argmin": rows.position_kernel("argmin"),
    "matmul": matmul.matmul,
    "softmax": rows.softmax,
    "layer_norm": rows.layer_norm,
}


class CudaBackend:
    # A cautious guess, not a measurement: about what a small GPU's memory allows.
    work_per_second = 3e10
    # A launch costs the same however little it does, so fusing always pays.
    fuse_from = 0
    asynchronous = True
    kernels: Mapping[str, Kernel] = {name: _noting_writes(kernel) for name, kernel in KERNELS.items()}

    def __init__(self, driver: Driver, device: str) -> None:
        self.driver = driver
        self.device = device
        self.description = driver.description
        self.cache = KernelCache(driver)
        self.transfers = Transfers(driver)
        # The engine caches its plans; this is for those behind copies and kernels.
        self._plans = functools.lru_cache(_CACHED_PLANS)(self._new_plan)
        self.slots = Slots(driver)

    def attach(self) -> None:
        self.driver.attach()

    def default_memory_limit(self) -> int:
        return int(self.driver.free_bytes() * _SHARE_OF_MEMORY)

    def allocate(self, nbytes: int) -> DeviceMemory:
        return self.driver.allocate(nbytes)

    def view(self, memory: DeviceMemory, spec: Spec) -> DeviceArray:
        size = spec.dtype.itemsize
        strides = tuple([stride * size for stride in spec.strides])
        return DeviceArray(memory, memory.ptr + spec.offset * size, spec.shape, strides, spec.dtype)

    def upload(self, target: DeviceArray, data: Bytes) -> None:
        # Nothing on the device would notice a copy that ran over into another tensor.
        if (given := memoryview(data).nbytes) != target.nbytes:
            raise ValueError(f"{given} bytes cannot fill an array of {target.nbytes}")
        if given:
            self.transfers.upload(target, data)

    def download(self, source: DeviceArray, scratch: Scratch) -> bytes:
        if not source.contiguous:
            packed = scratch(source.shape, source.dtype)
            self.copy(packed, source)
            source = packed
        return self.transfers.download(source) if source.size else b""

    def copy(self, target: DeviceArray, source: Array) -> None:
        if target.size:
            graph = copy_graph(source.dtype, target.dtype, INPUT if isinstance(source, DeviceArray) else SCALAR)
            self.plan(graph).run(target.shape, (source,), (target,), (), _no_scratch)

    def on_device(self, operand: Array, scratch: Scratch) -> DeviceArray:
        """An operand that may be a scalar as an array, for kernels that take only arrays."""
        if isinstance(operand, DeviceArray):
            return operand
        array: DeviceArray = scratch((), operand.dtype)
        self.copy(array, operand)
        return array

    def reduce(self, kernel: str, out: DeviceArray, x: DeviceArray, axes: Shape, scratch: Scratch) -> None:
        graph = Graph((Node(INPUT, (), x.dtype),), (), Reduction(kernel, 0, out.dtype))
        self.plan(graph).run(x.shape, (x,), (out,), axes, scratch)

    def plan(self, graph: Graph) -> Plan:
        return self._plans(graph)

    def _new_plan(self, graph: Graph) -> Plan:
        if graph.reduction is None:
            return ElementwisePlan(graph, self.cache, self.transfers)
        return ReductionPlan(graph, graph.reduction, self.cache, self.transfers)

    def direct(self, graph: Graph) -> Callable[..., None]:
        plan = self.plan(graph)

        def run(*arrays: Array) -> None:
            if arrays[-1].size:
                plan.run(arrays[-1].shape, arrays[:-1], arrays[-1:], (), _no_scratch)

        return run

    def sequence(self, steps: Sequence[Step], new_scratch: NewScratch) -> Launch:
        return replay.sequence(self, steps, new_scratch, _LIBRARY_KERNELS)

    def extremes(self, indices: DeviceArray, scratch: Scratch) -> Callable[[], tuple[int, int]]:
        pair, fetch = self.slots.take(indices.dtype)
        for at, kernel in enumerate(("min", "max")):
            self.reduce(kernel, pair[at], indices, tuple(range(indices.ndim)), scratch)
        return fetch

    def wait(self) -> None:
        self.transfers.wait()
