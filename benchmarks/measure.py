"""Timing and reporting."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.server import Server

# BLAS threads spin for a moment after a call, and would take a core from whatever is timed next.
_SETTLE_SECONDS = 0.15


class Row(NamedTuple):
    work: str
    ours: str
    baseline: str
    ratio: str
    target: str = ""
    met: bool | None = None


@dataclass
class Bench:
    server: Server
    device: str


Benchmark = Callable[[Bench], Iterator[Row]]


def medians(*contenders: Callable[[], object], rounds: int = 9) -> list[float]:
    """Median seconds of each. They take turns, so that a slow spell of the machine hits all alike."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, own in zip(contenders, times, strict=True):
            time.sleep(_SETTLE_SECONDS)
            started = time.perf_counter()
            result = contender()
            own.append(time.perf_counter() - started)
            del result  # freeing it is not part of the work
    return [statistics.median(own[1:]) for own in times]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"


def print_row(row: Row) -> None:
    verdict = {None: "", True: " (met)", False: " (MISSED)"}[row.met]
    print(f"| {row.work} | {row.ours} | {row.baseline} | {row.ratio} | {row.target}{verdict} |", flush=True)
