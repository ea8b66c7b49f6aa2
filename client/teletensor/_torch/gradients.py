"""Writes into the graph where PyTorch's gradients are not those of its ops, which export by itself forgets."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree as pytree

from teletensor_proto.errors import ArgumentError

torch.library.define("teletensor::own_backward", "(Tensor result, Tensor operand, str name) -> Tensor")
torch.library.register_fake("teletensor::own_backward", lambda result, operand, name: torch.empty_like(result))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _detached(values: Any) -> Any:
    return pytree.tree_map(lambda x: x.detach() if _is_float(x) else x, values)


class _Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Under `no_grad` or `inference_mode`, it detaches what an op reads."""

    def __init__(self) -> None:
        super().__init__()
        self.functions_entered = 0

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_query = name == "__get__" and function.__self__.__name__ not in ("T", "mT", "H", "mH", "real", "imag")
        if torch.is_grad_enabled() or self.functions_entered or is_query or name == "__set__":
            return function(*args, **kwargs)
        if "out" in kwargs:
            written = kwargs["out"]
            args, kwargs = _detached(args), _detached(kwargs) | {"out": written}
        elif kwargs.get("inplace") or name.rstrip("_") + "_" == name or name in _WRITING_OPERATORS:
            written = args[0] if args else None
            args, kwargs = (*args[:1], *_detached(args[1:])), _detached(kwargs)
        else:
            written, (args, kwargs) = None, _detached((args, kwargs))
        for x in filter(_is_float, pytree.tree_leaves(written)):
            if x.requires_grad or isinstance(x, torch.nn.Parameter):
                raise ArgumentError(f"under torch.no_grad(), {name} writes to a tensor that has gradients")
        return function(*args, **kwargs)


_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "mod"))}


@contextlib.contextmanager
def watched(module: Any) -> Iterator[None]:
    """While the module's forward runs, and not during the rest of export."""
    watcher, thread = _Watcher(), threading.get_ident()
    forward = contextlib.ExitStack()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        plain_apply = super(_SingleLevelFunction, cls).apply
        if threading.get_ident() != thread or watcher.functions_entered:
            return plain_apply(*args, **kwargs)
        watcher.functions_entered += 1
        try:
            results = plain_apply(*args, **kwargs)
        finally:
            watcher.functions_entered -= 1
        if not torch.is_grad_enabled():
            return _detached(results)

        def marked(result: Any) -> Any:
            for operand in filter(_is_float, (result, *args)) if _is_float(result) else ():
                result = torch.ops.teletensor.own_backward(result, operand, cls.__name__)
            return result

        return pytree.tree_map(marked, results)

    def begin(*_: object) -> None:
        if threading.get_ident() == thread:
            forward.enter_context(watcher)
            # Every Function passes here, even one whose `apply` was looked up long ago.
            _SingleLevelFunction.apply = classmethod(apply)
            forward.callback(delattr, _SingleLevelFunction, "apply")

    def end(*_: object) -> None:
        if threading.get_ident() == thread:
            forward.close()

    with module.register_forward_pre_hook(begin, prepend=True), module.register_forward_hook(end, always_call=True):
        yield
