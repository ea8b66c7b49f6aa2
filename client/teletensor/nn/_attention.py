"""Scaled dot-product attention."""

import math

import teletensor as tt
from teletensor_proto import dtypes
from teletensor_proto.errors import ArgumentError, DTypeError
from teletensor_proto.layout import broadcast_strides
from teletensor_proto.ops import nn

from .. import _autocast
from .._autograd.history import any_recorded
from .._composite import composite
from .._dispatch import apply
from .._modes import Mode, autocast_dtype
from .._tensor import Tensor
from ._activations import dropout, require_probability, widened


@composite
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, where the scale is by default 1 / sqrt(features).

    A boolean mask is true where a query may attend, and a float one is added. With `is_causal`, query i attends to
    the keys up to i. A query that may attend to nothing gives zeros. Hidden keys and values must be finite.
    """
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ArgumentError(f"needs (..., length, features), not {query.shape}, {key.shape} and {value.shape}")
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    require_probability(dropout_p)
    mask = None if attn_mask is None else tt.asarray(attn_mask)
    if mask is not None and mask.dtype.kind in "iu":
        raise DTypeError(f"the mask is boolean or floating-point, not {mask.dtype}; for 0 and 1 use mask == 1")
    # The op stores no weights, which backward and dropout need.
    is_one_dtype = query.dtype == key.dtype == value.dtype and autocast_dtype.get()[0] is None
    if dropout_p or not (is_one_dtype and isinstance(scale, int | float)) or any_recorded((query, key, value, mask)):
        return _from_single_ops(query, key, value, mask, dropout_p, is_causal, scale)
    if mask is not None and mask.dtype != dtypes.BOOL:
        mask = mask.astype(dtypes.widened(query.dtype), copy=False)
    operands = (query, key.mT, value, True if mask is None else mask)
    return apply(nn.ATTENTION, *operands, scale=scale, is_causal=bool(is_causal))


def _from_single_ops(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float
) -> Tensor:
    # Half precision has neither the range nor the digits for scores.
    with Mode(autocast_dtype, None):
        scores = (widened(query) * scale) @ widened(key).mT
    mask = attn_mask
    if mask is not None:
        broadcast_strides(mask.shape, mask.strides, scores.shape)
        mask = tt.where(mask, 0, -math.inf) if mask.dtype == dtypes.BOOL else mask
        mask = tt.broadcast_to(mask.astype(scores.dtype, copy=False), (*mask.shape[:-1], scores.shape[-1]))
    if is_causal:
        later = tt.arange(scores.shape[-1]) > tt.arange(scores.shape[-2])[:, None]
        mask = tt.where(later, -math.inf, tt.zeros((), dtype=scores.dtype) if mask is None else mask)
    # Found from the mask, which is small. Such a row is let through, since its softmax would be NaN.
    blind = None if attn_mask is None or mask is None else (mask == -math.inf).all(-1, keepdims=True)
    if mask is not None:
        scores = scores + (mask if blind is None else tt.where(blind, 0, mask))
    weights = tt.softmax(scores)
    del scores
    value = _autocast.lowered(value)
    result = dropout(weights, dropout_p).astype(value.dtype, copy=False) @ value
    return result if blind is None else tt.where(blind, 0, result)
