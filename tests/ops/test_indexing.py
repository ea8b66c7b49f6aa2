"""Any key of integers, slices, None, an ellipsis and integer arrays selects and assigns as in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import teletensor as tt
from tests.support.arrays import assert_identical

pytestmark = pytest.mark.usefixtures("device_session")

SHAPE = (3, 4, 3, 5)
BOUNDS = st.none() | st.integers(-6, 6)
POSITIONS = st.integers(-3, 2)
ITEMS = st.one_of(
    POSITIONS,
    st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, -1, -3])),
    st.none(),
    st.just(...),
    st.lists(POSITIONS, min_size=2, max_size=2),
    st.lists(POSITIONS, min_size=3, max_size=3).map(lambda column: np.array(column, np.int8)[:, None]),
)


@settings(max_examples=400)
@given(st.lists(ITEMS, max_size=5).map(tuple))
def test_any_key_reads_and_writes_as_in_numpy(key):
    array = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    x = tt.asarray(array)
    try:
        expected = array[key]
    except IndexError:
        with pytest.raises(IndexError):
            x[key]
        return
    assert_identical(x[key], expected)
    array[key] = x[key] = -np.arange(expected.size).reshape(expected.shape)
    assert_identical(x, array)


def test_adding_through_repeated_indices_adds_once():
    x = tt.zeros(3)
    x[[0, 0, 1]] += 1
    assert x.tolist() == [1, 1, 0]


def test_an_assigned_value_is_cast_and_may_have_leading_ones():
    x = tt.zeros((2, 3), dtype=tt.int8)
    x[0] = tt.asarray([[[1.9, -1.9, 1000]]])
    x[1, [0, 2]] = 2.5
    assert x.tolist() == [[1, -1, 127], [2, 0, 2]]


def test_slice_bounds_of_any_size_are_clipped():
    assert tt.arange(3)[-(10**30) : 10**30].tolist() == [0, 1, 2]
    assert tt.arange(3)[:: -(10**30)].tolist() == [2]


@pytest.mark.parametrize("key", [3, -4, 10**30, (0, 0), 1.0, "a", True, [0.5], [True, False, True], (..., ...)])
def test_a_bad_key_is_an_index_error_at_the_call(key):
    with pytest.raises(IndexError):
        tt.arange(3)[key]


def test_iterating_gives_views_of_the_rows():
    x = tt.zeros((2, 2))
    for number, row in enumerate(x):
        row += number + 1
    assert x.tolist() == [[1, 1], [2, 2]]
