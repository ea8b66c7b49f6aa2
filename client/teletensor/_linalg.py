"""Linear algebra."""

from teletensor_proto.ops import linalg

from ._dispatch import apply
from ._tensor import Tensor


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`x1 @ x2`: the matrix product over the last two axes, broadcast over the others."""
    return apply(linalg.MATMUL, x1, x2)
