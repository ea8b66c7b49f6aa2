"""A program that reaches each dependency of the client and the server. It runs where pytest is not installed."""

import numpy as np

import teletensor as tt

with tt.connect() as session:
    small = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
    x = tt.asarray(small)
    np.testing.assert_allclose(np.asarray(tt.tanh(x @ x.T + 1)), np.tanh(small @ small.T + 1), rtol=1e-6)
    np.testing.assert_allclose(tt.erf(tt.asarray(1, dtype=tt.float64)).item(), 0.8427007929497149)
    assert "1.25" in repr(x)

    x[:, [0, 2]] += np.float32(1)
    assert x.tolist() == [[1, 0.25, 1.5], [1.75, 1, 2.25]]

    half = tt.astype(x, tt.bfloat16)
    assert half.into_data().dtype == tt.bfloat16
    assert (tt.asarray(half.into_data()) * 2).tolist() == [[2, 0.5, 3], [3.5, 2, 4.5]]
    assert tt.asarray([1.5, 1e30], dtype=tt.bfloat16)[0].item() == 1.5
    assert "2.25" in repr(half)

    for dtype in (tt.bool, tt.uint8, tt.int64, tt.uint64, tt.float16, tt.float64, tt.complex64):
        assert tt.asarray([True, False], dtype=dtype).tolist() == [1, 0]
    assert tt.asarray(np.array([-1.9, 1e9, np.nan]), dtype=tt.int8).tolist() == [-1, 127, 0]
    assert tt.asarray([2**64 - 1], dtype=tt.uint64).item() == 2**64 - 1

    large = np.arange(1 << 21, dtype=np.float32).reshape(1024, -1)
    found = tt.read({"large": tt.asarray(large.T) * 2 + 1, "sum": tt.sum(tt.arange(5))})
    np.testing.assert_array_equal(found["large"], large.T * 2 + 1)
    assert found["sum"] == 10

    try:
        x[tt.asarray([5]) + 1].into_data()
    except IndexError as error:
        print(type(error).__name__, session.stats().round_trips > 0)
