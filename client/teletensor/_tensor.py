"""The Tensor class."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType, Kind
from teletensor_proto.errors import ArgumentError, DTypeError, NotFoundError
from teletensor_proto.hostdata import HostArray
from teletensor_proto.layout import Spec
from teletensor_proto.ops import Op, elementwise, linalg, manipulation

from . import _dispatch, _indexing, _printing, _transfer
from ._methods import Methods
from ._queue import OpQueue

# What can stand where a tensor is expected. Arrays and lists are uploaded.
Operand: TypeAlias = "Tensor | bool | int | float | complex | HostArray | np.generic | list[Any] | tuple[Any, ...]"
_Operator: TypeAlias = Callable[["Tensor", Operand], "Tensor"]

# A freed tensor moves to a queue that has ended, so that no op has to check for it.
_FREED = OpQueue("", math.inf, 1)
_FREED.sever(NotFoundError("the tensor has been freed"))


def _unary(op: Op) -> Callable[["Tensor"], "Tensor"]:
    def method(self: "Tensor") -> "Tensor":
        return _dispatch.apply(op, self)

    return method


def _operators(op: Op) -> tuple[_Operator, _Operator, _Operator]:
    """The methods for `tensor + other`, `other + tensor` and `tensor += other`."""

    def forward(self: "Tensor", other: Operand) -> "Tensor":
        return _dispatch.apply(op, self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def reflected(self: "Tensor", other: Operand) -> "Tensor":
        return _dispatch.apply(op, other, self) if isinstance(other, _OPERANDS) else NotImplemented

    def in_place(self: "Tensor", other: Operand) -> "Tensor":
        _dispatch.apply_in_place(op, self, self, other)
        return self

    return forward, reflected, in_place


def _comparison(op: Op) -> Callable[["Tensor", object], "Tensor"]:
    def method(self: "Tensor", other: object) -> "Tensor":
        return compare(op, self, other) if isinstance(other, _OPERANDS) else NotImplemented

    return method


def compare(op: Op, x1: Operand, x2: Operand) -> "Tensor":
    """An integer that a tensor's dtype cannot hold compares like the infinity on its side."""

    def comparable(value: Operand, other: Operand) -> Operand:
        if type(value) is int and isinstance(other, Tensor) and other.dtype.kind in "iu":
            low, high = dtypes.integer_range(other.dtype)
            return math.inf if value > high else -math.inf if value < low else value
        return value

    return _dispatch.apply(op, comparable(x1, x2), comparable(x2, x1))


