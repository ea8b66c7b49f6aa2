"""The default floating-point dtype."""

from typing import Any, TypeAlias

import numpy as np

from teletensor_proto import dtypes
from teletensor_proto.dtypes import DType
from teletensor_proto.errors import DTypeError

DTypeLike: TypeAlias = DType | str | type[Any]

default_float: DType = dtypes.FLOAT32


def get_default_dtype() -> DType:
    """The dtype that Python floats get."""
    return default_float


def set_default_dtype(dtype: DTypeLike, /) -> None:
    """Set the dtype that Python floats get, and integers that become floats, in this process."""
    global default_float
    chosen = dtypes.as_dtype(dtype)
    if dtypes.kind_of(chosen) is not dtypes.Kind.FLOAT:
        raise DTypeError(f"needs float16, bfloat16, float32 or float64, not {chosen}", "set_default_dtype")
    default_float = chosen


def resolve(dtype: DTypeLike) -> DType:
    """Like NumPy, take Python's own number types as dtypes too."""
    if isinstance(dtype, type) and not issubclass(dtype, np.generic) and dtype in dtypes.SCALAR_KINDS:
        return dtypes.default_dtype(dtypes.SCALAR_KINDS[dtype], default_float)
    return dtypes.as_dtype(dtype)
