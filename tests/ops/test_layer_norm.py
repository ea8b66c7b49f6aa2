"""`layer_norm` of rows whose mean is far larger than their spread."""

import numpy as np
import pytest

import teletensor as tt


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [7, 768, 5000])
def test_a_large_mean_costs_no_digits(any_backend, length, dtype):
    means = np.array([[0.1], [1234.567], [-1e6 - 0.1]], dtype) * (1 if dtype is np.float32 else 1e9)
    np.testing.assert_array_equal(tt.layer_norm(tt.asarray(means.repeat(length, 1)), length).into_data(), 0)

    rng = np.random.default_rng(0)
    x, grad = means + rng.standard_normal((3, length), dtype), rng.standard_normal((3, length), dtype)
    outcomes = []
    for rows in (x, x - means):
        leaf = tt.asarray(rows).requires_grad_()
        out = tt.layer_norm(leaf, length)
        out.backward(tt.asarray(grad))
        outcomes.append(tt.read([out, leaf.grad]))
    np.testing.assert_allclose(*outcomes, *[16 * np.finfo(dtype).eps] * 2)
