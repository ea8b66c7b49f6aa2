"""Sorting, scans, reductions, factorizations and transforms against local NumPy; and a tensor beyond 2³¹ elements."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import teletensor as tt
from tests.support.server import Server

from .measure import Bench, Row, medians, milliseconds

SQUARE = (4096, 4096)
# Each is a call on `xp`, the shape of `x`, and its dtype.
CALLS = [
    ("xp.sort(x)", (1 << 24,), "float32"),
    ("xp.sort(x, axis=0)", SQUARE, "float32"),
    ("xp.sort(x, axis=1)", SQUARE, "float32"),
    ("xp.cumulative_sum(x)", (1 << 24,), "float32"),
    ("xp.cumulative_sum(x, axis=0)", SQUARE, "float32"),
    ("xp.cumulative_sum(x, axis=1)", SQUARE, "float32"),
    *(
        (f"xp.{name}(x, axis={axis})", (400, 400, 400), "float32")
        for name in ("sum", "max", "argmax", "var")
        for axis in (None, 0, 1, 2)
    ),
    ("xp.linalg.svd(x)[1]", (1024, 1024), "float64"),
    ("xp.linalg.solve(x, x[:, :64] + 1)", (3072, 3072), "float64"),
    ("xp.fft.fft(x)", (1 << 23,), "complex128"),
    ("xp.fft.fft(x)", SQUARE, "complex64"),
]


def _compared(session: tt.Session, call: str, shape: tuple[int, ...], dtype: str) -> Row:
    array = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    x = tt.asarray(array)
    function: Callable[[Any, Any], Any] = eval(f"lambda xp, x: {call}")
    expected = function(np, array)
    tt.testing.assert_close(function(tt, x), expected, atol=1e-3 * float(np.abs(expected).max()))
    ours, theirs = medians(lambda: (function(tt, x), session.sync()), lambda: function(np, array))
    work = f"`{call.replace('xp.', '')}`, {'×'.join(map(str, shape))} {dtype}"  # noqa: RUF001
    ratio = f"{ours / theirs:.2f} of the time"
    return Row(work, milliseconds(ours), f"NumPy {milliseconds(theirs)}", ratio, "1.1", ours <= 1.1 * theirs)


def against_numpy(bench: Bench) -> Iterator[Row]:
    with tt.connect(bench.server.grpc_url, new=True) as session:
        for call in CALLS:
            yield _compared(session, *call)


def top_k_of_a_huge_table(bench: Bench) -> Iterator[Row]:
    rows, width = (1 << 21) + 4096, 1024
    nbytes, spare = 2 * rows * width, 64 << 20
    best = [rows - 1, 5, 1 << 21, 1 << 20]
    with (
        Server("--memory-limit", str(nbytes + spare), device=bench.device) as server,
        tt.connect(server.grpc_url, new=True) as session,
    ):
        table = tt.full((rows, width), 1 / width, dtype=tt.float16)
        for rank, row in enumerate(best):
            table[row, -1] = 50 - 10 * rank
        session.sync()
        started = time.perf_counter()
        values, indices = tt.read(tt.topk(table @ tt.ones(width, dtype=tt.float16), len(best)))
        seconds = time.perf_counter() - started
        extra = session.stats().peak_bytes - nbytes
    right = indices.tolist() == best and values.tolist() == [51, 41, 31, 21]
    yield Row(
        "top-k of `E @ q`, float16 `E` of over 2³¹ elements",
        f"{'right' if right else 'WRONG'}, in {seconds:.1f} s, with {extra >> 20} MiB more",
        f"`E` {nbytes >> 20} MiB",
        f"{1 + extra / nbytes:.3f} of its memory",
        "no float32 copy",
        right and extra <= spare,
    )
