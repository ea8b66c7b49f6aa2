"""A compiled program's steps, each worked out ahead into calls of C or of NumPy. Neighbours in C become one call."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from teletensor_proto.hostdata import HostArray

from .. import portable
from ..graph import copy_graph
from ..steps import Fused, Launch, Named, NewScratch, Step, plain_launch
from . import blocks, indexing, matmul, optimizers, reduce
from .native import graphs
from .native.kernels import BINDERS
from .native.library import Call, joined

if TYPE_CHECKING:
    from .backend import CpuBackend

Piece: TypeAlias = Call | Launch

# A program is there to be run often, so its graphs are hot after this many runs, however small they are.
_RUNS_UNTIL_HOT = 3
_ONLY_COPIES = ("constant", "full", "assign", "reshape", "concat", "stack")
_PREBOUND = {
    "matmul": matmul.prebound,
    "index": indexing.prebound_index,
    "embedding": lambda out, ids, weight: indexing.prebound_index(out, weight, ids, axis=0),
    "index_add": indexing.prebound_index_add,
    "argmax": functools.partial(reduce.prebound_position, "argmax"),
    "argmin": functools.partial(reduce.prebound_position, "argmin"),
}


class _Copies:
    """Stands in for the backend, to learn what a kernel that only copies would copy."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def copy(self, target: HostArray, source: HostArray) -> None:
        if target.size:
            self.steps.append(Fused(copy_graph(source.dtype, target.dtype), target.shape, [source], [target], ()))


def _expanded(step: Step) -> Iterable[Step]:
    if isinstance(step, Fused) or step.kernel not in _ONLY_COPIES:
        return (step,)
    copies = _Copies()
    portable.KERNELS[step.kernel](copies, None, *step.arrays, **step.arguments)
    return copies.steps


class BoundSequence:
    def __init__(self, backend: "CpuBackend", steps: Sequence[Step], new_scratch: NewScratch) -> None:
        self._backend = backend
        self._new_scratch = new_scratch
        self._steps = [part for step in steps for part in _expanded(step)]
        # The steps that NumPy runs until their code is ready.
        self._waiting: dict[int, graphs.Variant] = {}
        self._pieces = [self._bind(number) for number in range(len(self._steps))]
        self._launches = self._joined()

    def __call__(self) -> None:
        if self._waiting:
            self._take_up_code()
        for launch in self._launches:
            launch()

    def _take_up_code(self) -> None:
        for variant in set(self._waiting.values()):
            variant.warm(graphs.HOT // _RUNS_UNTIL_HOT)
        settled = [number for number, variant in self._waiting.items() if variant.code or variant.has_failed]
        for number in settled:
            if self._waiting.pop(number).code:
                self._pieces[number] = self._bind(number)
        if settled:
            self._launches = self._joined()

    def _joined(self) -> list[Launch]:
        launches: list[Launch] = []
        library, pieces = self._backend.library, itertools.chain.from_iterable(self._pieces)
        for is_call, group in itertools.groupby(pieces, lambda piece: isinstance(piece, Call)):
            neighbours: list[Any] = list(group)
            launches += [library.launch(joined(neighbours))] if is_call and library else neighbours
        return launches

    def _bind(self, number: int) -> Sequence[Piece]:
        step = self._steps[number]
        pieces = self._fused(number, step) if isinstance(step, Fused) else self._named(step)
        return [plain_launch(self._backend, step, self._new_scratch)] if pieces is None else pieces

    def _fused(self, number: int, step: Fused) -> Sequence[Piece] | None:
        graph, shape, inputs, outputs, axes = step
        plan, scratch = self._backend.plan(graph), self._new_scratch()
        last: list[Piece] = []
        if graph.reduction:
            # The values are stored in order, unless an input holds them so already.
            is_stored = len(graph.nodes) == len(outputs) == 1 and inputs[0].shape == shape
            is_stored = is_stored and inputs[0].flags.c_contiguous
            dtype = graph.nodes[graph.reduction.source].dtype
            if not reduce.is_one_plain_tile(shape, axes, dtype, outputs[-1].dtype):
                return None
            values = inputs[0] if is_stored else scratch(shape, dtype)
            last += reduce.prebound(graph.reduction.kernel, values, axes, outputs[-1])
            if is_stored:
                return last
            plan, outputs = self._backend.plan(graphs.without_reduction(graph)), [*outputs[:-1], values]

        bound = plan.compiled and plan.compiled.bind(shape, inputs, outputs)
        if isinstance(bound, Call):
            return [bound, *last]
        if bound:
            self._waiting[number] = bound
        if math.prod(shape) > blocks.BLOCK_ELEMENTS:
            return None
        return [*plan.prebound(shape, inputs, outputs, scratch), *last]

    def _named(self, step: Named) -> Sequence[Piece] | None:
        name, arrays, arguments = step
        library = self._backend.library
        if library and name in optimizers.KERNELS:
            call, others = optimizers.split(name, library, *arrays)
            rest = plain_launch(self._backend, Named(name, [arrays[0], *others], {}), self._new_scratch)
            return [rest, call] if others else [call]
        if library and name in BINDERS and (bound := BINDERS[name](library, *arrays, **arguments)):
            return [bound]
        launch = _PREBOUND[name](*arrays, **arguments) if name in _PREBOUND else None
        return launch and [launch]
