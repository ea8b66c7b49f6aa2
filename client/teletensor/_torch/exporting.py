"""Asks torch.export for a graph that writes to nothing, and in which the ops of our table are whole."""

import contextlib
import copy
import os
import threading
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from teletensor_proto.errors import ArgumentError, StateError, TeletensorError

from . import gradients
from .aten import LOWERINGS

DATA_DEPENDENT = "control flow that depends on data"
# Export patches PyTorch for the whole process while it runs.
lock = threading.RLock()
# By a part of PyTorch's message.
_ADVICE = {
    "Cache'> in output": "give example_kwargs={'use_cache': False}",
    "fake tensor in the exported program constant": "where forward uses a tensor's .data, use .detach()",
    "expected compiled_fn to be GraphModule": "a buffer that forward writes to may have only one name",
    "specialized it to be a constant": "an axis that varies needs a size of at least 2 in the example",
}


def name_of(op: Any) -> str:
    """An op's name in the table."""
    return str(op).removeprefix("aten.").removesuffix(".default")


def named_tensors(module: Any) -> dict[str, Any]:
    """Parameters and buffers, under each of their names."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


class Exporter:
    """Each export sees the module, and PyTorch's settings, as they were when this was made."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._attributes = {part: _copied(vars(part)) for part in module.modules()}
        self._kinds = self._kinds_of_tensors()
        self._default_dtype = torch.get_default_dtype()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def _kinds_of_tensors(self) -> list[object]:
        return [(x.dtype, x.device, x.shape) for x in named_tensors(self.module).values()]

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part, attributes in self._attributes.items():
                stack.callback(object.__setattr__, part, "__dict__", vars(part))
                object.__setattr__(part, "__dict__", _copied(attributes))
            if self._kinds_of_tensors() != self._kinds:
                raise StateError("the PyTorch module has been converted or moved since; give it to from_torch again")
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._default_dtype)
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", *self._autocast):
                yield

    def export(self, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Any:
        with lock, self._as_it_was(), _explained(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's, about its own code
            with gradients.watched(self.module):
                exported = torch.export.export(self.module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
            self._require_no_hidden_weight(exported)
            decompositions = torch.export.default_decompositions()
            for op in [op for op in decompositions if name_of(op) in LOWERINGS]:
                del decompositions[op]
            decompositions.update(get_decompositions([torch.ops.aten.grid_sampler_2d]))
            return exported.run_decompositions(decompositions)

    def _require_no_hidden_weight(self, exported: Any) -> None:
        """It would become a constant, which neither learns nor follows the weight."""
        owners = {x.untyped_storage().data_ptr(): name for name, x in named_tensors(self.module).items() if x.numel()}
        for target in exported.graph_signature.lifted_tensor_constants:
            if name := owners.get(exported.constants[target].untyped_storage().data_ptr()):
                raise ArgumentError(
                    f"forward reaches {name} through a list, a closure or a stored view, where export cannot follow; "
                    "take it from its module"
                )


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's parameters, children and hooks are in dicts."""
    return {name: copy.copy(each) if isinstance(each, dict | list) else each for name, each in attributes.items()}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except TeletensorError:
        raise
    except GuardOnDataDependentSymNode as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parent)
        callers = [each for each in frames if not each.filename.startswith(libraries)]
        raise ArgumentError(
            f"the module has {DATA_DEPENDENT}, which an exported graph cannot hold; use torch.where, or move the "
            f"branch out of the module ({callers[-1].filename}:{callers[-1].lineno}: {callers[-1].line})"
        ) from error
    except Exception as error:
        advice = "".join(f" ({advice})" for sign, advice in _ADVICE.items() if sign in str(error))
        raise ArgumentError(f"torch.export cannot export the module{advice}: {error}") from error
