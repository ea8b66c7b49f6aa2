"""Promotion, casts, scalars and accuracy."""

import itertools
import math

import numpy as np
import pytest
import scipy.special

import teletensor as tt
from tests.support.arrays import ALL_DTYPES, assert_identical, sample

pytestmark = pytest.mark.usefixtures("device_session")


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("int8", "uint8", "int16"),
        ("uint32", "int8", "int64"),
        ("bool", "uint16", "uint16"),
        ("int64", "float16", "float16"),
        ("int32", "bfloat16", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "float64", "float64"),
        ("float64", "complex64", "complex128"),
        ("int64", "complex64", "complex64"),
        ("bfloat16", "complex64", "complex64"),
    ],
)
def test_two_tensors_promote_in_either_order(first, second, result):
    x, y = tt.ones(2, dtype=first), tt.ones(2, dtype=second)
    for total in (x + y, y + x):
        assert_identical(total, np.full(2, 2, getattr(tt, result)))


def test_uint64_and_a_signed_integer_have_no_common_dtype():
    with pytest.raises(TypeError, match="add: no integer dtype holds both"):
        tt.ones(2, dtype=tt.uint64) + tt.ones(2, dtype=tt.int8)


@pytest.mark.parametrize(
    ("dtype", "scalar", "result"),
    [
        ("int8", 3, "int8"),
        ("bool", 3, "int64"),
        ("float16", 2.5, "float16"),
        ("bfloat16", 2**63, "bfloat16"),
        ("float32", 10**30, "float32"),
        ("uint64", 2**64 - 1, "uint64"),
        ("int64", 2.5, "float32"),
        ("float32", 2j, "complex64"),
        ("float64", 2j, "complex128"),
        ("float32", np.float64(2), "float64"),
    ],
)
def test_a_python_scalar_never_widens_a_tensor(dtype, scalar, result):
    expected = np.array([float(scalar) if result == "bfloat16" else scalar], getattr(tt, result))
    assert_identical(scalar * tt.ones(1, dtype=dtype), expected)


def test_a_scalar_that_does_not_fit_is_refused_but_still_compares():
    x = tt.asarray([0, 255], dtype=tt.uint8)
    with pytest.raises(OverflowError, match="add: 300 does not fit uint8"):
        x + 300
    assert [(x < 300).tolist(), (x == -1).tolist(), (x > -(10**40)).tolist()] == [[1, 1], [0, 0], [1, 1]]


def test_integers_compare_exactly_with_a_python_float():
    assert (tt.asarray([16777216, 16777217]) == 16777217.0).tolist() == [False, True]


def test_the_default_dtype_decides_what_integers_become():
    tt.set_default_dtype(tt.float64)
    try:
        x = tt.arange(1, 4)
        results = [x / 3, x * 0.1, tt.sqrt(x), tt.mean(x), tt.asarray(0.1), tt.zeros(1), tt.full(1, 0.1)]
    finally:
        tt.set_default_dtype(tt.float32)
    a = np.arange(1, 4)
    for result, expected in zip(results, [a / 3, a * 0.1, np.sqrt(a), 2.0, 0.1, [0.0], [0.1]], strict=True):
        assert_identical(result, expected)
    assert (x / 3).dtype == tt.float32


@pytest.mark.parametrize("length", [3, 300_000])
def test_multiplying_by_zero_is_not_a_shortcut(length):
    x = tt.asarray(np.resize(np.float32([np.inf, np.nan, -2]), length))
    assert_identical(x * 0, np.resize(np.float32([np.nan, np.nan, -0.0]), length))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_accumulates_in_float32(half):
    ones = tt.ones((4096, 4096), dtype=half)
    results = [
        tt.sum(ones[0]),
        tt.sum(ones, axis=0),
        tt.sum(ones, axis=1),
        ones[:2] @ ones[:, :2],
        tt.mean(ones) * 4096,
    ]
    assert all((result == 4096).all() for result in tt.read(results))
    assert set(tt.softmax(ones[0]).tolist()) == {1 / 4096}


