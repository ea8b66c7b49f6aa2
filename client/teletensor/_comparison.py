"""Comparisons of whole tensors. They run on the server, and fetch at most a few values."""

from teletensor_proto import dtypes
from teletensor_proto.dtypes import FLOAT64, INT64, UINT64, Kind
from teletensor_proto.errors import ArgumentError

from ._composite import composite
from ._elementwise import abs, isnan, maximum, minimum
from ._tensor import Tensor


def same(x1: Tensor, x2: Tensor) -> Tensor:
    """`x1 == x2`, where NaN equals NaN."""
    if {x1.dtype.kind, x2.dtype.kind} & set("biuO"):
        return x1 == x2
    return (x1 == x2) | (isnan(x1) & isnan(x2))


def distance(x1: Tensor, x2: Tensor) -> Tensor:
    """`abs(x1 - x2)` in float64, with no overflow or rounding on the way."""
    common = dtypes.promote(x1.dtype, x2.dtype)
    if dtypes.kind_of(common) >= Kind.FLOAT:
        return abs(x1.astype(dtypes.promote(common, FLOAT64), copy=False) - x2)
    greater, lesser = (pick(x1, x2).astype(UINT64 if common.kind == "u" else INT64) for pick in (maximum, minimum))
    return (greater - lesser).astype(UINT64).astype(FLOAT64)


@composite
def array_equal(x1: Tensor, x2: Tensor, /, *, equal_nan: bool = False) -> bool:
    """Whether two tensors have the same shape and equal elements. It waits once."""
    return x1.shape == x2.shape and bool((same(x1, x2) if equal_nan else x1 == x2).all())


@composite
def is_uniform(x: Tensor, /) -> bool:
    return not x.size or bool(same(x, x[*(0,) * x.ndim, ...]).all())


@composite
def mean_abs_diff(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The mean of `abs(x1 - x2)` for two tensors of one shape, as a 0-d float64 tensor."""
    if x1.shape != x2.shape:
        raise ArgumentError(f"the shapes {x1.shape} and {x2.shape} differ")
    return distance(x1, x2).mean()
