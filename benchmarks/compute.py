"""Large ops through the server, against local NumPy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import teletensor as tt

from .measure import Bench, Row, medians, milliseconds

ELEMENTS = 1 << 24


def polynomial(x: Any) -> Any:
    """Nine ops."""
    return ((((x * 0.5 + 1.5) * x - 2.5) * x + 3.5) * x - 4.5) * x


def fused_expression(bench: Bench) -> Iterator[Row]:
    array = np.random.default_rng(0).random(ELEMENTS, np.float32)
    with tt.connect(bench.server.grpc_url, new=True) as session:
        x = tt.asarray(array)
        identical = polynomial(x).into_data().tobytes() == polynomial(array).tobytes()
        ours, theirs = medians(lambda: (polynomial(x), session.sync()), lambda: polynomial(array), rounds=15)
        buffers = session.stats().peak_bytes / array.nbytes - 1
    yield Row(
        "9-op expression on 16M float32",
        f"{milliseconds(ours)}, {buffers:g} new buffer, {'the same' if identical else 'DIFFERENT'} bits",
        f"NumPy {milliseconds(theirs)}",
        f"{theirs / ours:.1f}x as fast",
        "3x",
        theirs >= 3 * ours and identical and buffers == 1,
    )


def matmul(bench: Bench) -> Iterator[Row]:
    a, b = np.random.default_rng(0).random((2, 2048, 2048), np.float32)
    with tt.connect(bench.server.grpc_url, new=True) as session:
        x, y = tt.asarray(a), tt.asarray(b)
        np.testing.assert_allclose((x @ y).into_data(), a @ b, rtol=1e-4)
        ours, theirs = medians(lambda: (x @ y, session.sync()), lambda: a @ b, rounds=15)
    times = milliseconds(ours), f"NumPy {milliseconds(theirs)}"
    yield Row("2048² float32 matmul", *times, f"{ours / theirs:.2f} of the time", "1.1", ours <= 1.1 * theirs)
