"""Holds back large elementwise ops until it has seen their frees, then runs them as one kernel.

Invariants:
- A session has at most one open run, and a pending storage (one with a `node`) belongs to it.
- Every write either ends the run or closes it first, so a run's inputs do not change while it is open.
- Closing allocates everything before it computes anything: a run that fails has changed no tensor.
- Only results that still have a handle are stored.
"""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from teletensor_proto.layout import Spec, dense
from teletensor_proto.ops import Call, Effect

from ..backends.graph import Graph, Reduction
from ..backends.interface import Array, Backend, Plan
from .marks import Failure, Origin
from .run import Assigned, Reduced, Result, Run, single_op_graph
from .storage import Handle, HandleTable, Operand, Storage

# These bound a generated kernel's size and parameters, and how much a run holds on to.
MAX_OPS = 64
MAX_NODES = 192
MAX_INPUTS = 21
_CACHED_PLANS = 1024
# An op with less work than this is no reason to close a run that it does not depend on.
_SMALL_WORK = 1 << 16


class Plans:
    """A device's plans, by structure."""

    def __init__(self, backend: Backend) -> None:
        self.fused: Callable[[Graph], Plan] = functools.lru_cache(_CACHED_PLANS)(backend.plan)
        self._direct = functools.lru_cache(_CACHED_PLANS)(backend.direct)
        self.direct_by_call: dict[Call, Callable[..., object]] = {}

    def direct(self, call: Call, arrays: list[Array]) -> Callable[..., object]:
        if len(self.direct_by_call) >= _CACHED_PLANS:
            self.direct_by_call.clear()
        function = self._direct(single_op_graph(call, [array.dtype for array in arrays]))
        self.direct_by_call[call] = function
        return function


