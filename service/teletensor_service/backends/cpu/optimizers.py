"""Optimizer steps: in C for the parameters that fit, and as fused graphs for the others."""

import functools
from typing import TYPE_CHECKING

from teletensor_proto.hostdata import HostArray
from teletensor_proto.ops.optim import ADAM_FIELDS, SGD_FIELDS

from .. import optimizers
from ..interface import Kernel, Scratch
from .native import kernels
from .native.library import Call, Library, joined

if TYPE_CHECKING:
    from .backend import CpuBackend

_STEPS = {"sgd_step": (kernels.sgd_step, len(SGD_FIELDS)), "adam_step": (kernels.adam_step, len(ADAM_FIELDS))}


def split(name: str, library: Library, skip: HostArray, *fields: HostArray) -> tuple[Call, list[HostArray]]:
    """One call for all parameters that fit, and the fields of the others."""
    bind, width = _STEPS[name]
    calls: list[Call] = []
    others: list[HostArray] = []
    for start in range(0, len(fields), width):
        if call := bind(library, skip, fields[start : start + width]):
            calls.append(call)
        else:
            others += fields[start : start + width]
    return joined(calls), others


def _step(name: str, backend: "CpuBackend", scratch: Scratch, skip: HostArray, *fields: HostArray) -> None:
    if backend.library is None:
        optimizers.KERNELS[name](backend, scratch, skip, *fields)
        return
    call, others = split(name, backend.library, skip, *fields)
    # These go first: they can run out of memory, and do so before they write.
    optimizers.KERNELS[name](backend, scratch, skip, *others)
    backend.library.run(call)


KERNELS: dict[str, Kernel] = {name: functools.partial(_step, name) for name in _STEPS}
