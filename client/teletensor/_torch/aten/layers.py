"""Products, normalization, attention and losses. They stay whole, and so reach our own kernels and derivatives."""

from collections.abc import Sequence
from typing import Any

import teletensor as tt
from teletensor_proto.dtypes import DType

from ..._tensor import Tensor
from ...nn import functional
from ...nn._activations import widened
from .elementwise import scaled
from .table import Promotion, lowers

_REDUCTIONS: Any = ("none", "mean", "sum")

lowers("matmul mm bmm mv dot")(tt.matmul)
lowers("_softmax")(lambda x, axis, half_to_float: _softmax(widened(x) if half_to_float else x, axis, x.dtype))
lowers("_log_softmax")(lambda x, axis, half_to_float: _log_softmax(widened(x), axis, x.dtype))


@lowers("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 2:
        return functional.linear(x, weight, bias)
    return x @ weight if bias is None else x @ weight + bias


@lowers("addmm baddbmm")
def _add_product(bias: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    product = scaled(left @ right, alpha)
    return tt.add(product, scaled(bias, beta)) if beta else tt.asarray(product)


@lowers("softmax.int", Promotion.RESULT)
def _softmax(x: Tensor, axis: int, dtype: DType) -> Tensor:
    return tt.softmax(x, axis) if x.ndim else tt.softmax(x[None])[0]


@lowers("log_softmax.int", Promotion.RESULT)
def _log_softmax(x: Tensor, axis: int, dtype: DType) -> Tensor:
    return functional.log_softmax(x, axis) if x.ndim else functional.log_softmax(x[None])[0]


@lowers("layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return tt.layer_norm(x, shape, weight, bias, eps)


@lowers("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if not x.size:
        return x
    rows, by_channel = x.reshape(len(x), groups, -1), (-1,) + (1,) * (x.ndim - 2)
    result = tt.layer_norm(widened(rows), rows.shape[-1], eps=eps).reshape(x.shape)
    result = result if weight is None else result * weight.reshape(by_channel)
    return result if bias is None else result + bias.reshape(by_channel)


# Batch norm's second and third results are for PyTorch's own backward pass, and no module sees them.


@lowers("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float) -> Any:
    return functional.batch_norm(x, mean, var, weight, bias, eps=eps), None, None


@lowers("_native_batch_norm_legit.no_stats")
def _untracked_batch_norm(x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return functional.batch_norm(x, None, None, weight, bias, training, eps=eps), None, None


@lowers("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, training: bool, momentum: float, eps: float
) -> Any:
    mean, var = mean.clone(), var.clone()
    return functional.batch_norm(x, mean, var, weight, bias, training, momentum, eps), None, None, mean, var


@lowers("native_dropout")
def _dropout(x: Tensor, p: float, training: bool | None) -> Any:
    p = 0 if training is False else p
    kept = tt.random.uniform(size=x.shape, dtype=tt.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


@lowers("scaled_dot_product_attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, is_causal: bool, scale: Any, shares_heads: bool
) -> Tensor:
    if shares_heads:
        key, value = (tt.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, mask, p, is_causal, scale)


@lowers("cross_entropy_loss")
def _cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float) -> Tensor:
    how = _REDUCTIONS[reduction]
    return functional.cross_entropy(x, target, weight, ignore_index=ignored, reduction=how, label_smoothing=smoothing)
