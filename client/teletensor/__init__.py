"""Tensors that live on a server's GPU or CPU, used as if they were local.

import teletensor as tt

x = tt.asarray([[1.0, 2.0], [3.0, 4.0]])
y = tt.tanh(x @ x.T + 1)  # queued
y.into_data()  # one round trip
"""

from typing import TYPE_CHECKING

from teletensor_proto.dtypes import DType as _DType
from teletensor_proto.dtypes import as_dtype as _as_dtype
from teletensor_proto.errors import TeletensorError

from ._creation import arange, asarray, empty, from_data, full, ones, zeros
from ._dtypes import get_default_dtype, set_default_dtype
from ._elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    bitwise_xor,
    ceil,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    pow,
    reciprocal,
    remainder,
    round,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from ._indexing import take
from ._linalg import matmul
from ._manipulation import astype, broadcast_to, concat, permute_dims, reshape, stack
from ._nn import embedding, gelu, layer_norm, softmax
from ._reduction import argmax, argmin, max, mean, min, sum
from ._session import Session, SessionStats, connect
from ._tensor import Tensor
from ._transfer import read

bool = _as_dtype("bool")
int8 = _as_dtype("int8")
int16 = _as_dtype("int16")
int32 = _as_dtype("int32")
int64 = _as_dtype("int64")
uint8 = _as_dtype("uint8")
uint16 = _as_dtype("uint16")
uint32 = _as_dtype("uint32")
uint64 = _as_dtype("uint64")
float16 = _as_dtype("float16")
float32 = _as_dtype("float32")
float64 = _as_dtype("float64")
complex64 = _as_dtype("complex64")
complex128 = _as_dtype("complex128")

if TYPE_CHECKING:
    bfloat16: _DType
else:

    def __getattr__(name: str) -> _DType:
        # bfloat16 comes from ml_dtypes, which takes longer to import than all the rest.
        if name == "bfloat16":
            return _as_dtype(name)
        raise AttributeError(f"module 'teletensor' has no attribute {name!r}")


__all__ = [
    "Session",
    "SessionStats",
    "TeletensorError",
    "Tensor",
    "abs",
    "acos",
    "acosh",
    "add",
    "arange",
    "argmax",
    "argmin",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_or",
    "bitwise_xor",
    "bool",
    "broadcast_to",
    "ceil",
    "complex64",
    "complex128",
    "concat",
    "connect",
    "cos",
    "cosh",
    "divide",
    "embedding",
    "empty",
    "equal",
    "erf",
    "exp",
    "expm1",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_data",
    "full",
    "gelu",
    "get_default_dtype",
    "greater",
    "greater_equal",
    "int8",
    "int16",
    "int32",
    "int64",
    "isfinite",
    "isinf",
    "isnan",
    "layer_norm",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "ones",
    "permute_dims",
    "positive",
    "pow",
    "read",
    "reciprocal",
    "remainder",
    "reshape",
    "round",
    "set_default_dtype",
    "sign",
    "sin",
    "sinh",
    "softmax",
    "sqrt",
    "square",
    "stack",
    "subtract",
    "sum",
    "take",
    "tan",
    "tanh",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "where",
    "zeros",
]
