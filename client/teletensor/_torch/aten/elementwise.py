"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from typing import Any

import teletensor as tt

from ..._autograd.history import any_recorded
from ..._tensor import Tensor
from ...nn import functional
from ...nn._activations import widened
from .table import Promotion, lowers

_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor hypot log log10 log1p log2 logaddexp
    reciprocal round sin sinh sqrt tan tanh trunc
"""
for _name in _SAME_NAME.split():
    lowers(_name, Promotion.ARITHMETIC)(getattr(tt, _name))
for _name in ("abs", "isinf", "isnan", "isfinite"):
    lowers(_name)(getattr(tt, _name))

_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "neg": tt.negative,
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
    "__lshift__.Tensor __lshift__.Scalar bitwise_left_shift.Tensor": tt.bitwise_left_shift,
    "__rshift__.Tensor __rshift__.Scalar bitwise_right_shift.Tensor": tt.bitwise_right_shift,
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


lowers("mul.Tensor mul.Scalar", Promotion.SCALING)(tt.multiply)
lowers("div.Tensor div.Scalar", Promotion.SCALING)(tt.divide)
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
    if exponent in (0.5, -0.5):
        return tt.sqrt(x) if exponent > 0 else _inverse_root(x)
    return tt.pow(x, exponent)


@lowers("fmod.Tensor fmod.Scalar", Promotion.ARITHMETIC)
def _fmod(x: Tensor, y: Any) -> Tensor:
    rest = tt.where(x < 0, -x, x) % abs(y)
    return tt.where(x < 0, -rest, rest)


def _floor_divide(x: Tensor, y: Any) -> Tensor:
    """With infinities PyTorch follows Python, and we follow the array API."""
    result = tt.floor_divide(x, y)
    if result.dtype.kind in "iu":
        return result
    result = tt.where((result == 0) & (x != 0) & ((x < 0) != (y < 0)), -1, result)
    return tt.where(tt.isinf(x) & (y != 0), math.nan, result)


@lowers("div.Tensor_mode div.Scalar_mode", Promotion.ARITHMETIC)
def _divide(x: Tensor, y: Any, rounding_mode: str | None) -> Tensor:
    if rounding_mode != "trunc":
        return tt.divide(x, y) if rounding_mode is None else _floor_divide(x, y)
    return tt.floor_divide(x - _fmod(x, y), y) if x.dtype.kind in "iu" else tt.trunc(x / y)


@lowers("rsqrt", Promotion.ARITHMETIC)
def _inverse_root(x: Tensor) -> Tensor:
    return tt.reciprocal(tt.sqrt(widened(x)))


@lowers("clamp clamp.Tensor", Promotion.ARITHMETIC)
def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    """Unlike `tt.clip`, it gives `x` all of the gradient at a bound."""
    if not any_recorded((x, low, high)):
        return tt.clip(x, low, high)
    x = x if low is None else tt.where((x < low) | (low != low), low, x)
    return x if high is None else tt.where((x > high) | (high != high), high, x)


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


@lowers("sinc", Promotion.ARITHMETIC)
def _sinc(x: Tensor) -> Tensor:
    angle = tt.where(x == 0, 1, widened(x)) * math.pi
    return tt.where(x == 0, 1, tt.sin(angle) / angle)


lowers("celu")(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))
lowers("hardsigmoid")(lambda x: _hardtanh(widened(x) + 3, 0, 6) / 6)
lowers("hardswish")(lambda x: x * _hardtanh(widened(x) + 3, 0, 6) / 6)
lowers("log_sigmoid")(lambda x: -functional.softplus(-widened(x)))
lowers("exp2", Promotion.ARITHMETIC)(lambda x: tt.pow(2.0, x))
lowers("erfc", Promotion.ARITHMETIC)(lambda x: 1 - tt.erf(widened(x)))
lowers("sign", Promotion.ARITHMETIC)(lambda x: tt.where(x != x, 0, tt.sign(x)))
lowers("signbit")(lambda x: tt.signbit(x.astype(tt.float32, copy=False)))
lowers("fmax", Promotion.ARITHMETIC)(lambda x, y: tt.where((x >= y) | (y != y), x, y))
lowers("fmin", Promotion.ARITHMETIC)(lambda x, y: tt.where((x <= y) | (y != y), x, y))


@lowers("round.decimals")
def _round(x: Tensor, decimals: int) -> Tensor:
    x, power = widened(x), 10.0 ** abs(decimals)
    return tt.round(x * power) / power if decimals >= 0 else tt.round(x / power) * power


def _pairs(real: Tensor, imaginary: Tensor) -> Tensor:
    return tt.stack(tt.broadcast_arrays(real, imaginary), axis=-1)


@lowers("view_as_complex")
def _as_complex(pairs: Tensor) -> Tensor:
    if any_recorded((pairs,)):  # a view would lose the history, and backward must say that it cannot pass
        return pairs[..., 0] + pairs[..., 1] * 1j
    return pairs.clone().contiguous().view(tt.complex128 if pairs.dtype == tt.float64 else tt.complex64)[..., 0]


lowers("view_as_real")(lambda z: _pairs(tt.real(z), tt.imag(z)))
lowers("complex")(lambda real, imaginary: _as_complex(_pairs(real, imaginary)))
lowers("polar")(lambda radius, angle: _as_complex(_pairs(radius * tt.cos(angle), radius * tt.sin(angle))))
lowers("angle", refusal=lambda given: not given["self"].is_complex() and "on real numbers")(
    lambda z: tt.atan2(tt.imag(z), tt.real(z))
)
lowers("_conj")(tt.conj)
