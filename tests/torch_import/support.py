"""Compares an imported module with the PyTorch one."""

import numpy as np

import teletensor as tt


def module_of(function, **members):
    """A module whose forward is `function(self, ...)`."""
    import torch

    module = type("Custom", (torch.nn.Module,), {"forward": function})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def assert_agree(ours, theirs, tolerance=1e-5):
    """In structure, dtypes, shapes and values."""
    import torch
    from torch.utils import _pytree as pytree

    (our_leaves, our_structure), (their_leaves, their_structure) = map(pytree.tree_flatten, (ours, theirs))
    assert our_structure == their_structure
    for x, y in zip(our_leaves, their_leaves, strict=True):
        if not isinstance(y, torch.Tensor):
            assert x == y
            continue
        assert (type(x), f"torch.{x.dtype}", x.shape) == (tt.Tensor, str(y.dtype), tuple(y.shape))
        np.testing.assert_allclose(x.into_data().astype(float), y.detach().double(), rtol=0, atol=tolerance)


def assert_gradients_agree(imported, module, tolerance=1e-5):
    ours = dict(imported.named_parameters())
    for name, parameter in module.named_parameters():
        assert (ours[name].grad is None) == (parameter.grad is None), name
        if parameter.grad is not None:
            assert_agree(ours[name].grad, parameter.grad, tolerance)
