"""A Ray cluster of two nodes, each with a worker of one thread."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import psutil

import teletensor as tt
from tests.support.cluster import Cluster
from tests.support.server import Server

from .measure import Bench, Row, compared, medians, microseconds
from .protocol import CHAIN_OPS, READS, chain

# Sides, and the products that each worker does in a round.
_MATRICES = {2048: 6, 1024: 24}
_MOVED_BYTES = 256 << 20


def _matmul_work(side: int, products: int) -> Row:
    matrix = np.linalg.qr(np.random.default_rng(0).standard_normal((side, side)))[0].astype(np.float32)
    copies = [tt.asarray(matrix, device=device) for device in tt.devices()]

    def power(matrices: list[tt.Tensor]) -> list[float]:
        """Each worker does the same work."""
        results = matrices
        for _ in range(products):
            results = [result @ each for result, each in zip(results, matrices, strict=True)]
        return [float(each) for each in tt.read([result[0, 0] for result in results])]

    np.testing.assert_allclose(power(copies), np.linalg.matrix_power(matrix, products + 1)[0, 0], atol=1e-4)
    both, one = medians(lambda: power(copies), lambda: power(copies[:1]), rounds=15)
    rates = [
        f"{count * products * 2 * side**3 / seconds / 1e9:.0f} GFLOP/s" for count, seconds in ((2, both), (1, one))
    ]
    ratio = 2 * one / both
    return Row(
        f"{side}² matmul on two workers", rates[0], f"one {rates[1]}", f"{ratio:.2f}x the work", "1.7x", ratio >= 1.7
    )


def two_workers(bench: Bench) -> Iterator[Row]:
    with Cluster(1, 1) as cluster, cluster.gateway() as gateway:
        with tt.connect(gateway.http_url, new=True):
            yield from itertools.starmap(_matmul_work, _MATRICES.items())
        with tt.connect(bench.server.http_url, new=True):
            alone = tt.zeros(16)
            with tt.connect(gateway.http_url, new=True) as session:
                remote = tt.zeros(16)
                assert chain(remote, CHAIN_OPS).tolist() == chain(alone, CHAIN_OPS).tolist()
                times = medians(*(functools.partial(chain, x, CHAIN_OPS) for x in (remote, alone)), rounds=25)
                yield compared("1,000 dependent ops on Ray", "one server", *times, 0.5, _rate)

                def reads(x: tt.Tensor) -> object:
                    return [(x + 1).into_data() for _ in range(READS)]

                times = medians(lambda: reads(remote), lambda: reads(alone))
                yield compared("one op and a read on Ray", "one server", *times, show=lambda t: microseconds(t / READS))

                per_op = _processor_seconds(gateway, lambda: chain(remote, 200 * CHAIN_OPS)) / (200 * CHAIN_OPS)
                per_read = _processor_seconds(gateway, lambda: [reads(remote) for _ in range(5)]) / (5 * READS)
                yield Row("the gateway's processor time for an op in a chain", f"{per_op * 1e6:.1f} µs", "", "")
                yield Row("the gateway's processor time for one op and a read", microseconds(per_read), "", "")

                large = tt.ones(_MOVED_BYTES, dtype=tt.uint8, device="cpu:0")
                session.sync()
                moves = (lambda: large.to("cpu:1")[0].item()), large.into_data
                yield compared(
                    "256 MiB from worker to worker", "to the client", *medians(*moves, rounds=5), show=_speed
                )


def _processor_seconds(server: Server, work: Callable[[], object]) -> float:
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    work()
    return float(sum(process.cpu_times()[:2]) - before)


def _rate(seconds: float) -> str:
    return f"{CHAIN_OPS / seconds:,.0f} ops/s"


def _speed(seconds: float) -> str:
    return f"{_MOVED_BYTES / seconds / 1e9:.2f} GB/s"