class Tensor(Methods):
    """An array that lives on a server. Make one with `asarray` or another creation function.

    Ops on it are queued and return at once, with the result's shape and dtype known. Only fetching values waits.
    """

    __slots__ = ("__weakref__", "_family", "_id", "_queue", "_spec")

    _queue: OpQueue
    _id: int
    _spec: Spec
    # The same object for all views of one storage; None until there is a second.
    _family: object | None

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        raise DTypeError("make a tensor with tt.asarray(data), or another creation function")

    def __del__(self) -> None:
        self._queue.entries.append(self._id)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._spec.size

    @property
    def device(self) -> str:
        """The server's device that holds it, such as "cpu" or "cuda:0"."""
        return self._spec.device

    @property
    def T(self) -> "Tensor":
        """The transpose of a matrix, as a view."""
        if self.ndim != 2:
            raise ArgumentError(f".T needs 2 dimensions, not shape {self.shape}; use .mT or permute_dims")
        return self.mT

    @property
    def mT(self) -> "Tensor":
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ArgumentError(f".mT needs at least 2 dimensions, not shape {self.shape}")
        return _dispatch.apply(manipulation.PERMUTE_DIMS, self, axes=(*range(self.ndim - 2), -1, -2))

    def clone(self) -> "Tensor":
        """A C-contiguous copy. That of a whole contiguous tensor costs nothing until either is written."""
        return _dispatch.apply(manipulation.CLONE, self)

    def free(self) -> None:
        """Free it now, instead of when the last reference goes. Its views and queued ops are not affected."""
        queue, self._queue = self._queue, _FREED
        queue.entries.append(self._id)

    def into_data(self) -> HostArray:
        """Wait for the values, and return them as a new NumPy array. The tensor stays usable."""
        return _transfer.download((self,))[0]

    to_numpy = into_data  # matplotlib looks for this name, and would otherwise fetch element by element

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.into_data().astype(dtypes.widened(self.dtype), copy=False).tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ArgumentError(f"only a tensor of one element is a single value, and this has shape {self.shape}")
        return self.into_data().astype(dtypes.widened(self.dtype), copy=False).item()

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ArgumentError("a tensor lives on the server, so it cannot become an array without a copy")
        return self.into_data() if dtype is None else self.into_data().astype(dtype, copy=False)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or dtypes.kind_of(self.dtype) is not Kind.INTEGER:
            raise DTypeError(f"only a 0-d integer tensor is an integer, not {self.dtype} of shape {self.shape}")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return isinstance(value, _OPERANDS) and bool((self == value).any())

    def __repr__(self) -> str:
        if self._queue.end_error is not None:
            return f"<Tensor of shape {self.shape}, {self.dtype}: {self._queue.end_error['message']}>"
        return _printing.describe(self)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __copy__(self) -> "Tensor":
        return self.clone()

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.clone()

    def __reduce__(self) -> NoReturn:
        raise DTypeError("a tensor cannot be pickled; pickle what into_data() returns")

    def __getitem__(self, key: Any) -> "Tensor":
        return _indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Operand) -> None:
        _indexing.set_item(self, key, value)

    __neg__ = _unary(elementwise.NEGATIVE)
    __pos__ = _unary(elementwise.POSITIVE)
    __abs__ = _unary(elementwise.ABS)
    __invert__ = _unary(elementwise.BITWISE_INVERT)

    __eq__ = _comparison(elementwise.EQUAL)  # type: ignore[assignment]
    __ne__ = _comparison(elementwise.NOT_EQUAL)  # type: ignore[assignment]
    __lt__ = _comparison(elementwise.LESS)
    __le__ = _comparison(elementwise.LESS_EQUAL)
    __gt__ = _comparison(elementwise.GREATER)
    __ge__ = _comparison(elementwise.GREATER_EQUAL)

    __add__, __radd__, __iadd__ = _operators(elementwise.ADD)
    __sub__, __rsub__, __isub__ = _operators(elementwise.SUBTRACT)
    __mul__, __rmul__, __imul__ = _operators(elementwise.MULTIPLY)
    __truediv__, __rtruediv__, __itruediv__ = _operators(elementwise.DIVIDE)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(elementwise.FLOOR_DIVIDE)
    __mod__, __rmod__, __imod__ = _operators(elementwise.REMAINDER)
    __pow__, __rpow__, __ipow__ = _operators(elementwise.POW)
    __matmul__, __rmatmul__, __imatmul__ = _operators(linalg.MATMUL)
    __and__, __rand__, __iand__ = _operators(elementwise.BITWISE_AND)
    __or__, __ror__, __ior__ = _operators(elementwise.BITWISE_OR)
    __xor__, __rxor__, __ixor__ = _operators(elementwise.BITWISE_XOR)
    __lshift__, __rlshift__, __ilshift__ = _operators(elementwise.BITWISE_LEFT_SHIFT)
    __rshift__, __rrshift__, __irshift__ = _operators(elementwise.BITWISE_RIGHT_SHIFT)


_OPERANDS = (Tensor, int, float, complex, np.ndarray, np.generic, list, tuple)


def new_tensor(queue: OpQueue, spec: Spec) -> Tensor:
    """A tensor with a fresh id. The caller queues the instruction that makes it on the server."""
    tensor_id = queue.new_id()
    tensor = object.__new__(Tensor)
    tensor._queue = queue
    tensor._id = tensor_id
    tensor._spec = spec
    tensor._family = None
    return tensor
