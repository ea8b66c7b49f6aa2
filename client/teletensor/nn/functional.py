"""The layers as functions, with PyTorch's names and arguments."""

from .._elementwise import tanh
from .._nn import gelu, layer_norm
from ._activations import dropout, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from ._affine import batch_norm, embedding, linear
from ._attention import scaled_dot_product_attention
from ._losses import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss, nll_loss
from ._windows import adaptive_avg_pool2d, avg_pool2d, conv2d, max_pool2d

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "relu",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
