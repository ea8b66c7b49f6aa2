"""Convolution and pooling. What has one spatial axis is done as images of height 1."""

from collections.abc import Sequence
from typing import Any

import teletensor as tt

from ..._tensor import Tensor
from ...nn import functional
from .layout import overwritten, pad
from .table import lowers

Steps = Sequence[int]

lowers("conv2d conv2d.padding")(functional.conv2d)
lowers("adaptive_avg_pool2d _adaptive_avg_pool2d")(functional.adaptive_avg_pool2d)


@lowers("conv1d conv1d.padding")
def _conv1d(x: Tensor, weight: Tensor, bias: Any, stride: Steps, padding: Any, dilation: Steps, groups: int) -> Tensor:
    padding = padding if isinstance(padding, str) else (0, *padding)
    images, filters = x[..., None, :], weight[..., None, :]
    return functional.conv2d(images, filters, bias, (1, *stride), padding, (1, *dilation), groups)[..., 0, :]


@lowers("convolution", refusal=lambda given: given["weight"].ndim > 4 and "in three dimensions")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Steps,
    padding: Steps,
    dilation: Steps,
    is_transposed: bool,
    extra: Steps,
    groups: int,
) -> Tensor:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = ((list(each) * rank)[:rank] for each in (stride, padding, dilation, extra))
    if is_transposed:
        # The plain convolution of the input, spread out with zeros, by the filters turned round.
        spread = [(length - 1) * step + 1 for length, step in zip(x.shape[2:], stride, strict=True)]
        places = (..., *(slice(None, None, step) for step in stride))
        x = overwritten(tt.zeros((*x.shape[:2], *spread), dtype=x.dtype), places, x)
        margins = [dilation[at] * (weight.shape[2 + at] - 1) - padding[at] for at in range(rank)]
        x = pad(x, [width for at in reversed(range(rank)) for width in (margins[at], margins[at] + extra[at])])
        grouped = weight.reshape(groups, len(weight) // groups, *weight.shape[1:]).swapaxes(1, 2)
        weight = tt.flip(grouped.reshape(-1, *grouped.shape[2:]), axis=tuple(range(2, weight.ndim)))
        stride, padding = [1] * rank, [0] * rank
    return (_conv1d if rank == 1 else functional.conv2d)(x, weight, bias, stride, padding, dilation, groups)


@lowers("max_pool2d")
def _max_pool2d(x: Tensor, size: Steps, stride: Steps, padding: Steps, dilation: Steps, ceil_mode: bool) -> Tensor:
    return functional.max_pool2d(x, size, stride or None, padding, dilation, ceil_mode)


@lowers("max_pool1d")
def _max_pool1d(x: Tensor, size: Steps, stride: Steps, padding: Steps, dilation: Steps, ceil_mode: bool) -> Tensor:
    window = (1, *size), (1, *(stride or size)), (0, *padding), (1, *dilation)
    return _max_pool2d(x[..., None, :], *window, ceil_mode)[..., 0, :]


@lowers("avg_pool2d", refusal=lambda given: given["divisor_override"] and "with divisor_override")
def _avg_pool2d(
    x: Tensor, size: Steps, stride: Steps, padding: Steps, ceil_mode: bool, counts_padding: bool, divisor: None
) -> Tensor:
    return functional.avg_pool2d(x, size, stride or None, padding, ceil_mode, counts_padding)
