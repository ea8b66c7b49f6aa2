"""A tensor's attributes and methods for gradients."""

from typing import TYPE_CHECKING, Any, Self, cast

import teletensor as tt
from teletensor_proto.errors import ArgumentError, shown

from .. import _modes, _tensor
from . import history
from .tape import Edge, Leaf

if TYPE_CHECKING:
    from .._storage import History
    from .._tensor import Operand, Tensor


class Gradients:
    __slots__ = ()

    # See `history`.
    _edge: "Edge | None"
    _link: "Edge | None"
    _history: "History | None"
    _grad: "Tensor | None"

    @property
    def requires_grad(self) -> bool:
        """Whether ops on it are recorded for gradients. It can be set on a leaf."""
        return history.edge_of(self) is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        history.set_requires_grad(cast("Tensor", self), wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and give the tensor itself."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """False if it was computed from tensors that require gradients. Only a leaf gets a `grad`."""
        edge = history.edge_of(self)
        return edge is None or isinstance(edge[0], Leaf)

    @property
    def grad(self) -> "Tensor | None":
        """The sum of the gradients that `backward` has found for this leaf, or None."""
        if _modes.tracers and (tracer := _modes.active_tracer()):
            tracer.note_grad(cast("Tensor", self), is_read=True)
        return self._grad

    @grad.setter
    def grad(self: Any, grad: "Tensor | None") -> None:
        fits = isinstance(grad, _tensor.Tensor) and (grad.shape, grad.dtype, grad._place) == (
            self.shape,
            self.dtype,
            self._place,
        )
        if grad is not None and not fits:
            raise ArgumentError(f"must be None, or {shown(self)} on {self.device}, not {shown(grad)}", "grad")
        if _modes.tracers and (tracer := _modes.active_tracer()):
            tracer.note_grad(self, is_read=False)
        self._grad = grad

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set `grad` to None, which frees it; or without `set_to_none` to zeros."""
        self.grad = None if set_to_none or (grad := self.grad) is None else tt.zeros_like(grad)

    def detach(self: Any) -> "Tensor":
        """A view of the same elements, through which no gradient flows."""
        with _modes.no_grad():
            view: Tensor = self.alias()
        history.set_apart(view)
        return view

    def backward(
        self: Any, gradient: "Operand | None" = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> None:
        """Add to the `grad` of each leaf that this was computed from. It only queues ops.

        A tensor of more than one element needs a `gradient`. Saved values are freed on the way, unless `retain_graph`.
        With `create_graph` the gradients can be differentiated again.
        """
        from .backward import backward

        backward(self, gradient, retain_graph, create_graph)
