"""Elementwise ops, matrix products and gradients."""

import operator

import numpy as np
import pytest

import teletensor as tt
from tests.sharded.support import DEVICES, says_gather, split_at, splits, values_of
from tests.support.arrays import assert_close, assert_identical, sample

ARRAY = sample((3, 4), "float32")
ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]


@pytest.mark.parametrize("name", [*ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge", "truediv"])
def test_an_operator_takes_any_operand_on_either_side_and_in_place(name):
    dtype = np.float64 if name == "truediv" else np.int64
    a, b = (abs(sample((3, 4), "int64", seed)).astype(dtype) + 1 for seed in (0, 1))
    function, x = getattr(operator, name), tt.shard(a, 0, DEVICES)
    others = [(2, 2), (dtype(2), 2), (b, b), (b.tolist(), b), (tt.asarray(b), b), (tt.shard(b, 0, DEVICES), b)]
    cases = [(function(x, ours), function(a, theirs)) for ours, theirs in others]
    cases += [(function(ours, x), function(theirs, a)) for ours, theirs in others]
    if in_place := getattr(operator, f"i{name.rstrip('_')}", None):
        for ours, theirs in others:
            target = x.clone()
            assert in_place(target, ours) is target
            cases.append((target, function(a, theirs)))

    assert all(isinstance(result, tt.ShardedTensor) for result, _ in cases)
    for actual, (_, expected) in zip(values_of([result for result, _ in cases]), cases, strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (1, 4), (2, 1, 1), (2, 3, 4)])
def test_the_other_operand_broadcasts_from_any_device(shape):
    other = sample(shape, "float32", 1)
    operands = [other, *(tt.asarray(other, device=device) for device in DEVICES)]
    for actual in values_of([x - operand for x in splits(ARRAY) for operand in operands]):
        assert_identical(actual, ARRAY - other)


def test_sharded_operands_of_different_ranks_meet_along_the_same_axis():
    x, row = tt.shard(ARRAY, -1, DEVICES), tt.shard(ARRAY[0], 0, DEVICES)
    result = tt.where(row > 0, x, tt.zeros((2, 1, 1)))
    assert result.axis == 2
    assert_identical(result.into_data(), np.where(ARRAY[0] > 0, ARRAY, np.zeros((2, 1, 1), np.float32)))


def test_scalars_and_lists_keep_the_rules_of_ordinary_tensors():
    small = tt.shard(np.array([1, 200], np.uint8), 0, DEVICES)
    assert ((small + 1).dtype, (small / 2).dtype, small.to(tt.int8).dtype) == (tt.uint8, tt.float32, tt.int8)
    assert (small < 300).into_data().all()
    assert (tt.zeros(2, dtype=tt.float64, device=DEVICES) + [0.1, 0.2]).into_data().tolist() == [0.1, 0.2]  # noqa: RUF005


def test_a_write_reads_its_operand_before_any_shard_changes():
    x = tt.shard(ARRAY, 0, DEVICES)
    x -= x.shards[0][0]
    assert_identical(x.into_data(), ARRAY - ARRAY[0])


def test_a_write_that_does_not_fit_changes_no_shard():
    x = tt.arange(4, device=DEVICES)
    with pytest.raises(ValueError, match=r"add: a result of shape \(2, 4\) does not fit in place into \(4,\)"):
        x += tt.ones((2, 1), dtype=tt.int64)
    with pytest.raises(TypeError, match="cannot be stored in place"):
        x += 0.5
    assert x.into_data().tolist() == [0, 1, 2, 3]


def test_operands_that_are_split_differently_are_refused_until_they_are_sharded_anew():
    square = sample((4, 4), "float32")
    x = tt.shard(square, 0, DEVICES)
    for other in (split_at(square, 0, 1), split_at(square, 1, 2), split_at(square, 0, 2, DEVICES[::-1])):
        for combine in (operator.add, operator.iadd):
            with says_gather(r"add: .* is not split as this call needs; tt.shard\(\) it anew"):
                combine(x, other)
        assert_identical((x + tt.shard(other, 0, DEVICES)).into_data(), square * 2)
    with says_gather("add: cannot broadcast a sharded tensor along its sharded axis"):
        tt.shard(square[:1], 0, DEVICES) + square
    with pytest.raises(ValueError, match=r"add: .*\(4, 4\).*\(5, 4\)"):
        x + tt.ones((5, 4))


def test_numpys_ufuncs_run_on_the_shards():
    x = tt.shard(ARRAY, 1, DEVICES)
    assert_close(np.maximum(np.sin(x), tt.asarray(ARRAY)).into_data(), np.maximum(np.sin(ARRAY), ARRAY))


@pytest.mark.parametrize(
    "shapes",
    [
        *(((3, 4), (4, 5)), ((3, 4), (4,)), ((4,), (4, 5)), ((4,), (4,)), ((3, 0), (0, 5)), ((1, 1), (1, 1))),
        *(((2, 3, 4), (4, 5)), ((3, 4), (2, 4, 5)), ((4,), (2, 4, 5)), ((2, 3, 4), (2, 4, 5)), ((2, 3, 4), (4,))),
    ],
)
def test_a_product_takes_either_operand_sharded_along_any_axis(shapes):
    a, b = (sample(shape, "int32", seed) for seed, shape in enumerate(shapes))
    results = [x @ tt.asarray(b) for x in splits(a)] + [a @ x for x in splits(b)]
    for actual in values_of(results):
        assert_identical(actual, a @ b)


def test_a_product_stays_sharded_unless_it_sums_over_the_sharded_axis():
    a, b = sample((2, 3, 4), "int32"), sample((2, 4, 5), "int32")
    left, right = ([tt.shard(array, axis, DEVICES) for axis in range(3)] for array in (a, b))
    assert [(left[0] @ b[:1]).axis, (left[1] @ b).axis, (a @ right[2]).axis, (left[0] @ right[0]).axis] == [0, 1, 2, 0]
    assert isinstance(left[2] @ right[1], tt.Tensor)
    for actual in values_of([left[0] @ right[0], left[2] @ right[1]]):
        assert_identical(actual, a @ b)
    with says_gather("matmul"):
        left[1] @ right[2]
    with pytest.raises(ValueError, match=r"matmul: cannot multiply \(2, 3, 4\) by \(2, 3, 4\)"):
        left[2] @ a


def test_a_half_precision_product_over_the_sharded_axis_is_rounded_once():
    values = np.array([60000, 60000, -60000, -59968], np.float16)
    assert_identical((tt.shard(values, 0, DEVICES) @ np.ones(4, np.float16)).into_data(), np.float16(32))
    with tt.autocast(tt.float16):
        product = tt.shard(values.astype(np.float32), 0, DEVICES) @ tt.ones(4)
    assert_identical(product.into_data(), np.float16(32))
    # Integers become float16 first, as on one device.
    assert (tt.asarray([2049, -2048], device=DEVICES) @ tt.ones(2, dtype=tt.float16)).item() == 0


@pytest.mark.parametrize("axis", [0, 1])
def test_gradients_reach_the_shards_and_the_replicated_operands(axis):
    def gradients(x):
        weight = tt.asarray(sample((4, 2), "float32", 1), requires_grad=True)
        y = tt.tanh(x.requires_grad_() @ weight)
        (y.var() + y.max() + tt.logsumexp(x) + tt.linalg.vector_norm(x)).backward()
        return values_of([x.grad, weight.grad])

    x = tt.shard(ARRAY, axis, DEVICES)
    for actual, expected in zip(gradients(x), gradients(tt.asarray(ARRAY)), strict=True):
        assert_close(actual, expected)
    x.zero_grad()
    assert x.grad is None
    assert not x.detach().requires_grad


def test_a_gradient_flows_through_shard_and_gather():
    x = tt.asarray(ARRAY, requires_grad=True)
    (tt.shard(x, 1, DEVICES) ** 2).gather().sum().backward()
    assert_close(x.grad.into_data(), ARRAY * 2)
