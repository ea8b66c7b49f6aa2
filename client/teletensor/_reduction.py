"""Functions that combine the elements along some axes, by default all."""

from typing import TypeAlias

from teletensor_proto.ops import reduction

from . import _dtypes
from ._advice import advising
from ._dispatch import apply
from ._dtypes import DTypeLike
from ._tensor import Tensor

Axes: TypeAlias = int | tuple[int, ...] | None


@advising
def sum(x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The sum. Booleans and integers add up as 64-bit integers, and half precision in float32 or wider."""
    resolved = None if dtype is None else _dtypes.resolve(dtype)
    return apply(reduction.SUM, x, axis=axis, dtype=resolved, keepdims=keepdims)


@advising
def prod(x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The product, in the dtype that `sum` would give."""
    resolved = None if dtype is None else _dtypes.resolve(dtype)
    return apply(reduction.PROD, x, axis=axis, dtype=resolved, keepdims=keepdims)


@advising
def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is nonzero."""
    return apply(reduction.ALL, x, axis=axis, keepdims=keepdims)


@advising
def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is nonzero."""
    return apply(reduction.ANY, x, axis=axis, keepdims=keepdims)


@advising
def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean. Booleans and integers give the default float dtype."""
    return apply(reduction.MEAN, x, axis=axis, keepdims=keepdims)


@advising
def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest value, or NaN if there is one."""
    return apply(reduction.MAX, x, axis=axis, keepdims=keepdims)


@advising
def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least value, or NaN if there is one."""
    return apply(reduction.MIN, x, axis=axis, keepdims=keepdims)


@advising
def argmax(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The first position of the greatest value, or of NaN. Several axes count as one, in C order."""
    return apply(reduction.ARGMAX, x, axis=axis, keepdims=keepdims)


@advising
def argmin(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The first position of the least value, or of NaN. Several axes count as one, in C order."""
    return apply(reduction.ARGMIN, x, axis=axis, keepdims=keepdims)


@advising
def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """The running sum along an axis, which only a 1-d tensor may leave out. The dtype is that of `sum`."""
    resolved = None if dtype is None else _dtypes.resolve(dtype)
    return apply(reduction.CUMULATIVE_SUM, x, axis=axis, dtype=resolved, include_initial=include_initial)


@advising
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """The running product along an axis, which only a 1-d tensor may leave out. The dtype is that of `sum`."""
    resolved = None if dtype is None else _dtypes.resolve(dtype)
    return apply(reduction.CUMULATIVE_PROD, x, axis=axis, dtype=resolved, include_initial=include_initial)
