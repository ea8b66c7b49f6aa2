from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import teletensor as tt
from tests.support.arrays import assert_identical

N = 20_000
# Every statistical test is seeded, so it passes always or never.
UNLIKELY = 1e-3


@pytest.fixture(autouse=True)
def session(device_session):
    tt.random.seed(0)
    return device_session


def draws():
    random = tt.random
    return [random.uniform(size=9), random.normal(size=9), random.integers(2**40, size=9), random.permutation(20)]


def values(tensors):
    return [array.tolist() for array in tt.read(tensors)]


def differ_everywhere(first, second):
    return all(a != b for a, b in zip(first, second, strict=True))


def test_a_seed_repeats_its_numbers_and_nothing_else_does():
    first, later = values(draws()), values(draws())
    tt.random.seed(2**64 - 1)
    other = values(draws())
    tt.random.seed(0)
    assert values(draws()) == first
    assert differ_everywhere(first, later)
    assert differ_everywhere(first, other)


def test_drawing_and_seeding_do_not_wait(session):
    tt.random.seed(1)
    tt.random.permutation(tt.random.uniform(-1, tt.random.normal(5, 0.1, 3), (N, 3)))
    draws()
    assert session.stats().round_trips == 0


def test_sessions_without_a_seed_draw_different_numbers(server):
    def fresh():
        with tt.connect(server.grpc_url, new=True):
            return values(draws())

    assert differ_everywhere(fresh(), fresh())
    assert differ_everywhere(fresh(), values(draws()))


def test_another_session_neither_advances_nor_reseeds_this_ones_numbers(server):
    expected = values(draws() + draws())
    tt.random.seed(0)
    before = draws()
    with tt.connect(server.http_url, new=True):
        tt.random.seed(5)
        values(draws())
    assert values(before + draws()) == expected


def test_a_seed_gives_the_same_numbers_in_any_session_and_over_either_transport(server):
    def seeded(url):
        with tt.connect(url, new=True):
            tt.random.seed(7)
            return values(draws())

    assert seeded(server.grpc_url) == seeded(server.http_url)


def test_threads_share_out_the_draws_of_their_session_and_never_get_the_same():
    x = tt.zeros(2, dtype=tt.float64)

    def draw(_):
        return tuple(tt.random.uniform(x, 1, dtype=tt.float64).tolist())

    alone = set(map(draw, range(200)))
    tt.random.seed(0)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(draw, range(200))) == alone
    assert len(alone) == 200


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("name", "arguments", "distribution"),
    [
        ("uniform", (), stats.uniform()),
        ("uniform", (-3, 5), stats.uniform(-3, 8)),
        ("normal", (), stats.norm()),
        ("normal", (1, 3), stats.norm(1, 3)),
    ],
)
def test_floats_follow_their_distribution_and_are_independent(name, arguments, distribution, dtype):
    x = getattr(tt.random, name)(*arguments, size=(N // 2, 2), dtype=dtype)
    assert (x.shape, x.dtype.name) == ((N // 2, 2), dtype)
    array = x.into_data().astype(float)
    assert stats.kstest(array.ravel(), distribution.cdf).pvalue > UNLIKELY
    assert stats.pearsonr(*array.T).pvalue > UNLIKELY
    assert stats.pearsonr(*array.T**2).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (100, 101), (-1, 0)])
def test_rounding_never_takes_a_uniform_value_to_its_upper_end(low, high, dtype):
    x = tt.random.uniform(low, high, 10 * N, dtype=dtype)
    assert low <= x.min().item() < x.max().item() < high


def test_bounds_that_are_far_apart_do_not_overflow():
    x = tt.random.uniform(-3e38, 3e38, N).into_data().astype(float)
    assert stats.kstest(x, stats.uniform(-3e38, 6e38).cdf).pvalue > UNLIKELY


def test_tensor_parameters_that_make_no_distribution_give_nan():
    assert tt.isnan(tt.random.uniform(tt.asarray([0, 2]), 1)).tolist() == [False, True]
    assert tt.isnan(tt.random.normal(0, tt.asarray([1, -1]))).tolist() == [False, True]


def test_parameters_broadcast_and_give_each_element_a_draw_of_its_own():
    assert tt.random.normal().shape == tt.random.uniform().shape == tt.random.integers(5).shape == ()
    assert tt.random.normal(tt.zeros((2, 1)), [1, 1, 1]).shape == (2, 3)
    assert len(set(tt.random.normal(tt.zeros(50)).tolist())) == 50
    means = tt.random.uniform(tt.asarray([0, 10]), np.array([2, 30]), (N, 2)).mean(0)
    np.testing.assert_allclose(means.into_data(), [1, 20], rtol=0.02)


def test_a_distribution_without_width_gives_its_one_value():
    assert tt.random.uniform(2, 2, 2).tolist() == tt.random.normal(2, 0, 2).tolist() == [2, 2]
    assert tt.random.integers(2, 3, 2).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-3, 4, "int64"), (-128, 128, "int8"), (2**64 - 5, 2**64, "uint64"), (-(2**63), 3 - 2**63, "int64")],
)
def test_each_integer_from_low_up_to_high_is_as_likely(low, high, dtype):
    x = tt.random.integers(low, high, N, dtype=dtype)
    counts = Counter(x.tolist())
    assert (x.dtype.name, sorted(counts)) == (dtype, list(range(low, high)))
    assert stats.chisquare(list(counts.values())).pvalue > UNLIKELY


