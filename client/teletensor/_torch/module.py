"""What `from_torch` gives: the root of a mirrored tree, which runs the exported graph on that tree's tensors."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from teletensor_proto import dtypes
from teletensor_proto.errors import ArgumentError, DTypeError, StateError, shown

from .. import _dispatch, _storage
from .._compile.structure import is_array
from .._creation import asarray, tensor_from
from .._session import Place, pinned_place
from .._tensor import Tensor
from ..nn import Module
from .arguments import require_same
from .graphs import Graph, Graphs
from .mirror import Mirror, Part
from .program import dtype_of

_MODES = {True: "training", False: "evaluation"}


class Imported(Part):
    """Its members have the PyTorch module's names, so it keeps clear of all others."""

    def __init__(self, source: Any, graphs: Graphs) -> None:
        super().__init__(source)
        Mirror().fill(self, source)
        self.__signature__ = graphs.arguments.signature
        self.__runner = _Runner(self, source, graphs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.__runner.call(self, args, kwargs)


def _kind(member: Any) -> Any:
    """What the graph has frozen of it."""
    return f"{member.dtype} tensor of shape {member.shape}" if isinstance(member, Tensor) else type(member).__name__


def _identity(constant: Any) -> Hashable:
    return constant.data_ptr(), constant.dtype, constant.shape, constant.stride()


class _Runner:
    def __init__(self, root: Module, source: Any, graphs: Graphs) -> None:
        self._graphs = graphs
        # By the prefix of each part's names, its mode and the kind of each member.
        self._parts: dict[str, tuple[bool, dict[str, str]]] = {}
        for prefix, part in root._walk():
            twin = source.get_submodule(prefix[:-1])
            names = (*twin._parameters, *twin._buffers, *twin._modules)
            self._parts[prefix] = part.training, {name: _kind(getattr(part, name)) for name in names}
        self._constants = {_identity(x): asarray(x) for x in graphs.first.constants.values()}

    def _state(self, root: Module) -> dict[str, Any]:
        """The tree's members by their dotted names, once it is known to be the tree that was exported."""
        state: dict[str, Any] = {"": root}
        for prefix, (was_training, kinds) in self._parts.items():
            part = state[prefix[:-1]]
            if part.training != was_training:
                raise StateError(
                    f"{prefix[:-1] or 'the module'} was exported in {_MODES[was_training]} mode, and cannot run in "
                    f"another; call {'eval' if was_training else 'train'}() on the PyTorch module before from_torch"
                )
            for name, kind in kinds.items():
                member = state[prefix + name] = getattr(part, name, None)
                if _kind(member) != kind:
                    raise StateError(
                        f"{prefix}{name} has become a {_kind(member)}, but the exported graph has its layers, shapes "
                        "and dtypes frozen; change the PyTorch module before from_torch"
                    )
        return state

    def call(self, root: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, names = self._state(root), self._graphs.arguments.names
        leaves = self._graphs.arguments.leaves_of(args, kwargs)
        place = _dispatch.place_of((*state.values(), *leaves, *self._constants.values()))
        given = [_input(*each, place) for each in zip(names, leaves, self._graphs.first.examples, strict=True)]
        graph = self._graphs.for_shapes(tuple(shape for _, shape in given))
        pinned = pinned_place.set(place)
        try:
            for path, constant in graph.constants.items():
                state[path] = asarray(self._constants.get(_identity(constant), constant), device=place.device)
            return _run(graph, state, [value for value, _ in given], leaves)
        finally:
            pinned_place.reset(pinned)


def _run(graph: Graph, state: dict[str, Any], given: list[Any], leaves: list[Any]) -> Any:
    positions = iter(range(len(given)))
    sources = [next(positions) if path is None else path for path in graph.sources]
    inputs = [given[source] if isinstance(source, int) else state[source] for source in sources]
    for at in graph.written:
        source, target = sources[at], inputs[at]
        callers = leaves[source] if isinstance(source, int) else None
        if isinstance(callers, Tensor) and not (callers is target and target.is_contiguous()):
            raise ArgumentError("the module writes to an input, which must be contiguous and of the example's dtype")
        others = (x for other, x in enumerate(given) if other != source and isinstance(x, Tensor))
        if any(_storage.storage_of(x) is _storage.storage_of(target) for x in others):
            raise ArgumentError("the module writes to a tensor that shares memory with an input; give a clone of it")
    # Inside the graph a copy may be a view, as of a weight. A clone of what is new costs nothing.
    outputs = [x.clone() if isinstance(x, Tensor) else x for x in graph.program(inputs)]
    for at, value in zip(graph.written, outputs, strict=False):
        inputs[at].copy_(value if graph.sources[at] is None else value.detach())
    return pytree.tree_unflatten(outputs[len(graph.written) :], graph.output_structure)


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
