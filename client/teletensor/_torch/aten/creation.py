"""New tensors, casts and random numbers."""

import math
from collections.abc import Sequence
from typing import Any

import teletensor as tt
from teletensor_proto.dtypes import DType

from ..._tensor import Tensor
from .table import lowers


@lowers("full")
def _full(shape: Sequence[int], value: Any, dtype: DType) -> Tensor:
    """A view of one element, which costs nothing."""
    if dtype.kind in "biu":
        value = bool(value) if dtype.kind == "b" else int(value)
    return tt.broadcast_to(tt.full((), value, dtype=dtype), shape)


lowers("full_like")(lambda x, value, dtype: _full(x.shape, value, dtype))
lowers("scalar_tensor")(lambda value, dtype: _full((), value, dtype))
lowers("empty.memory_format")(lambda shape, dtype: _full(shape, 0, dtype))
lowers("empty_strided empty_permuted")(lambda shape, order, dtype: _full(shape, 0, dtype))
lowers("_to_copy")(lambda x, dtype: x.astype(dtype, copy=False))
lowers("view.dtype")(lambda x, dtype: x.contiguous().view(dtype))


@lowers("arange.start_step")
def _arange(start: Any, stop: Any, step: Any, dtype: DType) -> Tensor:
    if all(isinstance(each, int) for each in (start, stop, step)):
        return tt.arange(int(start), int(stop), int(step))
    return tt.affine(tt.arange(math.ceil((stop - start) / step), dtype=tt.float64), step, start)


lowers("rand")(lambda shape, dtype: tt.random.uniform(size=shape, dtype=dtype))
lowers("rand_like")(lambda x, dtype: tt.random.uniform(size=x.shape, dtype=dtype))
lowers("randn")(lambda shape, dtype: tt.random.normal(size=shape, dtype=dtype))
lowers("randn_like")(lambda x, dtype: tt.random.normal(size=x.shape, dtype=dtype))
lowers("randint")(lambda high, shape, dtype: tt.random.integers(high, size=shape))
lowers("randint.low")(lambda low, high, shape, dtype: tt.random.integers(low, high, shape))
lowers("randperm")(lambda count, dtype: tt.random.permutation(count))
lowers("uniform")(lambda x, low, high: tt.random.uniform(low, high, x.shape, dtype=x.dtype))
lowers("normal_functional")(lambda x, mean, std: tt.random.normal(mean, std, x.shape, dtype=x.dtype))
lowers("bernoulli")(lambda p: tt.random.uniform(size=p.shape, dtype=tt.float32) < p)
lowers("bernoulli.p")(lambda x, p: tt.random.uniform(size=x.shape, dtype=tt.float32) < p)


@lowers("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor")
def _normal(mean: Any, std: Any) -> Tensor:
    """PyTorch gives it no gradient."""
    with tt.no_grad():
        like = mean + std
        return tt.affine(tt.random.normal(size=like.shape, dtype=like.dtype), std, mean)


lowers("normal.float_float")(lambda mean, std, shape, dtype: tt.random.normal(mean, std, shape, dtype=dtype))
