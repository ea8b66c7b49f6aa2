"""What NumPy's override protocols call. What the server can do runs there; the rest downloads, and runs in NumPy."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.errors import ArgumentError, DTypeError

from .._composite import beside
from .._creation import asarray
from .._indexing import add_at
from .._tensor import Tensor
from .._transfer import download
from .functions import FUNCTIONS, UFUNC_METHODS, UFUNCS

# On downloaded copies these would give an answer that is wrong about the tensors.
_ABOUT_MEMORY = {"shares_memory", "may_share_memory"}
_signature = functools.cache(inspect.signature)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    return tuple({id(leaf): leaf for leaf in _leaves((args, *kwargs.values())) if isinstance(leaf, Tensor)}.values())


def _on_host(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The copies are read-only, since a write to one would be lost."""
    tensors = _tensors(args, kwargs)
    if not tensors:
        return NotImplemented
    arrays = dict(zip(map(id, tensors), download(tensors), strict=True))
    for array in arrays.values():
        array.flags.writeable = False

    def replaced(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(replaced, value))
        return arrays.get(id(value), value)

    try:
        return function(*replaced(args), **{key: replaced(value) for key, value in kwargs.items()})
    except ValueError as error:
        if "read-only" not in str(error):
            raise
    raise ArgumentError("cannot write into a tensor with these arguments; assign with x[key] = value", f"numpy.{name}")


def _stored(result: Tensor, out: Any) -> Any:
    if out is None:
        return result
    if dtypes.kind_of(result.dtype) > dtypes.kind_of(out.dtype):
        raise DTypeError(f"a {result.dtype} result cannot be stored in place as {out.dtype}")
    out[...] = result if isinstance(out, Tensor) else result.into_data()
    return out


def _on_server(ours: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NotImplemented where we lack the function, or one of these arguments."""
    if ours is None or any(isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUSMm" for leaf in _leaves(args)):
        return NotImplemented
    options = {key: value for key, value in kwargs.items() if key != "out" and value is not vars(np)["_NoValue"]}
    try:
        _signature(ours).bind(*args, **options)
    except TypeError:
        return NotImplemented
    with beside(_tensors(args, kwargs)):
        result = ours(*args, **options)
    out = kwargs.get("out")
    return result if result is NotImplemented else _stored(result, out[0] if isinstance(out, tuple) else out)


def _is_another_librarys(kind: type, protocol: str) -> bool:
    return getattr(kind, protocol, None) not in (None, getattr(np.ndarray, protocol), getattr(Tensor, protocol))


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if any(_is_another_librarys(type(each), "__array_ufunc__") for each in (*inputs, *options.get("out", ()))):
        return NotImplemented
    name = ufunc.__name__
    if method == "at" and isinstance(inputs[0], Tensor):
        if ufunc is not np.add:
            raise ArgumentError("cannot write into a tensor; only numpy.add.at can", f"numpy.{name}.at")
        add_at(*inputs)
        return None
    ours = UFUNCS.get(name) if method == "__call__" else UFUNC_METHODS.get(f"{name}.{method}")
    if ours and method == "__call__" and options.keys() - {"out"} == {"dtype"}:
        with beside(_tensors(inputs, options)):
            inputs = tuple(asarray(each, dtype=options["dtype"]) for each in inputs)
        options = {key: value for key, value in options.items() if key != "dtype"}
    result = _on_server(ours, inputs, options)
    return _on_host(name, getattr(ufunc, method), inputs, options) if result is NotImplemented else result


def call_function(
    function: Callable[..., Any], types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if any(_is_another_librarys(kind, "__array_function__") for kind in types):
        return NotImplemented
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if name in _ABOUT_MEMORY:
        raise DTypeError("cannot look at a tensor's memory, which is on the server", f"numpy.{name}")
    result = _on_server(FUNCTIONS.get(name), args, kwargs)
    return _on_host(name, function, args, kwargs) if result is NotImplemented else result