class Planner:
    def __init__(self, table: HandleTable, plans: Plans) -> None:
        self._table = table
        self._plans = plans
        self.fuse_from = max(table.pool.backend.fuse_from, 1)
        self.run: Run | None = None

    def admits(self, run: Run, call: Call, operands: list[Operand]) -> bool:
        """Can this op join the open run, or be executed while the run stays open?"""
        if run.ended or call.effect is Effect.WRITE:
            return False
        pending = [each for each in operands if isinstance(each, Handle) and each.storage.node is not None]
        if not all(map(run.computes, pending)):
            return False
        if call.effect is Effect.ASSIGN:
            return self._can_assign(run, *operands)
        if call.effect is Effect.ELEMENTWISE and call.outputs[0].size >= self.fuse_from:
            return self._can_extend(run, call.outputs[0], bool(pending))
        return call.effect is Effect.REDUCE if pending else call.work < _SMALL_WORK

    def _can_extend(self, run: Run, result: Spec, depends_on_run: bool) -> bool:
        full = len(run.results) >= MAX_OPS or len(run.nodes) >= MAX_NODES or len(run.inputs) > MAX_INPUTS
        if full or result.shape != run.shape:
            return False
        # One op at a time frees its inputs as it goes, so unrelated ops share a run only while there is room.
        needed = result.nbytes + sum(each.spec.nbytes for each in run.live_results())
        return depends_on_run or needed <= self._table.pool.available

    def _can_assign(self, run: Run, target: Operand, value: Operand) -> bool:
        if not (isinstance(target, Handle) and isinstance(value, Handle)):
            return False
        # Blocks are written one by one, so the run may read its target only at the very place that it writes.
        return (
            value.storage.node is not None
            and target.spec.shape == run.shape
            and all(
                spec.same_elements(target.spec) or not spec.may_overlap(target.spec)
                for storage, spec in run.inputs
                if storage is target.storage
            )
        )

    def defer(self, call: Call, operands: list[Operand], origin: Origin) -> Storage:
        result = Result(Storage(), call.outputs[0], origin)
        self.run = self.run or Run(result.spec.shape)
        self.run.add(call, operands, result)
        return result.storage

    def reduce(self, call: Call, source: Handle, origin: Origin) -> Storage:
        result = Result(Storage(), call.outputs[0], origin)
        run = self.run if self.run and source.storage.node is not None else Run(source.spec.shape)
        reduction = Reduction(call.kernel, run.node_for(source, call.operand_dtypes[0]), result.spec.dtype)
        run.reduced = Reduced(reduction, call.kernel_args["axes"], result)
        if run is not self.run:
            # Held for the moment, since its handle is made only once this returns.
            result.storage.views += 1
            self._finish(run)
            result.storage.views -= 1
        return result.storage

    def assign(self, run: Run, target: Handle, value: Operand, origin: Origin) -> None:
        source = run.node_for(value, target.spec.dtype)
        if target.storage.node is None:
            run.assigned = Assigned(source, Handle(target.storage, target.spec), origin)
        else:
            target.storage.node = source

    def close(self) -> None:
        run, self.run = self.run, None
        if run is not None:
            self._finish(run)

    def discard(self) -> None:
        run, self.run = self.run, None
        if run is not None:
            self._release(run)

    def _finish(self, run: Run) -> None:
        results = run.live_results()
        if run.reduced and not run.reduced.result.storage.views:
            run.reduced = None
        try:
            if results or run.ended:
                self._execute(run, results)
        except Exception as error:
            for result in (*results, *([run.reduced.result] if run.reduced else [])):
                self._table.fail_result(result.storage, Failure(error, result.origin))
                if result.storage.buffer is not None:
                    self._table.release_buffer(result.storage.buffer)
                    result.storage.buffer = None
            if run.assigned:
                self._table.fail_write(run.assigned.target, Failure(error, run.assigned.origin))
        finally:
            self._release(run)

    def _release(self, run: Run) -> None:
        for storage in run.results:
            storage.node = None
        for held in (*run.leaves.values(), run.assigned.target if run.assigned else None):
            if isinstance(held, Handle):
                self._table.release(held)

    def _execute(self, run: Run, results: list[Result]) -> None:
        stored = [result.storage.node for result in results if result.storage.node is not None]
        graph, leaves = run.graph(stored + ([run.assigned.source] if run.assigned else []))
        inputs = [leaf.array() if isinstance(leaf, Handle) else leaf for leaf in leaves]
        outputs = [self._place(result, leaves, inputs) for result in results]
        with contextlib.ExitStack() as stack:
            if run.assigned:
                target = run.assigned.target
                in_place = target.buffer.owners == 1
                outputs.append(stack.enter_context(self._table.writing(target, replaces=True)))
                for at, leaf in enumerate(leaves if in_place else ()):
                    if isinstance(leaf, Handle) and leaf.storage is target.storage:
                        inputs[at] = outputs[-1] if leaf.spec.same_elements(target.spec) else inputs[at]
            if run.reduced:
                outputs.append(self._place_reduced(run, run.reduced))
            if 0 not in run.shape:
                self._table.account.kernels += 1
                scratch = stack.enter_context(self._table.scratch())
                axes = run.reduced.axes if run.reduced else ()
                self._plans.fused(graph).run(run.shape, inputs, outputs, axes, scratch)

    def _place(self, result: Result, leaves: list[Operand], inputs: list[Array]) -> Array:
        """Give a result a buffer: that of the leftmost input that only the run still holds, or a new one."""
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Handle) and leaf.can_become(result.spec):
                result.storage.buffer = leaf.buffer
                leaf.buffer.owners += 1
                inputs[at] = leaf.buffer.view(result.spec)
                return inputs[at]
        result.storage.buffer = self._table.allocate(result.spec)
        return result.storage.buffer.view(result.spec)

    def _place_reduced(self, run: Run, reduced: Reduced) -> Array:
        storage, spec, _ = reduced.result
        storage.buffer = self._table.allocate(spec)
        shape = tuple(1 if axis in reduced.axes else length for axis, length in enumerate(run.shape))
        out = storage.buffer.view(dense(shape, spec.dtype, spec.device))
        if 0 in run.shape and spec.size:
            nothing = np.nan if reduced.reduction.kernel == "mean" else 0
            self._table.pool.backend.copy(out, np.array(nothing, spec.dtype))
        return out
