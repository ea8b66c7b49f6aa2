"""Checks that indices are in range, the same way for every backend and without waiting where it can."""

from collections.abc import Callable

from teletensor_proto.ops import Call, IndexLimit
from teletensor_proto.ops.indexing import out_of_range

from .marks import Check, Origin, require_passed
from .storage import Handle, HandleTable, Operand


def _verifier(extremes: Callable[[], tuple[int, int]], limit: IndexLimit) -> Callable[[], None]:
    def verify() -> None:
        for index in extremes():
            if not limit.lowest <= index < limit.length:
                raise out_of_range(index, limit.length)

    return verify


def check_indices(table: HandleTable, call: Call, operands: list[Operand], origin: Origin) -> tuple[Check, ...]:
    """Raise for an index that is out of range, or give the checks that will tell later."""
    backend = table.pool.backend
    checks = []
    for limit in call.index_limits:
        indices = operands[limit.operand]
        if not isinstance(indices, Handle):
            continue
        bounds = indices.storage.bounds
        if bounds is None or bounds[0] < limit.lowest or bounds[1] >= limit.length:
            with table.scratch() as scratch:
                checks.append(Check(_verifier(backend.extremes(indices.array(), scratch), limit), origin))
    if backend.asynchronous:
        return tuple(checks)
    require_passed(checks)
    return ()