def test_a_long_float32_sum_keeps_its_accuracy_over_each_axis():
    x = tt.full((1 << 22, 4), 0.1)
    for total in (tt.sum(x) / 4, tt.sum(x, axis=0)[0], tt.sum(x.T, axis=1)[0]):
        assert total.item() == pytest.approx(0.1 * (1 << 22), rel=1e-3)


def test_floats_truncate_and_saturate_to_uint8():
    assert tt.astype(tt.asarray([-1, 300, math.nan, 2.9]), tt.uint8).tolist() == [0, 255, 0, 2]


def test_every_float_saturates_to_every_integer():
    values = [math.nan, math.inf, -math.inf, -2.5, -0.5, 127.5, 128, 256, 2**31, -(2**31), 2**63, 2**64, -1e30]
    for source, target in itertools.product(ALL_DTYPES[9:13], ALL_DTYPES[1:9]):
        x = tt.asarray(values, dtype=source)
        low, high = np.iinfo(target).min, np.iinfo(target).max
        expected = [0 if math.isnan(value) else int(max(low, min(value, high))) for value in x.tolist()]
        assert tt.astype(x, target).tolist() == expected, (source, target)


def test_every_other_cast_is_numpys():
    for source, target in itertools.product(ALL_DTYPES, repeat=2):
        array = np.abs(sample((3, 5), source)).astype(source)
        if source.kind == "c" and target.kind not in "bc":
            with pytest.raises(TypeError, match="imaginary"):
                tt.astype(tt.asarray(array), target)
        else:
            assert_identical(tt.astype(tt.asarray(array).T, target), array.T.astype(target), f"{source} to {target}")


