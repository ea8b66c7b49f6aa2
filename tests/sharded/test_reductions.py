import itertools

import numpy as np
import pytest

import teletensor as tt
from tests.sharded.support import DEVICES, split_at, splits, values_of
from tests.support.arrays import assert_close, assert_identical, sample

SHAPE = (3, 2, 4)
AXES = [(None, False), (0, True), (-1, False), ((2, 0), False), ((1, 2), True), ((), False)]


def _position(find):
    """NumPy's takes one axis. Ours counts several as one, in C order."""

    def position(array, axis, keepdims):
        axes = sorted(range(array.ndim) if axis is None else np.atleast_1d(axis).astype(int) % array.ndim)
        moved = np.moveaxis(array, axes, range(len(axes)))
        found = find(moved.reshape(-1, *moved.shape[len(axes) :]), axis=0)
        return np.expand_dims(found, axes) if keepdims else found

    return position


ORACLES = {
    **{getattr(tt, name): getattr(np, name) for name in ("sum", "prod", "mean", "var", "std", "max", "min")},
    **{tt.all: np.all, tt.any: np.any, tt.count_nonzero: np.count_nonzero},
    **{tt.argmax: _position(np.argmax), tt.argmin: _position(np.argmin)},
    tt.logsumexp: lambda array, **options: np.log(np.exp(array).sum(**options)),
    tt.linalg.vector_norm: lambda array, **options: np.sqrt((abs(array) ** 2).sum(**options)),
}
every_reduction = pytest.mark.parametrize("function", ORACLES, ids=lambda function: function.__name__)


@every_reduction
def test_a_reduction_over_any_axes_of_any_split_agrees_with_numpy(function):
    array = sample(SHAPE, "int8").astype(np.float64) // 2  # with many ties
    array[1, 1, 2] = array[2, 1, 0] = np.nan
    cases = list(itertools.product(splits(array), AXES))
    results = [function(x, axis=axis, keepdims=keepdims) for x, (axis, keepdims) in cases]

    for (x, (axis, keepdims)), result, actual in zip(cases, results, values_of(results), strict=True):
        assert_close(actual, ORACLES[function](array, axis=axis, keepdims=keepdims), f"{x} over {axis}")
        if axis is None or x.axis in np.atleast_1d(axis) % 3:
            assert result.device == x.devices[0]
        else:
            assert result.devices == x.devices


@every_reduction
def test_each_dtype_gives_what_it_gives_on_one_device(function):
    def outcome(x):
        try:
            return function(x, axis=0)
        except TypeError as error:
            return str(error)

    arrays = [sample((5, 3), dtype) for dtype in ("bool", "int8", "uint64", "float16", tt.bfloat16, "complex64")]
    arrays += [sample((5, 8), "float32", special=True), np.full((3, 1), -np.inf)]
    results = []
    for array in arrays:
        ours, whole = outcome(tt.shard(array, 0, DEVICES)), outcome(tt.asarray(array))
        if isinstance(whole, str):
            assert ours == whole
        else:
            results += [ours, whole]
    values = tt.read(results)
    for actual, expected in zip(values[::2], values[1::2], strict=True):
        assert_close(actual, expected)


@every_reduction
def test_a_reduction_of_nothing_is_as_on_one_device(function):
    array = np.zeros((0, 2), np.float32)
    if function in (tt.max, tt.min, tt.argmax, tt.argmin):
        with pytest.raises(ValueError, match=r"nothing to choose from: a reduced axis of \(0, 2\)"):
            function(tt.shard(array, 0, DEVICES), axis=0)
    else:
        results = [function(x, axis=0) for x in (tt.asarray(array), *(tt.shard(array, at, DEVICES) for at in (0, 1)))]
        expected, *actual = values_of(results)
        for each in actual:
            assert_identical(each, expected)


@every_reduction
def test_a_bad_axis_is_refused_by_name(function):
    for axis in (2, (0, 0), 0.5):
        with pytest.raises(tt.TeletensorError, match=f"^{function.__name__}: "):
            function(tt.ones((2, 2), device=DEVICES), axis=axis)


def test_the_first_of_equals_is_first_in_the_whole_and_not_in_the_first_shard():
    for peak in (7, np.nan):
        x = split_at(np.array([[0, peak], [peak, 0.0]]), 1, 1)
        assert x.argmax().item() == (-x).argmin().item() == 1


def test_half_precision_is_rounded_once():
    x = tt.shard(np.array([60000, 60000, -60000, -59968], np.float16), 0, DEVICES)
    assert_identical(x.sum().into_data(), np.float16(32))
    assert_identical(x.mean().into_data(), np.float16(8))
    assert tt.ones(5000, dtype=tt.bfloat16, device=DEVICES).sum().item() == 4992
    with tt.autocast(tt.float16):
        assert x.sum().dtype == x.mean().dtype == tt.float32


def test_integers_add_up_exactly_and_wrap_in_a_dtype_that_is_asked_for():
    x = tt.shard(np.array([2**60, 1, 2**60, 2]), 0, DEVICES)
    assert x.sum().item() == 2**61 + 3
    assert tt.full(3, 100, dtype=tt.int8, device=DEVICES).sum(dtype=tt.int8).item() == 44
    assert tt.full(3, 1.9, device=DEVICES).sum(dtype=tt.int32).item() == 3
    assert tt.full(4, 2**62, device=DEVICES).mean().item() == 2**62


def test_the_variance_is_accurate_far_from_zero_and_takes_a_correction():
    array = np.arange(7, dtype=np.float32) + 10_000
    x = split_at(array, 0, 1)
    assert_close(x.var(correction=1).into_data(), array.var(ddof=1))
    assert np.isnan(x.std(correction=7).item())


@pytest.mark.parametrize("order", [0, 1, 3, -1, np.inf, -np.inf])
def test_a_norm_of_any_order(order):
    array = sample((5, 2), "float64")
    for actual in values_of([tt.linalg.vector_norm(x, axis=0, ord=order) for x in splits(array)]):
        assert_close(actual, np.linalg.norm(array, order, axis=0))
