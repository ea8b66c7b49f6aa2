"""Comparisons of whole tensors, and the small kernels that candle users look for."""

import contextlib
import math

import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import ALL_DTYPES, LAYOUTS, assert_close, assert_identical, sample

on_each_backend = pytest.mark.usefixtures("any_backend")


@on_each_backend
def test_array_equal_and_is_uniform():
    x = tt.asarray([[1, math.nan], [1, math.nan]])
    assert tt.array_equal(x[:, 0], [1, 1]) and not tt.array_equal(x[:, 0], [[1, 1]])
    assert not tt.array_equal(x, x) and tt.array_equal(x, x, equal_nan=True)
    assert [each.is_uniform() for each in (x, x[:, 0], x[:, 1], x[:0], x[0, 0])] == [False, True, True, True, True]
    assert tt.asarray(["a", "a"]).is_uniform() and not tt.array_equal(["a"], tt.asarray(["b"]))


@on_each_backend
def test_mean_abs_diff_neither_wraps_nor_rounds():
    assert tt.mean_abs_diff(np.uint8([1, 255]), np.uint8([3, 1])).item() == 128
    assert tt.mean_abs_diff(tt.asarray([2**62 + 1]), tt.asarray([2**62])).item() == 1
    assert tt.mean_abs_diff(tt.asarray([-(2**63)]), tt.asarray([2**63 - 1])).item() == 2.0**64
    assert tt.mean_abs_diff(np.float16([6e4]), np.float16([-6e4])).item() == 12e4
    with pytest.raises(ValueError, match=r"mean_abs_diff: the shapes \(2,\) and \(1,\) differ"):
        tt.mean_abs_diff(tt.ones(2), tt.ones(1))


@on_each_backend
@pytest.mark.parametrize(
    ("actual", "expected", "close"),
    [
        *((math.nan, math.nan, True), (math.nan, 1.0, False), (1.0, math.nan, False), (math.inf, math.nan, False)),
        *((math.inf, math.inf, True), (math.inf, -math.inf, False), (1e38, math.inf, False), (-math.inf, 0.0, False)),
        *((4e-4, 0.0, True), (6e-4, 0.0, False), (1000.1, 1000.0, True), (1000.11, 1000.0, False)),
    ],
)
def test_assert_close_takes_nan_as_nan_and_infinities_by_sign(actual, expected, close):
    pair = tt.asarray([[0.0, 0], [actual, actual]]), tt.asarray([[0.0, 0], [expected, expected]])
    if close:
        tt.testing.assert_close(*pair)
        return
    with pytest.raises(AssertionError) as raised:
        tt.testing.assert_close(*pair)
    values = f"{np.float32(actual)!s} and {np.float32(expected)!s}"
    assert str(raised.value).startswith(f"2 of 4 elements differ; the first is at index (1, 0): {values} ")


@on_each_backend
def test_assert_close_takes_any_dtype_and_host_values():
    tt.testing.assert_close(tt.asarray(np.array([0.1])), [0.1], atol=0, rtol=0)
    tt.testing.assert_close(np.zeros((0, 2)), tt.zeros((0, 2)))
    for actual, expected, message in [
        (2**62 + 1, 2**62, "4611686018427387905 and 4611686018427387904"),
        (["a", "b"], ["a", "c"], "index 1: 'b' and 'c'"),
        (1j, -1j, "1j and"),
        ([True], [False], "True and False"),
        ([1], [[1]], r"the shapes differ: \(1,\) and \(1, 1\)"),
    ]:
        with pytest.raises(AssertionError, match=message):
            tt.testing.assert_close(tt.asarray(actual), expected, rtol=0)


def test_comparing_and_fetching_one_element_download_no_tensor(relay):
    x, y = tt.ones((2000, 2000)), tt.ones((2000, 2000))
    y[1500, 7] = 2
    with pytest.raises(AssertionError, match=r"\(1500, 7\): 1.0 and 2.0"):
        tt.testing.assert_close(x, y)
    assert relay.session.stats().round_trips == 1
    assert (y.item(1500, 7), tt.array_equal(x, y), x.is_uniform()) == (2, False, True)
    assert relay.bytes_to_client < 5000


@on_each_backend
@pytest.mark.parametrize("layout", LAYOUTS)
def test_candles_kernels_take_strided_and_offset_inputs(layout):
    upload = LAYOUTS[layout]
    a, b = sample((2, 3, 4), "float32"), sample((2, 4, 3), "float32", 1)
    conditions, ids = sample((3, 4), "uint8") % 2 * 7, np.array([[2, 0], [1, 2]], np.uint32)
    x, y = upload(a), upload(b)
    assert_identical(tt.where(upload(conditions), x, -1), np.where(conditions, a, -1))
    assert_identical(tt.embedding(upload(ids), x[1]), a[1][ids])
    assert_identical(tt.affine(x, 1.5, -2), a * 1.5 - 2)
    assert_identical(tt.concat((x, y.mT), axis=1), np.concatenate((a, b.mT), axis=1))
    assert_close(x.sum((0, 2), keepdims=True), a.sum((0, 2), keepdims=True))
    assert_close(tt.normalize_sum(x, 1), (a / a.sum(1, np.float64, keepdims=True)).astype(np.float32))
    assert_close(x @ y, a @ b)
    with pytest.raises(IndexError, match="embedding: index 3 is out of range for an axis of length 3"):
        tt.embedding(upload(ids + 1), x[1]).into_data()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_casts_between_all_dtypes_take_strided_and_offset_inputs(layout, device_session):
    array = np.arange(12).reshape(3, 4) % 2
    for source in ALL_DTYPES:
        targets = [each for each in ALL_DTYPES if source.kind != "c" or each.kind in "bc"]
        x = LAYOUTS[layout](array.astype(source))
        for target, result in zip(targets, tt.read([x.astype(each) for each in targets]), strict=True):
            assert_identical(result, array.astype(target))


@on_each_backend
def test_normalize_sum_accumulates_in_float64():
    assert tt.normalize_sum(tt.asarray([1e8, 1, -1e8]), 0).tolist() == [1e8, 1, -1e8]
    assert tt.normalize_sum(tt.asarray([6e4, 6e4], dtype=tt.float16), 0).tolist() == [0.5, 0.5]


@on_each_backend
@pytest.mark.parametrize(
    ("first", "second", "distance"),
    [
        *((np.int64([2**24]), [2.0**24 + 1], 1), (np.int64([2**24 + 1]), np.float32([2**24]), 1)),
        *((np.float16([2048]), [2049], 1), (np.float32([1]), [1 + 2**-30], 2**-30), (np.int8([3]), [3.0], 0)),
        *((np.uint64([1]), [1], 0), (np.uint64([2**62 + 1]), [2**62], 1), (np.uint64([2**64 - 1]), [-1], 2.0**64)),
        (np.uint64([2**64 - 1]), [2**64 - 1], 0),
    ],
)
def test_no_comparison_rounds_one_side_to_the_other(first, second, distance):
    for pair in ((tt.asarray(first), second), (second, tt.asarray(first))):
        assert (tt.mean_abs_diff(*pair).item(), tt.array_equal(*pair)) == (distance, not distance)
        with pytest.raises(AssertionError, match="differ") if distance else contextlib.nullcontext():
            tt.testing.assert_close(*pair, atol=0, rtol=0)
