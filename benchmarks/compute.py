"""Large ops through the server, against local NumPy, numba and PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import teletensor as tt
from teletensor_service.backends.cpu.machine import usable_cores

from .measure import Bench, Row, compared, medians, milliseconds, warm_up

ELEMENTS = 1 << 24
SIDE = 4096


def polynomial(x: Any) -> Any:
    """Nine ops."""
    return ((((x * 0.5 + 1.5) * x - 2.5) * x + 3.5) * x - 4.5) * x


def _numba_loop() -> Callable[[np.ndarray, np.ndarray], None]:
    """Its fastest form: in float32 throughout, on all cores, into an array that exists."""
    import numba

    numba.set_num_threads(usable_cores())
    a, b, c, d, e = np.float32([0.5, 1.5, 2.5, 3.5, 4.5])

    @numba.njit(parallel=True)
    def loop(array: np.ndarray, out: np.ndarray) -> None:
        for at in numba.prange(array.size):
            x = array[at]
            out[at] = ((((x * a + b) * x - c) * x + d) * x - e) * x

    return loop


def fused_expression(bench: Bench) -> Iterator[Row]:
    array = np.random.default_rng(0).random(ELEMENTS, np.float32)
    loop, out = _numba_loop(), np.empty_like(array)
    loop(array, out)
    with tt.connect(bench.server.http_url, new=True) as session:
        x = tt.asarray(array)
        contenders = (lambda: (polynomial(x), session.sync()), lambda: polynomial(array), lambda: loop(array, out))
        warm_up(contenders[0])
        assert polynomial(x).into_data().tobytes() == polynomial(array).tobytes() == out.tobytes()
        ours, numpy, numba = medians(*contenders, rounds=21)
        assert session.stats().peak_bytes == 2 * array.nbytes
    work = "9-op polynomial on 16M float32"
    yield compared(work, "NumPy", ours, numpy, 8, bar="9-op polynomial")
    yield compared(work, "numba", ours, numba, 1 / 1.25, bar="9-op polynomial")


def row_kernels(bench: Bench) -> Iterator[Row]:
    import torch
    from torch.nn import functional

    torch.set_num_threads(usable_cores())
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((SIDE, SIDE), SIDE, SIDE)]
    (a, *affine), out = map(torch.from_numpy, arrays), torch.empty(SIDE, SIDE)
    with tt.connect(bench.server.http_url, new=True) as session:
        x, weight, bias = map(tt.asarray, arrays)
        # PyTorch faults in new memory for each result, which a server's pool spares it. With `out` it does not.
        kernels: dict[str, tuple[Callable[[], Any], ...]] = {
            "softmax": (lambda: tt.softmax(x), lambda: a.softmax(-1), lambda: torch.softmax(a, -1, out=out)),
            "layer norm": (
                lambda: tt.layer_norm(x, SIDE, weight, bias),
                lambda: functional.layer_norm(a, (SIDE,), *affine),
            ),
            "GELU": (lambda: tt.gelu(x), lambda: functional.gelu(a), lambda: functional.gelu(a, out=out)),
        }
        for name, (kernel, *peers) in kernels.items():
            warm_up(lambda kernel=kernel: (kernel(), session.sync()))
            for peer in peers:
                np.testing.assert_allclose(kernel().into_data(), peer().numpy(), rtol=1e-4, atol=1e-5)
            ours, theirs, *into = medians(lambda kernel=kernel: (kernel(), session.sync()), *peers, rounds=15)
            work = f"{name} of 4096² float32"
            yield compared(work, "PyTorch", ours, theirs, 1, bar=name)
            yield from (compared(work, "PyTorch with out=", ours, each, bar=name) for each in into)


def matmul(bench: Bench) -> Iterator[Row]:
    a, b = np.random.default_rng(0).random((2, 2048, 2048), np.float32)
    with tt.connect(bench.server.http_url, new=True) as session:
        x, y = tt.asarray(a), tt.asarray(b)
        np.testing.assert_allclose((x @ y).into_data(), a @ b, rtol=1e-4)
        ours, theirs = medians(lambda: (x @ y, session.sync()), lambda: a @ b, rounds=15)
    times = milliseconds(ours), f"NumPy {milliseconds(theirs)}"
    yield Row("2048² float32 matmul", *times, f"{ours / theirs:.2f} of the time", "1.1", ours <= 1.1 * theirs)
