"""Arithmetic, comparisons and activations."""

from collections.abc import Callable
from typing import Any

import teletensor as tt

from ..._tensor import Tensor
from ...nn import functional
from ...nn._activations import widened
from .table import Promotion, lowers

_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor hypot log log10 log1p log2 logaddexp
    reciprocal round sign sin sinh sqrt tan tanh trunc
"""
for _name in _SAME_NAME.split():
    lowers(_name, Promotion.ARITHMETIC)(getattr(tt, _name))
for _name in ("abs", "isinf", "isnan", "isfinite", "signbit"):
    lowers(_name)(getattr(tt, _name))

_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "neg": tt.negative,
    "mul.Tensor mul.Scalar": tt.multiply,
    "div.Tensor div.Scalar": tt.divide,
    "floor_divide": tt.floor_divide,
    "remainder.Tensor remainder.Scalar": tt.remainder,
    "pow.Tensor_Tensor pow.Scalar": tt.pow,
    "maximum": tt.maximum,
    "minimum": tt.minimum,
    "copysign.Tensor copysign.Scalar": tt.copysign,
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "sigmoid": functional.sigmoid,
    "silu": functional.silu,
}
_BITWISE: dict[str, Callable[..., Tensor]] = {
    "bitwise_not": tt.bitwise_invert,
    "bitwise_and.Tensor bitwise_and.Scalar": tt.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": tt.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": tt.bitwise_xor,
    "__lshift__.Tensor __lshift__.Scalar": tt.bitwise_left_shift,
    "__rshift__.Tensor __rshift__.Scalar": tt.bitwise_right_shift,
}
_COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "eq.Tensor eq.Scalar": tt.equal,
    "ne.Tensor ne.Scalar": tt.not_equal,
    "lt.Tensor lt.Scalar": tt.less,
    "le.Tensor le.Scalar": tt.less_equal,
    "gt.Tensor gt.Scalar": tt.greater,
    "ge.Tensor ge.Scalar": tt.greater_equal,
}
for _promotion, _family in (
    (Promotion.ARITHMETIC, _ARITHMETIC),
    (Promotion.RESULT, _BITWISE),
    (Promotion.COMMON, _COMPARISONS),
):
    for _names, _function in _family.items():
        lowers(_names, _promotion)(_function)


def truth(x: Tensor) -> Tensor:
    return x.astype(tt.bool, copy=False)


lowers("logical_not")(lambda x: ~truth(x))
lowers("logical_and")(lambda x, y: truth(x) & truth(y))
lowers("logical_or")(lambda x, y: truth(x) | truth(y))
lowers("logical_xor")(lambda x, y: truth(x) ^ truth(y))
lowers("where.self", Promotion.RESULT)(lambda condition, x, y: tt.where(truth(condition), x, y))


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


@lowers("add.Tensor add.Scalar", Promotion.ARITHMETIC)
def _add(x: Tensor, y: Any, alpha: Any) -> Tensor:
    return tt.add(x, scaled(y, alpha))


@lowers("sub.Tensor sub.Scalar", Promotion.ARITHMETIC)
def _subtract(x: Tensor, y: Any, alpha: Any) -> Tensor:
    return tt.subtract(x, scaled(y, alpha))


@lowers("pow.Tensor_Scalar", Promotion.ARITHMETIC)
def _power(x: Tensor, exponent: Any) -> Tensor:
    # As PyTorch does. A GELU that is written out has the cube, which is many times quicker so.
    if exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    return tt.pow(x, exponent)


@lowers("fmod.Tensor fmod.Scalar", Promotion.ARITHMETIC)
def _fmod(x: Tensor, y: Any) -> Tensor:
    rest = abs(x) % abs(y)
    return tt.where(x < 0, -rest, rest)


@lowers("div.Tensor_mode div.Scalar_mode", Promotion.ARITHMETIC)
def _divide(x: Tensor, y: Any, rounding_mode: str | None) -> Tensor:
    if rounding_mode != "trunc":
        return tt.divide(x, y) if rounding_mode is None else tt.floor_divide(x, y)
    return tt.floor_divide(x - _fmod(x, y), y) if x.dtype.kind in "iu" else tt.trunc(x / y)


@lowers("rsqrt", Promotion.ARITHMETIC)
def _inverse_root(x: Tensor) -> Tensor:
    return tt.reciprocal(tt.sqrt(widened(x)))


@lowers("clamp clamp.Tensor", Promotion.ARITHMETIC)
def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    return tt.clip(x, low, high)


@lowers("hardtanh", Promotion.ARITHMETIC)
def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    """Unlike `clamp`, it has no gradient at the bounds."""
    return tt.where(x <= low, low, tt.where(x >= high, high, x))


@lowers("gelu")
def _gelu(x: Tensor, approximate: Any) -> Tensor:
    return tt.gelu(x, approximate=approximate)


@lowers("softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    """PyTorch's decomposition overflows in the branch that is not taken, which makes its gradient NaN."""
    z = scaled(widened(x), beta)
    return tt.where(z > threshold, x, scaled(functional.softplus(z), 1 / beta))


@lowers("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    negative = tt.expm1(scaled(tt.where(x > 0, 0, widened(x)), input_scale))
    return tt.where(x > 0, scaled(x, scale), scaled(negative, alpha * scale))


lowers("log_sigmoid")(lambda x: -functional.softplus(-widened(x)))
lowers("exp2", Promotion.ARITHMETIC)(lambda x: tt.pow(2.0, x))
lowers("erfc", Promotion.ARITHMETIC)(lambda x: 1 - tt.erf(widened(x)))
