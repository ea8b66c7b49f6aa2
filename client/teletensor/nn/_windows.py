"""Convolution and pooling, which both look at an image through sliding windows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import teletensor as tt
from teletensor_proto import dtypes
from teletensor_proto.errors import ArgumentError, shown
from teletensor_proto.layout import Shape, Spec
from teletensor_proto.ops import params

from .. import _autocast
from .._autograd.history import with_derivative
from .._composite import composite
from .._tensor import Tensor
from ._activations import widened

Pair: TypeAlias = int | Sequence[int]


def pair(name: str, value: Pair, least: int) -> Shape:
    numbers = params.integers(value)
    if len(numbers) not in (1, 2) or min(numbers) < least:
        raise ArgumentError(f"{name} is one or two integers of at least {least}, not {shown(value)}")
    return numbers * (3 - len(numbers))


class _Slide(NamedTuple):
    """How windows move along one axis of an image."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def positions(self) -> int:
        return (self.before + self.length + self.after - self.dilation * (self.size - 1) - 1) // self.stride + 1

    @property
    def inside(self) -> slice:
        return slice(self.before, self.before + self.length)

    def at(self, offset: int) -> slice:
        """What one place of the window sees of the padded axis."""
        start = offset * self.dilation
        return slice(start, start + (self.positions - 1) * self.stride + 1, self.stride)


Slides: TypeAlias = tuple[_Slide, _Slide]


