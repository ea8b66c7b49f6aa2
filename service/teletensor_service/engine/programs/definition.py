"""A program as a client defines it. `docs/protocol.md` specifies it.

Its values are numbered from 1: the captured tensors, then the arguments, and then whatever its body makes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from teletensor_proto import dtypes, wire
from teletensor_proto.errors import MalformedError, TooLargeError, shown
from teletensor_proto.layout import Spec, spanning
from teletensor_proto.ops import OPS
from teletensor_proto.ops.params import integers


class Definition(NamedTuple):
    # Ids in the session.
    captured: Sequence[int]
    arguments: Sequence[Spec]
    body: Sequence[Any]
    outputs: Sequence[int]
    # The captured tensors and arguments that the body may write to.
    written: frozenset[int]


def _are_numbers(values: Sequence[object]) -> bool:
    return all(type(each) is int and each > 0 for each in values)


def argument_spec(layout: object, device: str) -> Spec:
    match layout:
        case (str(dtype), tuple(shape), tuple(strides)) if len(shape) == len(strides):
            dtypes.ANY.require(dtypes.as_dtype(dtype))
            return spanning(dtypes.as_dtype(dtype), integers(shape), integers(strides), device)
    raise MalformedError(f"an argument is [dtype, shape, strides], not {shown(layout)}")


def parse(captured: Sequence[Any], attrs: Any, device: str, most_ops: int) -> Definition:
    match attrs:
        case {"arguments": tuple(layouts), "body": tuple(body), "outputs": tuple(outputs), "written": tuple(written)}:
            if len(captured) + len(layouts) + len(body) + len(outputs) > most_ops:
                raise TooLargeError(f"a program has at most {most_ops:,} ops, inputs and outputs (--max-batch-ops)")
            inputs = len(captured) + len(layouts)
            if not all(type(each) is int for each in captured):
                raise MalformedError("a program's operands are the ids of the tensors that it captures")
            if not (_are_numbers((*outputs, *written)) and max(written, default=0) <= inputs):
                raise MalformedError("a program's values are numbered from 1, and only inputs are listed as written")
            for each in body:
                if not (wire.is_well_formed(each) and (each[0] in OPS or each[0] == wire.SNAPSHOT)):
                    raise MalformedError(f"a program's body has only ops, and not {shown(each)}")
            arguments = [argument_spec(layout, device) for layout in layouts]
            return Definition(captured, arguments, body, outputs, frozenset(written))
    raise MalformedError("a program's attributes are its arguments, body, outputs and written")
