"""A compiled function: a bounded cache of recordings, by what each depends on."""

import collections
import functools
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

from teletensor_proto.errors import DTypeError, shown

from .. import _dispatch, _dtypes, _modes
from .._creation import tensor_from
from .._session import current_place
from .._tensor import Tensor
from .structure import Structure, flatten, rebuild
from .trace import Trace, record

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_SIGNATURES = 128
# For one signature, as in training and in evaluation mode.
_MOST_VARIANTS = 4


class Compiled(Generic[Arguments, Result]):
    """What `compile` gives. It is called like the function."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: collections.OrderedDict[tuple[Structure, Hashable], list[Trace]] = collections.OrderedDict()
        self._recording = threading.RLock()
        self._recordings = 0

    @property
    def recordings(self) -> int:
        """How often the function has been recorded. If this keeps growing, something that it freezes keeps changing."""
        return self._recordings

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _modes.tracers and _modes.active_tracer():
            return self._function(*args, **kwargs)
        arguments: list[Any] = []
        structure = flatten((args, kwargs), arguments)
        signature: list[object] = [_modes.recording.get()[0], _modes.autocast_dtype.get()[0], _dtypes.default_float]
        for at, x in enumerate(arguments):
            if not isinstance(x, Tensor):
                x = arguments[at] = tensor_from(x, None, _dispatch.place_of(tuple(arguments)))
            spec = x._spec
            signature += x._queue, spec.device, spec.dtype, spec.shape, spec.strides
            signature.append(x.requires_grad and 1 + x.is_leaf)
        key = structure, tuple(signature) if arguments else (*signature, current_place())
        for trace in self._traces.get(key, ()):
            if (given := trace.inputs_for(arguments)) is not None:
                break
        else:
            trace, given = self._record(key, arguments)
        if not trace.can_replay(*given):
            args, kwargs = rebuild(structure, iter(arguments))
            return self._function(*args, **kwargs)
        return trace.replay(*given)  # type: ignore[no-any-return]

    def _record(
        self, key: tuple[Structure, Hashable], arguments: list[Tensor]
    ) -> tuple[Trace, tuple[list[Tensor], list[Tensor]]]:
        _dispatch.queue_of(tuple(arguments))
        with self._recording:
            trace, captured = record(self._function, key[0], arguments)
            self._recordings += 1
            traces = collections.OrderedDict(
                (each, alive) for each, known in self._traces.items() if (alive := [t for t in known if not t.is_dead])
            )
            traces[key] = [trace, *traces.pop(key, ())][:_MOST_VARIANTS]
            if len(traces) > _MOST_SIGNATURES:
                traces.popitem(last=False)
            self._traces = traces
        return trace, trace.inputs_of_first_call(captured, arguments)

    def publish(self, name: str, *, shared: bool = False, persist: bool = False) -> None:
        """Make it callable by name over HTTP and gRPC, with the present values of the tensors that it uses.

        Callers can give the shapes that it has been called with. It is a published value, as with `Session.publish`.
        """
        from .publishing import publish

        traces = [(key[0], trace) for key, known in self._traces.items() for trace in known]
        publish(self._function, traces, name, shared, persist)


def compile(function: Callable[Arguments, Result], /) -> Compiled[Arguments, Result]:
    """Record a function once for each signature of its tensors, and then run it on the server with one small message.

    It may do a whole training step. It cannot read values, and its Python numbers and control flow are frozen.
    """
    if not callable(function):
        raise DTypeError(f"takes a function or a module, not {shown(function)}", "compile")
    return Compiled(function)
