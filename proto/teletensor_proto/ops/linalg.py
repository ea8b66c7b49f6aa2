"""Linear algebra."""

from .. import dtypes
from ..dtypes import Kind
from ..errors import ArgumentError
from ..layout import Spec, broadcast_shapes, dense
from .table import Call, Effect, Op

# BLAS does about this many multiply-adds in the time of one elementwise step. Integers get no BLAS.
_BLAS_SPEEDUP = 32


def _matmul(device: str, x1: Spec, x2: Spec) -> Call:
    dtype = dtypes.promote(x1.dtype, x2.dtype)
    dtypes.NUMERIC.require(dtype)
    refusal = f"cannot multiply {x1.shape} by {x2.shape}"
    if not x1.shape or not x2.shape:
        raise ArgumentError(f"{refusal}: both need a dimension; use * for a scalar")
    inner, other = x1.shape[-1], x2.shape[-2 if len(x2.shape) > 1 else 0]
    if inner != other:
        raise ArgumentError(f"{refusal}: {inner} != {other}")
    try:
        batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    except ArgumentError as error:
        raise ArgumentError(f"{refusal}: {error.message}") from None
    columns = x2.shape[-1:] if len(x2.shape) > 1 else ()
    output = dense((*batch, *x1.shape[-2:-1], *columns), dtype, device)
    steps = output.size * inner // (1 if dtypes.kind_of(dtype) is Kind.INTEGER else _BLAS_SPEEDUP)
    return Call(Effect.COMPUTE, (output,), steps + output.size + x1.size + x2.size)


MATMUL = Op("matmul", "The matrix product, broadcast over leading axes", ("x1", "x2"), _matmul)
