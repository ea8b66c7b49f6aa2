"""Linear maps, look-ups and batch normalization, as functions."""

import math

import teletensor as tt
from teletensor_proto.errors import ArgumentError, DTypeError, shown

from .. import _autocast
from .._autograd.history import any_recorded, with_derivative
from .._composite import composite
from .._modes import no_grad
from .._tensor import Tensor
from ._activations import widened


@composite
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ArgumentError(f"an input of shape {input.shape} does not fit a weight of shape {weight.shape}")
    # Cast before it is transposed, which then costs no copy across rows.
    product: Tensor = input @ _autocast.lowered(weight).T
    return product if bias is None else product + _autocast.lowered(bias)


@with_derivative(lambda grad, frozen: tt.where(frozen, 0, grad))
def _frozen_where(rows: Tensor, frozen: Tensor) -> Tensor:
    return rows.clone()


@composite
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of a table for integer ids. The row at `padding_idx` gets no gradient."""
    rows = tt.embedding(input, weight)
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise ArgumentError(f"padding_idx {padding_idx} is out of range for a table of {len(weight)} rows")
    if padding_idx is None or not any_recorded((rows,)):
        return rows
    return _frozen_where(rows, (input == padding_idx % len(weight))[..., None])


@composite
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Scale each channel, along axis 1, to mean 0 and variance 1.

    In training it uses the batch's statistics and moves the running ones toward them; otherwise it uses those.
    """
    for each in (running_mean, running_var, weight, bias):
        if not isinstance(each, Tensor | None):
            raise DTypeError(f"the statistics, weight and bias are tensors or None, not {shown(each)}")
        if input.ndim < 2 or (each is not None and each.shape != input.shape[1:2]):
            raise ArgumentError(f"shape {input.shape} does not have the {0 if each is None else each.size} channels")
    axes, by_channel = (0, *range(2, input.ndim)), (slice(None), *(None,) * (input.ndim - 2))
    x = widened(input)
    if training:
        count = math.prod(input.shape[axis] for axis in axes)
        if count < 2:
            raise ArgumentError(f"needs more than one value for each channel in training, not shape {input.shape}")
        mean = x.mean(axes)
        x = x - mean[by_channel]
        variance = (x * x).mean(axes)
        if running_mean is not None and running_var is not None:
            with no_grad():
                running_mean += (mean - running_mean) * momentum
                running_var += (variance * (count / (count - 1)) - running_var) * momentum
    elif running_mean is None or running_var is None:
        raise ArgumentError("needs running statistics outside of training")
    else:
        x, variance = x - running_mean[by_channel], widened(running_var)
    scale = ((1 if weight is None else weight) / tt.sqrt(variance + eps))[by_channel]
    x = x * scale if bias is None else x * scale + bias[by_channel]
    return x.astype(input.dtype, copy=False)
