"""Ops that combine the elements along some axes."""

import math

from .. import dtypes
from ..dtypes import DType, Kind
from ..errors import ArgumentError
from ..layout import Shape, Spec, dense, normalize_axes
from . import params
from .elementwise import as_floating
from .table import Call, Effect, Op

_AXES = {"axis": params.INTEGERS.optional(), "keepdims": params.FLAG}


def _reduced(device: str, x: Spec, axis: Shape | None, keepdims: bool, source: DType, result: DType) -> Call:
    rank = len(x.shape)
    axes = tuple(range(rank) if axis is None else sorted(normalize_axes(axis, rank)))
    shape = tuple(1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes)
    output = dense(shape, result, device)
    return Call(Effect.REDUCE, (output,), max(x.size, output.size), (source,), kernel_args={"axes": axes})


def _sum(device: str, x: Spec, *, axis: Shape | None, keepdims: bool, dtype: str | None) -> Call:
    if dtype is not None:
        result = dtypes.as_dtype(dtype)
        dtypes.NUMERIC.require(result)
        dtypes.require_cast(x.dtype, result)
    elif dtypes.kind_of(x.dtype) <= Kind.INTEGER:
        result = dtypes.UINT64 if x.dtype.kind == "u" else dtypes.INT64
    else:
        result = x.dtype
    return _reduced(device, x, axis, keepdims, result, result)


def _mean(device: str, x: Spec, *, axis: Shape | None, keepdims: bool, float_dtype: str) -> Call:
    source = as_floating(x.dtype, "float64")
    return _reduced(device, x, axis, keepdims, source, as_floating(x.dtype, float_dtype))


def _extreme(name: str, summary: str, position: bool = False) -> Op:
    def rule(device: str, x: Spec, *, axis: Shape | None, keepdims: bool) -> Call:
        dtypes.ORDERED.require(x.dtype)
        call = _reduced(device, x, axis, keepdims, x.dtype, dtypes.INT64 if position else x.dtype)
        count = math.prod(x.shape[at] for at in call.kernel_args["axes"])
        if count == 0:
            raise ArgumentError(f"there is nothing to choose from: a reduced axis of {x.shape} has length 0")
        if position:
            call.effect, call.bounds = Effect.COMPUTE, (0, count - 1)
        return call

    return Op(name, summary, ("x",), rule, _AXES)


SUM = Op("sum", "The sum over some axes", ("x",), _sum, {**_AXES, "dtype": params.DTYPE.optional()})
MEAN = Op("mean", "The mean over some axes", ("x",), _mean, {**_AXES, "float_dtype": params.FLOAT_DTYPE})
MAX = _extreme("max", "The greatest value over some axes; NaN if there is one")
MIN = _extreme("min", "The least value over some axes; NaN if there is one")
ARGMAX = _extreme("argmax", "The first position of the greatest value, in C order over the axes", position=True)
ARGMIN = _extreme("argmin", "The first position of the least value, in C order over the axes", position=True)