def test_a_wide_range_of_integers_has_no_modulo_bias():
    x = tt.random.integers(3 << 62, size=N, dtype=tt.uint64).into_data()
    assert stats.kstest(x / float(3 << 62), "uniform").pvalue > UNLIKELY


def test_each_permutation_is_as_likely():
    counts = Counter(map(tuple, tt.stack([tt.random.permutation(3) for _ in range(600)]).tolist()))
    assert [sorted(order) for order in counts] == [[0, 1, 2]] * 6
    assert stats.chisquare(list(counts.values())).pvalue > UNLIKELY
    assert_identical(tt.random.permutation(0), np.arange(0))


def test_a_permutation_of_a_tensor_moves_whole_lines_of_a_copy():
    array = np.arange(60).reshape(3, 20)
    x = tt.asarray(array)
    shuffled = tt.random.permutation(x, axis=1).into_data()
    assert shuffled.tolist() != array.tolist()
    assert_identical(shuffled[:, shuffled[0].argsort()], array)
    assert_identical(x, array)


@pytest.mark.parametrize(
    "call",
    [
        *("seed(-1)", "seed(2**64)", "seed(1.5)", "uniform(1, 0)", "uniform(size=-1)", "uniform(dtype='int8')"),
        *("uniform(0, float('inf'))", "uniform(0, 1e6, dtype='float16')", "uniform([0, 0], 1, 3)"),
        *("normal(0, -1)", "normal(device='cuda:7')", "integers(0)", "integers(3, 3)", "integers(1.5)"),
        *("uniform([0, float('nan')])", "normal(0, [-1.0, 1])", "normal(0, np.float32(-1))", "integers(0, [2, 3])"),
        *("integers(300, dtype='int8')", "integers(3, dtype='float32')", "permutation(-1)", "permutation(1.5)"),
    ],
)
def test_a_bad_argument_is_refused_by_the_call_under_its_name(call):
    with pytest.raises(tt.TeletensorError, match=f"^{call.partition('(')[0]}: "):
        eval(call, vars(tt.random))


@pytest.mark.parametrize(
    ("call", "message"), [("uniform((2, 3))", "size="), ("integers((2, 3))", "size="), ("integers(5, 5)", "5 and 5")]
)
def test_a_refusal_speaks_of_what_was_typed(call, message):
    with pytest.raises(tt.TeletensorError, match=message):
        eval(call, vars(tt.random))


def test_an_endpoint_can_be_drawn():
    assert set(tt.random.integers(126, 127, 99, dtype=tt.int8, endpoint=True).tolist()) == {126, 127}
