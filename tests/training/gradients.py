"""Finite differences in float64, as the oracle for first and second derivatives."""

import numpy as np

import teletensor as tt
from tests.support.arrays import LAYOUTS

STEP = 1e-6


def _scalar(function, tensors):
    """A sum of all results that weighs each element differently, and is not linear in any."""
    results = function(*tensors)
    total = 0
    for result in results if isinstance(results, tuple | list) else (results,):
        weights = tt.asarray(np.random.default_rng(result.size).uniform(0.5, 1.5, result.shape))
        total = total + (tt.sin(result.astype(tt.float64) / 4) * weights).sum()
    return total


def _slope(gradients, directions):
    return sum((gradient * direction).sum() for gradient, direction in zip(gradients, directions, strict=True))


def check_gradients(function, arrays, layout="contiguous"):
    """Along two random directions: the slope against the function, and the curvature against the gradients."""

    def leaves(values):
        return [LAYOUTS[layout](np.asarray(value)).requires_grad_() for value in values]

    def gradients(tensors, create_graph):
        return tt.grad(_scalar(function, tensors), tensors, create_graph=create_graph)

    rng = np.random.default_rng(0)
    for _ in range(2):
        first, second = ([rng.standard_normal(np.shape(array)) for array in arrays] for _ in range(2))
        ahead, behind = (leaves(x + step * d for x, d in zip(arrays, first, strict=True)) for step in (STEP, -STEP))
        here = leaves(arrays)
        of_function = (_scalar(function, ahead) - _scalar(function, behind)) / (2 * STEP)
        of_gradients = (_slope(gradients(ahead, False), second) - _slope(gradients(behind, False), second)) / (2 * STEP)
        along_second = _slope(gradients(here, True), second)
        curvature = _slope(tt.grad(along_second + sum((x * 0).sum() for x in here), here), first)
        values = tt.read([_slope(gradients(here, False), first), curvature, of_function, of_gradients])
        np.testing.assert_allclose(values[:2], values[2:], rtol=2e-6, atol=2e-7, equal_nan=False)
