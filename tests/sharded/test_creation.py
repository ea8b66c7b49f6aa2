"""A list as `device=`."""

import numpy as np
import pytest

import teletensor as tt
from teletensor._sharded import creation
from tests.sharded.support import DEVICES, MIB, lengths, split_at
from tests.support.arrays import assert_identical

CALLS = """
tt.asarray([[1, 2], [3, 4], [5, 6]], device=d)
tt.asarray(np.arange(5.0), dtype=tt.float16, device=d)
tt.asarray(tt.arange(5), dtype=tt.float32, device=d)
tt.asarray([tt.ones(2), [2.0, 3.0]], device=d)
tt.from_data(bytes(range(12)), (3, 2), tt.int16, device=d)
tt.from_data(bytes(range(12)), (3, 2), tt.int16, (1, 3), device=d)
tt.zeros((5, 2), device=d)
tt.ones(1, dtype=tt.bool, device=d)
tt.empty((0, 2), device=d)
tt.full(3, np.int8(7), device=d)
tt.full(3, tt.asarray(2.5), device=d)
tt.full(3, "a", device=d) == "a"
tt.ones_like(tt.arange(3), device=d)
tt.full_like([1.0, 2.0, 3.0], fill_value=4, device=d)
tt.arange(1, device=d)
tt.arange(0, device=d)
tt.arange(20, -3, -4, device=d)
tt.arange(250, 256, dtype=tt.uint8, device=d)
tt.arange(2**63 - 6, 2**63 - 1, 2, device=d)
tt.arange(0.1, 2.3, 0.1, device=d)
tt.arange(0.1, 2.3, 0.1, dtype=tt.float64, device=d)
tt.arange(2**24, 2**24 + 9, dtype=tt.float32, device=d)
tt.arange(5, dtype=tt.complex64, device=d)
tt.eye(5, device=d)
tt.eye(5, 3, k=-2, dtype=tt.int8, device=d)
tt.linspace(0.1, 7, 23, dtype=tt.float64, device=d)
tt.linspace(0, 1j, num=1, endpoint=False, device=d)
tt.linspace(tt.asarray(-3), 9, 7, dtype=tt.int32, device=d)
"""


@pytest.mark.parametrize("call", CALLS.strip().splitlines())
def test_the_values_are_those_that_one_device_gets(call, monkeypatch):
    monkeypatch.setattr(creation, "_BLOCK", 4)
    x, whole = (eval(call, {"tt": tt, "np": np, "d": device}) for device in (DEVICES, "cpu:1"))

    assert (x.axis, list(x.devices), lengths(x)) == (0, DEVICES, [(len(whole) + 1) // 2, len(whole) // 2])
    assert_identical(x.into_data(), whole.into_data())


def test_a_tensor_like_a_sharded_one_is_split_in_the_same_way():
    x = split_at(np.ones((2, 5), np.int16), 1, 1, DEVICES[::-1])
    for made, value in ((tt.zeros_like(x), 0), (tt.ones_like(x), 1), (tt.full_like(x, 3), 3)):
        assert repr(made) == repr(x) == repr(tt.empty_like(x))
        assert_identical(made.into_data(), np.full((2, 5), value, np.int16))
    assert tt.zeros_like(x, device="cpu:0").into_data().shape == (2, 5)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [(tt.random.normal, 2, 8), (tt.random.uniform, 5, 3**0.5), (tt.random.integers, 4.5, (35 / 12) ** 0.5)],
)
def test_random_shards_differ_from_each_other_and_repeat_after_a_seed(draw, mean, deviation):
    def drawn():
        tt.random.seed(3)
        return draw(2, 8, (2, 5000), device=DEVICES).into_data()

    values = drawn()
    assert_identical(drawn(), values)
    assert abs(np.corrcoef(values)[0, 1]) < 0.06
    np.testing.assert_allclose([values.mean(1), values.std(1)], [[mean] * 2, [deviation] * 2], atol=deviation / 15)


def test_the_parameters_of_a_distribution_are_cut_with_the_result():
    centres = np.arange(3, dtype=np.float32)[:, None]
    for loc in (centres, centres.tolist(), tt.asarray(centres), tt.shard(centres, 0, DEVICES)):
        assert_identical(tt.random.normal(loc, [0, 0], device=DEVICES).into_data(), centres.repeat(2, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tt.zeros((), device=DEVICES), "zeros: a 0-d tensor has no axis"),
        (lambda: tt.zeros(-1, device=DEVICES), "zeros: .*-1"),
        (lambda: tt.arange(0, 3, 0, device=DEVICES), "arange: "),
        (lambda: tt.linspace(0, 1, -1, device=DEVICES), "linspace: .*-1"),
        (lambda: tt.asarray([1], device=DEVICES, copy=False), "asarray: copy=False"),
        (lambda: tt.random.normal(device=DEVICES), "normal: a 0-d tensor has no axis"),
        (lambda: tt.random.normal(0, [1, -1], device=DEVICES), "normal: the scale cannot be negative"),
        (lambda: tt.random.uniform([0, 0], size=(2, 1), device=DEVICES), "uniform: parameters of shape"),
        (lambda: tt.fft.fftfreq(4, device=DEVICES), r"fftfreq: takes one device; tt.shard\(\)"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(tt.TeletensorError, match=message):
        call()


def test_a_tensor_larger_than_a_device_is_created_transformed_and_summed(session):
    count = 288 * MIB // 8
    with pytest.raises(MemoryError):
        tt.arange(count).sum().item()

    x = tt.arange(count, device=DEVICES)
    x *= 3
    x += 1

    assert x.sum().item() == 3 * count * (count - 1) // 2 + count
    assert (x.max().item(), x.argmin().item()) == (3 * count - 2, 0)
    assert session.stats().bytes_in_use == 288 * MIB
    with pytest.raises(MemoryError):
        x.gather()[0].item()