def _slides(
    x: Tensor, size: Pair, stride: Pair, padding: Pair | str, dilation: Pair, ceil_mode: bool = False
) -> Slides:
    if x.ndim not in (3, 4):
        raise ArgumentError(f"takes (batch, channels, height, width) or one such image, not shape {x.shape}")
    sizes, strides, dilations = pair("kernel_size", size, 1), pair("stride", stride, 1), pair("dilation", dilation, 1)
    if isinstance(padding, str):
        is_same = params.choice("valid", "same").parse(padding) == "same"
        if is_same and strides != (1, 1):
            raise ArgumentError("padding='same' needs a stride of 1")
        totals = [is_same * step * (each - 1) for each, step in zip(sizes, dilations, strict=True)]
    else:
        totals = [2 * each for each in pair("padding", padding, 0)]
    slides = []
    for at, (length, total) in enumerate(zip(x.shape[-2:], totals, strict=True)):
        slide = _Slide(length, sizes[at], strides[at], dilations[at], total // 2, total - total // 2)
        # With ceil_mode one more window counts, unless it would start in the padding at the end.
        longer = slide._replace(after=slide.after + slide.stride - 1)
        if ceil_mode and (longer.positions - 1) * slide.stride < slide.before + slide.length:
            slide = longer
        if slide.positions < 1:
            raise ArgumentError(f"a window of size {sizes} does not fit an image of size {x.shape[-2:]}")
        slides.append(slide)
    return slides[0], slides[1]


def _canvas(x: Tensor, slides: Slides, value: float) -> Tensor:
    """Of the size of the padded images, whose first two axes `x` has."""
    return tt.full((*x.shape[:2], *(each.before + each.length + each.after for each in slides)), value, dtype=x.dtype)


def _padded(x: Tensor, slides: Slides, value: float) -> Tensor:
    if not any(each.before or each.after for each in slides):
        return x
    canvas = _canvas(x, slides, value)
    canvas[..., slides[0].inside, slides[1].inside] = x
    return canvas


def _places(slides: Slides) -> Iterator[tuple[tuple[int, int], tuple[Any, ...]]]:
    """Each place of the window, and the key of what it sees in the padded images."""
    for row, column in itertools.product(range(slides[0].size), range(slides[1].size)):
        yield (row, column), (..., slides[0].at(row), slides[1].at(column))


def _windows_partial(grad: Tensor, slides: Slides) -> Tensor:
    return _folded(grad, slides)


@with_derivative(_windows_partial, gives_view=True)
def _windows(x: Tensor, slides: Slides) -> Tensor:
    """A view of shape (batch, channels, window's rows, window's columns, rows, columns), padded with zeros."""
    padded = _padded(x, slides, 0)
    steps = list(zip(slides, padded.strides[2:], strict=True))
    shape = (*x.shape[:2], *(each.size for each in slides), *(each.positions for each in slides))
    within, between = [each.dilation * step for each, step in steps], [each.stride * step for each, step in steps]
    return tt.as_strided(padded, shape, (*padded.strides[:2], *within, *between))


def _folded_partial(grad: Tensor, slides: Slides) -> Tensor:
    return _windows(grad, slides)


@with_derivative(_folded_partial)
def _folded(windows: Tensor, slides: Slides) -> Tensor:
    """The adjoint of `_windows`: each element is the sum of all places that show it."""
    canvas = _canvas(windows, slides, 0)
    for place, key in _places(slides):
        canvas[key] += windows[:, :, *place]
    return canvas[..., slides[0].inside, slides[1].inside]


def _columns(x: Tensor, slides: Slides, groups: int) -> Tensor:
    """A column for each window of each image. One product for all images is quicker than one for each."""
    windows = tt.moveaxis(_windows(x, slides), 0, 3)
    return windows.reshape(groups, math.prod(windows.shape[:3]) // groups, math.prod(windows.shape[3:]))


def _grouped(x: Tensor, groups: int) -> Tensor:
    """With the first axis split into groups, and all later ones as one."""
    return x.reshape(groups, len(x) // groups, math.prod(x.shape[1:]))


def _image_partial(grad: Tensor, spec: Spec, weight: Tensor, slides: Slides, groups: int) -> Tensor:
    columns = _grouped(weight, groups).mT @ _grouped(grad.swapaxes(0, 1), groups)
    windows = columns.reshape(spec.shape[1], *weight.shape[2:], len(grad), *grad.shape[2:])
    return _folded(tt.moveaxis(windows, 3, 0), slides)


def _weight_partial(grad: Tensor, spec: Spec, x: Tensor, slides: Slides, groups: int) -> Tensor:
    # The windows are made again, since saving them would take many times the image's memory.
    return (_grouped(grad.swapaxes(0, 1), groups) @ _columns(x, slides, groups).mT).reshape(spec.shape)


@with_derivative(_image_partial, _weight_partial)
def _conv2d(x: Tensor, weight: Tensor, slides: Slides, groups: int) -> Tensor:
    product = _grouped(weight, groups) @ _columns(x, slides, groups)
    return product.reshape(len(weight), len(x), slides[0].positions, slides[1].positions).swapaxes(0, 1).clone()


def _batched(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x[None]


def _like(x: Tensor, result: Tensor) -> Tensor:
    return result if x.ndim == 4 else result[0]


@composite
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The cross-correlation of images with filters of shape (out channels, in channels / groups, height, width)."""
    if weight.ndim != 4:
        raise ArgumentError(f"the weight needs 4 dimensions, not shape {weight.shape}")
    slides = _slides(input, weight.shape[2:], stride, padding, dilation)
    if params.integer(groups) < 1 or len(weight) % groups or input.shape[-3] != weight.shape[1] * groups:
        raise ArgumentError(f"a weight of shape {weight.shape} in {groups} groups does not fit shape {input.shape}")
    if bias is not None and bias.shape != (len(weight),):
        raise ArgumentError(f"the bias has shape {bias.shape}, but there are {len(weight)} filters")
    result = _conv2d(_autocast.lowered(_batched(input)), _autocast.lowered(weight), slides, groups)
    return _like(input, result if bias is None else result + _autocast.lowered(bias)[:, None, None])


def _pooling_slides(
    x: Tensor, size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> Slides:
    dtypes.REAL_FLOATING.require(x.dtype)
    slides = _slides(x, size, size if stride is None else stride, pair("padding", padding, 0), dilation, ceil_mode)
    if any(2 * each.before > each.size for each in slides):
        raise ArgumentError(f"the padding {padding} is more than half of the window {size}")
    return slides


def _max_pool_partial(grad: Tensor, x: Tensor, out: Tensor, slides: Slides) -> Tensor:
    """Of equal values in a window the first gets it all, as in PyTorch."""
    padded, canvas = _padded(x.detach(), slides, -math.inf), _canvas(grad, slides, 0)
    waiting = tt.ones(out.shape, dtype=dtypes.BOOL)
    for _, key in _places(slides):
        wins = waiting & ((padded[key] == out) | tt.isnan(padded[key]))
        waiting = waiting ^ wins
        canvas[key] += tt.where(wins, grad, 0)
    return canvas[..., slides[0].inside, slides[1].inside]


@with_derivative(_max_pool_partial)
def _max_pool2d(x: Tensor, slides: Slides) -> Tensor:
    result = _padded(x, slides, -math.inf)
    for axis, slide in enumerate(slides, 2):  # rows and then columns, which is fewer steps than all places
        first, *others = (result[*(slice(None),) * axis, slide.at(offset)] for offset in range(slide.size))
        result = first
        for other in others:
            result = tt.maximum(result, other)
    return result.clone()


@composite
def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The greatest value of each window. By default the windows lie side by side."""
    slides = _pooling_slides(input, kernel_size, stride, padding, dilation, ceil_mode)
    return _like(input, _max_pool2d(_batched(input), slides))


@composite
def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. By default the windows lie side by side, and padding counts as zeros."""
    slides = _pooling_slides(input, kernel_size, stride, padding, 1, ceil_mode)
    counts = []
    for slide in slides:
        margin = slide.before if count_include_pad else 0
        starts = (position * slide.stride - slide.before for position in range(slide.positions))
        counts.append([min(start + slide.size, slide.length + margin) - max(start, -margin) for start in starts])
    areas = tt.asarray(counts[0])[:, None] * counts[1]
    sums = _windows(widened(_batched(input)), slides).sum((2, 3))
    return _like(input, (sums / areas).astype(input.dtype, copy=False))


@composite
def adaptive_avg_pool2d(input: Tensor, output_size: Pair) -> Tensor:
    """The means of as many windows as `output_size` asks for, which together cover the image."""
    if input.ndim not in (3, 4) or 0 in input.shape[-2:]:
        raise ArgumentError(f"takes (batch, channels, height, width) or one such image, not shape {input.shape}")
    counts = pair("output_size", output_size, 1)
    if counts == (1, 1):
        return input.mean((-2, -1), keepdims=True)
    result = widened(input)
    for axis, count in zip((-2, -1), counts, strict=True):
        length = result.shape[axis]
        ends = [(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]
        result = tt.stack([result.narrow(axis, *each).mean(axis) for each in ends], axis=axis)
    return result.astype(input.dtype, copy=False)
