"""A tree of our modules with the names and the tensors of a PyTorch module, which runs that module's graph."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType
from teletensor_proto.errors import ArgumentError, DTypeError, StateError, shown

from .. import _dispatch, _storage
from .._compile.structure import is_array
from .._creation import asarray, tensor_from
from .._session import Place, pinned_place
from .._tensor import Tensor
from ..nn import Module, ModuleDict, ModuleList, Parameter
from .arguments import require_same
from .graphs import Graph, Graphs
from .program import dtype_of

_MODES = {True: "training", False: "evaluation"}


class Part(Module):
    """Holds the tensors of a submodule. The graph is one, so this cannot be called alone."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise StateError("only the whole of an imported module can be called; give this part to from_torch by itself")


class Imported(Module):
    def __init__(self, source: Any, graphs: Graphs) -> None:
        tensors = {
            **dict(source.named_parameters(remove_duplicate=False)),
            **dict(source.named_buffers(remove_duplicate=False)),
        }
        self._dtypes = {name: _checked_dtype(name, x) for name, x in tensors.items()}
        self._graphs = graphs
        self._modes = {name: each.training for name, each in source.named_modules()}
        _Mirror().fill(self, source)
        # Plain attributes. The literals in forward are numbered anew in each graph, so they are not kept.
        attributes = {name: x for name, x in graphs.first.constants.items() if _has_attribute(source, name)}
        self._constants = {name: asarray(x) for name, x in attributes.items()}
        self.__signature__ = graphs.arguments.signature

    def _find(self, path: str) -> Any:
        return functools.reduce(getattr, path.split("."), self) if path else self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for path, was_training in self._modes.items():
            if self._find(path).training != was_training:
                raise StateError(
                    f"{path or 'the module'} was exported in {_MODES[was_training]} mode, and cannot run in another; "
                    f"call {'eval' if was_training else 'train'}() on the PyTorch module before from_torch"
                )
        leaves = self._graphs.arguments.leaves_of(args, kwargs)
        state = {path: self._tensor(path) for path in self._dtypes}
        place = _dispatch.place_of((*state.values(), *leaves, *self._constants.values()))
        checks = zip(self._graphs.arguments.names, leaves, self._graphs.first.examples, strict=True)
        given = [_input(name, value, example, place) for name, value, example in checks]
        graph = self._graphs.for_shapes(tuple(shape for _, shape in given))
        pinned = pinned_place.set(place)
        try:
            return self._run(graph, state, [value for value, _ in given], place)
        finally:
            pinned_place.reset(pinned)

    def _tensor(self, path: str) -> Tensor:
        x = self._find(path)
        if not isinstance(x, Tensor) or x.dtype != self._dtypes[path]:
            raise StateError(
                f"{path} was {self._dtypes[path]} when it was exported, and the graph has its dtypes frozen; "
                "convert the PyTorch module before from_torch, or use tt.autocast"
            )
        return x

    def _run(self, graph: Graph, state: dict[str, Tensor], given: list[Any], place: Place) -> Any:
        for path, constant in graph.constants.items():
            state[path] = asarray(self._constants.get(path, constant), device=place.device)
        leaves = iter(given)
        inputs = [next(leaves) if path is None else state[path] for path in graph.sources]
        for at in graph.written:
            _require_alone(inputs[at], given if graph.sources[at] is None else [inputs[at], *given])
        # Inside the graph a copy may be a view, as of a weight. A clone of what is new costs nothing.
        outputs = [x.clone() if isinstance(x, Tensor) else x for x in graph.program(inputs)]
        for at, value in zip(graph.written, outputs, strict=False):
            inputs[at].copy_(value if graph.sources[at] is None else value.detach())
        return pytree.tree_unflatten(outputs[len(graph.written) :], graph.output_structure)


def _has_attribute(module: Any, path: str) -> bool:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module) is not None


def _require_alone(written: Tensor, inputs: list[Any]) -> None:
    storage = _storage.storage_of(written)
    if sum(isinstance(x, Tensor) and _storage.storage_of(x) is storage for x in inputs) > 1:
        raise ArgumentError("the module writes to a tensor that shares memory with another input; give a clone of it")


def _checked_dtype(name: str, x: Any) -> DType:
    if x.is_meta or x.layout != torch.strided:
        raise ArgumentError(f"{name} is {'on the meta device, and has no values' if x.is_meta else 'sparse'}")
    try:
        return dtype_of(x)
    except DTypeError:
        raise DTypeError(f"{name} is {x.dtype}, which is not supported") from None


def _input(name: str, value: Any, example: Any, place: Place) -> tuple[Any, tuple[int, ...]]:
    """What the graph takes for it, and its shape."""
    if isinstance(example, torch.SymInt) and type(value) is int:
        return value, (value,)
    if not isinstance(example, torch.Tensor):
        require_same(name, value, example)
        return value, ()
    if not is_array(value):
        raise DTypeError(f"{name} is a tensor or an array, not {shown(value)}")
    x, wanted = tensor_from(value, None, place), dtype_of(example)
    are_floats = dtypes.kind_of(x.dtype) is dtypes.kind_of(wanted) is dtypes.Kind.FLOAT
    if x.dtype != wanted and not (are_floats or (wanted.kind in "iu" and np.can_cast(x.dtype, wanted))):
        raise DTypeError(f"{name} is {x.dtype}, but the example's was {wanted}")
    return x.astype(wanted, copy=False), x.shape


class _Mirror:
    """What is one object in PyTorch is one here, and what is the same memory there is the same here."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}
        self._uploaded: dict[Hashable, Tensor] = {}

    def fill(self, module: Module, source: Any) -> None:
        self._made[id(source)], module.training = module, source.training
        for name, x in source._parameters.items():
            setattr(module, name, self._tensor(x))
        for name, x in source._buffers.items():
            module.register_buffer(name, self._tensor(x), name not in source._non_persistent_buffers_set)
        for name, child in source._modules.items():
            if child is not None and id(child) not in self._made:
                is_list = isinstance(child, torch.nn.ModuleList | torch.nn.Sequential)
                self.fill(
                    ModuleList() if is_list else ModuleDict() if isinstance(child, torch.nn.ModuleDict) else Part(),
                    child,
                )
            setattr(module, name, self._made.get(id(child)))

    def _tensor(self, x: Any) -> Any:
        if x is not None and id(x) not in self._made:
            memory = x.data_ptr() or id(x), x.dtype, x.shape, x.stride()
            if memory not in self._uploaded:
                self._uploaded[memory] = asarray(x)
            ours = self._uploaded[memory]
            self._made[id(x)] = Parameter(ours, x.requires_grad) if isinstance(x, torch.nn.Parameter) else ours.detach()
        return self._made.get(id(x))
