"""What the rest of the client needs in order to tell a sharded call from an ordinary one."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeAlias, cast, overload

from teletensor_proto.errors import DTypeError

if TYPE_CHECKING:
    from .._tensor import Tensor
    from .tensor import ShardedTensor

Arguments = ParamSpec("Arguments")
Devices: TypeAlias = list[str] | tuple[str, ...]


class Sharded:
    """The base of `ShardedTensor`, for the modules that it is itself built on."""

    __slots__ = ()


class NeedsGatherError(DTypeError):
    """A sharded tensor has come where only a whole one will do."""


def needs_gather(op: str | None = None, problem: str = "does not work on a sharded tensor") -> NeedsGatherError:
    return NeedsGatherError(f"{problem}; gather() it first", op)


def require_whole(values: Iterable[object], op: str | None = None) -> None:
    for value in values:
        if isinstance(value, Sharded):
            raise needs_gather(op)


def are_several(device: object) -> bool:
    return isinstance(device, list | tuple)


class Creator(Protocol[Arguments]):
    @overload
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> "Tensor": ...
    @overload
    def __call__(self, *args: Any, device: Devices, **kwargs: Any) -> "ShardedTensor": ...


def creator(function: Callable[Arguments, "Tensor"]) -> Creator[Arguments]:
    """Tell type checkers that a list as `device=` gives a sharded tensor. The function stays as it is."""
    return cast("Creator[Arguments]", function)
