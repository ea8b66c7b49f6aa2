"""Convolution, pooling and resizing. What has one spatial axis is done as images of height 1."""

from collections.abc import Iterator, Sequence
from typing import Any

import teletensor as tt

from ..._tensor import Tensor
from ...nn import functional
from ...nn._activations import widened
from .layout import along, overwritten, pad
from .reduction import extreme
from .table import lowers

Steps = Sequence[int]

lowers("conv2d conv2d.padding")(functional.conv2d)
lowers("adaptive_avg_pool2d")(functional.adaptive_avg_pool2d)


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


def _of_integers(given: dict[str, Any]) -> object:
    return not next(iter(given.values())).is_floating_point() and "on integers"


@lowers("max_pool2d", refusal=_of_integers)
def _max_pool2d(x: Tensor, size: Steps, stride: Steps, padding: Steps, dilation: Steps, ceil_mode: bool) -> Tensor:
    return functional.max_pool2d(x, size, stride or None, padding, dilation, ceil_mode)


@lowers("max_pool1d", refusal=_of_integers)
def _max_pool1d(x: Tensor, size: Steps, stride: Steps, padding: Steps, dilation: Steps, ceil_mode: bool) -> Tensor:
    window = (1, *size), (1, *(stride or size)), (0, *padding), (1, *dilation)
    return _max_pool2d(x[..., None, :], *window, ceil_mode)[..., 0, :]


@lowers("avg_pool2d", refusal=lambda given: _of_integers(given) or (given["divisor_override"] and "with a divisor"))
def _avg_pool2d(
    x: Tensor, size: Steps, stride: Steps, padding: Steps, ceil_mode: bool, counts_padding: bool, divisor: None
) -> Tensor:
    return functional.avg_pool2d(x, size, stride or None, padding, ceil_mode, counts_padding)


@lowers("adaptive_max_pool2d", refusal=lambda given: 1 in given["used"] and "with return_indices")
def _adaptive_max_pool2d(x: Tensor, counts: Steps) -> tuple[Tensor, None]:
    # Within rows first, so that of equal values the first gets the gradient.
    for axis in (-1, -2):
        length, count = x.shape[axis], counts[axis]
        ends = [(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]
        parts = (x[along(x, axis, slice(*each))] for each in ends)
        x = tt.concat([extreme(tt.argmax, part, axis, True)[0] for part in parts], axis=axis)
    return x, None


def _resized_axes(x: Tensor, size: Steps | None, factors: Any) -> Iterator[tuple[int, int, int, float]]:
    """Each axis, its old and its new length, and how far apart the new samples lie."""
    for axis, length in enumerate(x.shape[2:], 2):
        count = size[axis - 2] if size else int(length * factors[axis - 2])
        yield axis, length, count, length / count if size else 1 / factors[axis - 2]


@lowers("upsample_nearest2d.vec")
def _nearest(x: Tensor, size: Steps | None, factors: Any) -> Tensor:
    axes = list(_resized_axes(x, size, factors))
    # PyTorch's kernel for small results ignores the factor when a length stays or doubles.
    is_small = sum(count for _, _, count, _ in axes) <= 128
    for axis, length, count, step in axes:
        if count in (length, 2 * length) and (is_small or step * count == length):
            x = tt.repeat(x, count // length, axis=axis)
            continue
        # In float32, whose rounding decides which sample PyTorch takes.
        positions = (tt.arange(count, dtype=tt.float32) * step).astype(tt.int64)
        x = tt.take(x, tt.minimum(positions, length - 1), axis=axis)
    return x


@lowers("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", refusal=_of_integers)
def _linear(x: Tensor, size: Steps | None, aligns_corners: bool, factors: Any) -> Tensor:
    x = widened(x)
    for axis, length, count, step in _resized_axes(x, size, factors):
        if count == length:
            continue
        places = tt.arange(count, dtype=x.dtype)
        places = places * ((length - 1) / max(count - 1, 1)) if aligns_corners else (places + 0.5) * step - 0.5
        places = tt.clip(places, 0, length - 1)
        before, share = places.astype(tt.int64), (places % 1).reshape(-1, *(1,) * (x.ndim - 1 - axis))
        after = tt.minimum(before + 1, length - 1)
        x = tt.take(x, before, axis=axis) * (1 - share) + tt.take(x, after, axis=axis) * share
    return x
