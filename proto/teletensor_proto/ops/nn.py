"""Neural-network ops that work on whole rows."""

import math

from .. import dtypes
from ..errors import ArgumentError, DTypeError
from ..layout import Shape, Spec, broadcast_shapes, broadcast_strides, dense, normalize_axis
from . import params
from .table import Call, Effect, Op

_PASSES = 5
# How many multiply-adds of attention take as long as one elementwise step.
_PRODUCTS_PER_STEP = 16


def _softmax(device: str, x: Spec, *, axis: int) -> Call:
    dtypes.REAL_FLOATING.require(x.dtype)
    arguments = {"axis": normalize_axis(axis, len(x.shape))}
    return Call(Effect.COMPUTE, (dense(x.shape, x.dtype, device),), _PASSES * x.size, kernel_args=arguments)


def _layer_norm(
    device: str, x: Spec, weight: Spec | type, bias: Spec | type, *, normalized_shape: Shape, eps: float
) -> Call:
    dtypes.REAL_FLOATING.require(x.dtype)
    if not normalized_shape or x.shape[-len(normalized_shape) :] != normalized_shape:
        raise ArgumentError(f"shape {x.shape} does not end in the normalized shape {normalized_shape}")
    if eps < 0:
        raise ArgumentError(f"eps cannot be negative, but is {eps}")
    wide = dtypes.widened(x.dtype)
    for name, operand in (("weight", weight), ("bias", bias)):
        if isinstance(operand, type):
            dtypes.REAL_FLOATING.require(dtypes.result_type((wide,), (operand,), wide))
            continue
        dtypes.REAL_FLOATING.require(operand.dtype)
        if operand.shape != normalized_shape:
            raise ArgumentError(f"the {name} has shape {operand.shape}, not {normalized_shape}")
    output = dense(x.shape, x.dtype, device)
    arguments = {"rank": len(normalized_shape), "eps": float(eps)}
    return Call(Effect.COMPUTE, (output,), _PASSES * x.size, (x.dtype, wide, wide), kernel_args=arguments)


def _attention(
    device: str, query: Spec, transposed_key: Spec, value: Spec, mask: Spec | type, *, scale: float, is_causal: bool
) -> Call:
    dtype, shapes = query.dtype, (query.shape, transposed_key.shape, value.shape)
    dtypes.REAL_FLOATING.require(dtype)
    if not dtype == transposed_key.dtype == value.dtype:
        raise DTypeError(f"needs one dtype, not {dtype}, {transposed_key.dtype} and {value.dtype}")
    if min(map(len, shapes)) < 2 or transposed_key.shape[-2:] != (query.shape[-1], value.shape[-2]):
        raise ArgumentError("cannot multiply {} by {} and then by {}".format(*shapes))
    scores = (*broadcast_shapes(query.shape[:-2], transposed_key.shape[:-2]), query.shape[-2], value.shape[-2])
    if isinstance(mask, Spec):
        broadcast_strides(mask.shape, mask.strides, scores)
    if mask is not bool and not (isinstance(mask, Spec) and mask.dtype in (dtypes.BOOL, dtypes.widened(dtype))):
        raise DTypeError(f"the mask must be bool, or a tensor of {dtypes.widened(dtype)}")
    output = dense((*broadcast_shapes(scores[:-2], value.shape[:-2]), scores[-2], value.shape[-1]), dtype, device)
    pairs = math.prod(output.shape[:-1]) * scores[-1]
    work = pairs * (_PASSES + (query.shape[-1] + value.shape[-1]) // _PRODUCTS_PER_STEP) + output.size
    arguments = {"scale": float(scale), "is_causal": is_causal}
    return Call(Effect.COMPUTE, (output,), work, (dtype, dtype, dtype, dtypes.BOOL), kernel_args=arguments)


SOFTMAX = Op(
    "softmax",
    "exp(x), scaled to sum to 1 along an axis",
    ("x",),
    _softmax,
    {"axis": params.INTEGER.defaulting_to(-1)},
)
LAYER_NORM = Op(
    "layer_norm",
    "Scale the last axes to mean 0 and variance 1, then multiply by weight and add bias",
    ("x", "weight|scalar", "bias|scalar"),
    _layer_norm,
    {"normalized_shape": params.INTEGERS, "eps": params.NUMBER.defaulting_to(1e-5)},
)
ATTENTION = Op(
    "attention",
    "softmax(query @ transposed_key * scale + mask) @ value; a bool mask is true where a query may attend",
    ("query", "transposed_key", "value", "mask|scalar"),
    _attention,
    {"scale": params.NUMBER, "is_causal": params.FLAG},
)
