"""Neural-network ops that work on whole rows."""

from .. import dtypes
from ..errors import ArgumentError
from ..layout import Shape, Spec, dense, normalize_axis
from . import params
from .table import Call, Effect, Op

_PASSES = 5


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
