"""Views share, clones do not, and reusing a buffer never shows."""

import copy

import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import assert_identical

pytestmark = pytest.mark.usefixtures("any_engine")


def test_a_broadcast_views_buffer_is_never_the_output():
    total = tt.broadcast_to(tt.arange(3), (2, 3)) + tt.asarray([[10], [20]])
    assert total.tolist() == [[10, 11, 12], [20, 21, 22]]


def test_adding_a_matrix_to_its_own_transpose_in_place():
    x = tt.reshape(tt.arange(10000), (100, 100))
    x += x.T
    assert tt.sum(x).item() == 99990000
    assert_identical(x, x.T)


def test_an_overlapping_source_is_as_if_copied_first():
    x = tt.arange(20)
    x[1:] = x[:-1]
    assert x.tolist() == [0, *range(19)]
    x[:] = x[::-1]
    assert x.tolist() == [*range(18, -1, -1), 0]
    x[1:] += x[:-1]
    assert x.tolist()[:3] == [18, 35, 33]
    a = tt.asarray([[1, 2], [3, 4]])
    a = a @ a
    a @= a
    assert a.tolist() == [[199, 290], [435, 634]]


def test_a_tensor_can_index_its_own_assignment():
    x = tt.asarray([1, 2, 0])
    x[x] = x
    assert x.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x * 1,
        lambda x: x + 0,
        lambda x: +x,
        lambda x: tt.astype(x, x.dtype),
        lambda x: tt.concat([x]),
        lambda x: tt.sum(x, axis=()),
        lambda x: tt.reshape(x, 20, copy=True),
        lambda x: tt.asarray(x, copy=True),
        lambda x: x.clone()[::2],
        copy.copy,
        copy.deepcopy,
    ],
)
def test_a_result_is_never_an_alias_of_its_input(derive):
    x = tt.arange(20)
    y = derive(x)
    y += 5
    assert x.tolist() == list(range(20))
    assert y[0].item() == 5


def test_a_pending_result_has_the_input_as_it_was():
    x = tt.zeros(20)
    y = x + 1
    x[0] = 9
    assert (y[0].item(), x[0].item()) == (1, 9)


def test_writing_the_original_leaves_its_clone_unchanged():
    x = tt.arange(20)
    view, clone = x[2:], x.clone()
    view[0] = -1
    assert (x[2].item(), clone[2].item()) == (-1, 2)


def test_a_tensor_held_only_by_a_list_a_closure_or_a_view_is_not_overwritten():
    listed = [tt.ones(20)]
    closure = (lambda held: lambda: held)(tt.ones(20))
    view = tt.ones(20)[:]
    clone = tt.ones(20)
    results = [listed[0] + 1, closure() + 1, view[:] + 1, clone.clone() + 1]
    assert all((array == 2).all() for array in tt.read(results))
    assert all((array == 1).all() for array in tt.read([listed[0], closure(), view, clone]))


def test_an_op_still_sees_an_operand_that_is_freed_right_after_it():
    x = tt.arange(20)
    y, view = x * 2, x[5:]
    x.free()
    assert (y[3].item(), view[0].item()) == (6, 5)


def test_writing_a_view_that_repeats_elements_is_refused():
    repeated = tt.broadcast_to(tt.arange(3), (2, 3))
    with pytest.raises(ValueError, match="broadcast view"):
        repeated += 1
    with pytest.raises(ValueError, match="broadcast view"):
        repeated[[0]] = 1


def test_an_in_place_op_changes_neither_shape_nor_kind():
    x = tt.arange(3)
    with pytest.raises(TypeError, match="divide: a float32 result cannot be stored in place as int64"):
        x /= 2
    with pytest.raises(ValueError, match=r"add: a result of shape \(2, 3\)"):
        x += tt.ones((2, 3), dtype=tt.int64)
    assert_identical(x, np.arange(3))
