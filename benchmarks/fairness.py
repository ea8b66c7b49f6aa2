"""Two tenants on one device. Each load comes from a process of its own, as it would from another machine."""

import contextlib
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import teletensor as tt
from tests.support.server import Server, eventually
from tests.support.tokens import create_token

from .measure import Bench, Row, milliseconds

OP_SECONDS = 0.005
# A chain of the second would fuse into one long kernel, if the server let it.
OPS: dict[str, Callable[[tt.Tensor], tt.Tensor]] = {"matmul": lambda x: x @ x, "sin": tt.sin}


@contextlib.contextmanager
def shared_server(folder: Path, device: str) -> Iterator[tuple[Server, list[str]]]:
    tokens = [create_token(folder / "tokens", name) for name in ("first", "second")]
    with Server("--token-file", str(folder / "tokens"), device=device) as server:
        yield server, tokens


def _matrix(side: int) -> tt.Tensor:
    return tt.full((side, side), 1 / side)


def _sized(session: tt.Session, op: str) -> tuple[int, float]:
    """The side of a matrix on which the op takes about OP_SECONDS, and what it does take."""
    side, seconds = 128, 0.0
    while seconds < OP_SECONDS:
        side = side * 9 // 8
        x, times = _matrix(side), []
        for _ in range(5):
            session.sync()
            started = time.perf_counter()
            result = OPS[op](x)
            session.sync()
            times.append(time.perf_counter() - started)
            del result
        seconds = min(times)
    return side, seconds


def _saturate(url: str, token: str, op: str, side: int, sessions: int) -> None:
    matrices = []
    for _ in range(sessions):
        tt.connect(url, token=token, new=True)
        matrices.append(_matrix(side))
    while True:
        matrices = [OPS[op](x) for x in matrices]


def _count(server: Server, token: str, op: str) -> int:
    return sum(row["count"] for row in server.get("/v1/status", token).json()["ops"] if row["op"] == op)


@contextlib.contextmanager
def _saturating(server: Server, token: str, op: str, side: int, sessions: int = 1) -> Iterator[None]:
    before, arguments = _count(server, token, op), (server.grpc_url, token, op, side, sessions)
    process: Any = multiprocessing.get_context("spawn").Process(target=_saturate, args=arguments)
    process.start()
    try:
        eventually(lambda: _count(server, token, op) > before + 20, 60)
        yield
    finally:
        process.kill()
        process.join()


def share_of_the_first(server: Server, tokens: list[str], seconds: float) -> float:
    """Of the products that are computed, where the second tenant has four sessions to the first's one."""
    with _saturating(server, tokens[0], "matmul", 512), _saturating(server, tokens[1], "matmul", 512, 4):
        before = [_count(server, token, "matmul") for token in tokens]
        time.sleep(seconds)
        first, second = (_count(server, token, "matmul") - start for token, start in zip(tokens, before, strict=True))
    return first / (first + second)


class ReadTimes(NamedTuple):
    op_seconds: float
    idle_p99: float
    busy_p99: float


def read_times(server: Server, tokens: list[str], op: str, seconds: float) -> ReadTimes:
    def p99(seconds: float) -> float:
        times, until = [], time.monotonic() + seconds
        while time.monotonic() < until:
            started = time.perf_counter()
            small.into_data()
            times.append(time.perf_counter() - started)
            time.sleep(0.003)
        return float(np.percentile(times, 99))

    with tt.connect(server.grpc_url, token=tokens[0]) as session:
        (side, op_seconds), small = _sized(session, op), tt.ones(16)
        idle = p99(seconds / 4)
        with _saturating(server, tokens[1], op, side):
            return ReadTimes(op_seconds, idle, p99(seconds))


def two_tenants(bench: Bench) -> Iterator[Row]:
    for op in OPS:
        with tempfile.TemporaryDirectory() as folder, shared_server(Path(folder), bench.device) as (server, tokens):
            op_seconds, idle, busy = read_times(server, tokens, op, 10)
        work = f"p99 of small reads, while another tenant queues {op} ops of {milliseconds(op_seconds)}"
        ratio = f"{busy / op_seconds:.1f} such ops"
        yield Row(work, milliseconds(busy), f"alone {milliseconds(idle)}", ratio, "25 ms", busy < 0.025)
    with tempfile.TemporaryDirectory() as folder, shared_server(Path(folder), bench.device) as (server, tokens):
        share = share_of_the_first(server, tokens, 10)
    shares = f"{share:.1%} with one session", f"{1 - share:.1%} with four"
    yield Row(
        "products of two equal tenants", *shares, f"{share / (1 - share):.2f}", "50% ± 10%", abs(share - 0.5) < 0.1
    )
