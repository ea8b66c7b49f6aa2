"""The op that `_torch/gradients.py` puts after a `torch.autograd.Function`."""

from teletensor_proto.errors import GradientError

from ..._autograd.history import with_derivative
from ..._tensor import Tensor
from .table import lowers


def _refuse(grad: Tensor, name: str) -> Tensor:
    raise GradientError(
        f"{name} is a torch.autograd.Function, and export cannot hold its backward; write it with ordinary ops and "
        "detach(), or for checkpointing give use_reentrant=False"
    )


@lowers("teletensor.own_backward")
@with_derivative(_refuse, _refuse)
def _own_backward(result: Tensor, operand: Tensor, name: str) -> Tensor:
    return result.clone()
