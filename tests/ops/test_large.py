"""The paths that only large operands take."""

import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import assert_identical, sample

pytestmark = pytest.mark.usefixtures("device_session")


def test_one_long_row_is_sorted_stably():
    array = np.round(sample(1_500_000, "float32", special=True))
    x, order = tt.asarray(array), np.argsort(array, stable=True)
    assert_identical(tt.argsort(x), order)
    assert_identical(tt.sort(x), array[order])
    assert_identical(tt.topk(x, 1000, largest=False).indices, order[:1000])


def test_large_matrices_are_factored_as_by_numpy():
    square = np.eye(1030)[::-1] + sample((1030, 1030), "float64") / 500
    np.testing.assert_allclose(tt.read(tt.linalg.slogdet(tt.asarray(square))), np.linalg.slogdet(square))
    np.testing.assert_allclose(tt.linalg.det(tt.asarray(square)).item(), np.linalg.det(square))
    assert tt.linalg.det(tt.zeros((1030, 1030))).item() == 0
    tall = sample((1 << 17, 8), "float64")
    for array in (tall, tall.T):
        np.testing.assert_allclose(tt.linalg.svdvals(tt.asarray(array)).into_data(), np.linalg.svdvals(array))
        q, r = tt.linalg.qr(tt.asarray(array))
        np.testing.assert_allclose((q @ r).into_data(), array, atol=1e-10)


def test_a_half_precision_product_makes_no_float32_copy_of_its_operand(device_session):
    table = (tt.arange(1 << 19)[:, None] % 5 == tt.arange(64) % 7).astype(tt.float16)
    scores = table @ tt.arange(64, dtype=tt.float16)
    assert scores[-5:].tolist() == [sum(range(row % 5, 64, 7)) for row in range((1 << 19) - 5, 1 << 19)]
    assert device_session.stats().peak_bytes < 1.6 * table.nbytes