def test_integer_division_by_zero_and_overflow_have_values():
    smallest = -(2**63)
    x, y = tt.asarray([7, -7, smallest]), tt.asarray([0, 0, -1])
    assert [(x // y).tolist(), (x % y).tolist()] == [[0, 0, smallest], [0, 0, 0]]


def test_float32_erf_and_gelu_are_within_their_stated_tolerance():
    x = np.concatenate([np.linspace(-12, 12, 400_001), np.geomspace(1e-30, 1, 1000)]).astype(np.float32)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(tt.erf(tt.asarray(x)).into_data(), scipy.special.erf(exact), rtol=5e-7)
    np.testing.assert_allclose(tt.gelu(tt.asarray(x)).into_data(), exact * scipy.special.ndtr(exact), 5e-7, 5e-7)


def test_softmax_and_layer_norm_survive_large_values():
    assert tt.softmax(tt.asarray([1e4, -1e4, -math.inf, 1e4])).tolist() == [0.5, 0, 0, 0.5]
    assert tt.layer_norm(tt.asarray([1e6 - 1, 1e6 + 1]), 2, eps=0).tolist() == [-1, 1]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_row_longer_than_a_block_is_still_one_row(dtype):
    a = sample((2, 300_000), dtype)
    x, exact = tt.asarray(a), a.astype(np.float64)
    np.testing.assert_allclose(tt.softmax(x.T, 0).into_data().T, scipy.special.softmax(exact, 1), 2e-3, 1e-7)
    normal = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    np.testing.assert_allclose(tt.layer_norm(x, 300_000).into_data(), normal, 2e-3, 1e-4)
    assert_identical(tt.argmax(x, axis=1), a.argmax(1))


def test_known_matrix_products():
    x = tt.asarray([[1, 2], [3, 4]])
    assert (x @ x).tolist() == [[7, 10], [15, 22]]
    assert (tt.asarray([[1], [2]]) @ tt.asarray([[3, 4]])).tolist() == [[3, 4], [6, 8]]
    for dtype in (tt.int64, tt.float32):
        a = tt.arange(12, dtype=dtype)
        product = tt.reshape(a, (2, 2, 3)) @ tt.reshape(a + 2, (2, 3, 2))
        assert product.tolist() == [[[16, 19], [52, 64]], [[214, 235], [304, 334]]]


def test_matmul_takes_broadcast_views_and_mixed_dtypes():
    a, b = sample((1, 1, 4), "int8"), sample((4, 3), "float32").round()
    product = tt.broadcast_to(tt.asarray(a), (2, 5, 4)) @ tt.broadcast_to(tt.asarray(b), (2, 4, 3))
    np.testing.assert_array_equal(product.into_data(), np.broadcast_to(a, (2, 5, 4)) @ b)


def test_arange_is_exact_for_large_integers_and_numpys_for_floats():
    assert tt.arange(2**64 - 3, 2**64 - 1, dtype=tt.uint64).tolist() == [2**64 - 3, 2**64 - 2]
    assert_identical(tt.arange(300_000), np.arange(300_000))
    assert_identical(tt.arange(1, 2, 0.01, dtype=tt.float64), np.arange(1, 2, 0.01))
    with pytest.raises(OverflowError, match="arange: 299 does not fit uint8"):
        tt.arange(300, dtype=tt.uint8)


@pytest.mark.parametrize("dtype", [tt.int8, tt.uint32, tt.int64])
def test_a_shift_by_the_width_or_more_leaves_zero_or_the_sign(dtype, any_engine):
    x, width = tt.asarray([1, 100], dtype=dtype), 8 * dtype.itemsize
    assert (x << width).tolist() == (x >> width + 9).tolist() == [0, 0]
    if dtype.kind == "i":
        assert ((-x >> width).tolist(), (x << -1).tolist()) == ([-1, -1], [0, 0])


def test_floor_division_at_infinity_is_the_standards(any_engine):
    assert_identical(tt.asarray([math.inf, -math.inf, 1]) // [2, 2, -math.inf], np.float32([math.inf, -math.inf, -0.0]))


def test_a_list_of_floats_is_not_rounded_beside_a_float64_tensor():
    x = tt.asarray(np.array([0.1]))
    assert (x == [0.1]).item() and tt.isin(x, [0.1]).item() and tt.array_equal(x, [0.1])
    assert tt.scatter_add(x, 0, [0], [0.1]).item() == 0.2


def test_nan_and_ties_are_ordered_as_the_standard_says(any_engine):
    x = tt.asarray([2, math.nan, 0.0, -0.0, 2, math.nan])
    assert tt.argsort(x).tolist() == [2, 3, 0, 4, 1, 5]
    assert tt.argsort(x, descending=True).tolist() == [1, 5, 0, 4, 2, 3]
    assert (x.argmax().item(), x[2:5].argmin().item()) == (1, 0)
    assert_identical(tt.unique_values(x), np.float32([0, 2, math.nan, math.nan]))
    assert tt.isnan(tt.maximum(x, 9)).tolist() == [False, True, False, False, False, True]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("tt.linalg.inv(x)", np.linalg.LinAlgError, "inv: the matrix is singular"),
        ("tt.linalg.solve(x, x)", np.linalg.LinAlgError, "solve: the matrix is singular"),
        ("tt.linalg.cholesky(-x)", np.linalg.LinAlgError, "cholesky: the matrix is not positive definite"),
        ("tt.linalg.svdvals(x / 0)", np.linalg.LinAlgError, "svdvals: the matrix holds NaN or infinity"),
        ("x[tt.asarray([1]) * 2]", IndexError, "index: index 2 is out of range for an axis of length 2"),
    ],
)
def test_an_error_in_the_data_names_the_op_and_the_line_and_the_session_goes_on(call, error, message, any_backend):
    x = tt.ones((2, 2))
    with pytest.raises(error, match=rf"^{message} \(<string>:1\)$"):
        (eval(call) + 1).into_data()
    assert x.sum().item() == 4
