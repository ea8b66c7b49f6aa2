"""Memory over long programs, and the cost of importing the client."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil

import teletensor as tt
from tests.support.server import Server

from .measure import Bench, Row, medians, milliseconds
from .protocol import chain

MIB = 1 << 20


def _watched(work: Callable[[], object], *processes: psutil.Process) -> tuple[float, list[int]]:
    """The seconds that the work takes, and each process's peak resident bytes meanwhile."""
    peaks, done = [process.memory_info().rss for process in processes], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            peaks[:] = [max(peak, process.memory_info().rss) for peak, process in zip(peaks, processes, strict=True)]

    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    done.set()
    watcher.join()
    return seconds, peaks


def update_loop(bench: Bench) -> Iterator[Row]:
    buffer_bytes = 64 * MIB
    # A server of its own, whose resident memory has no pooled buffers in it.
    with Server(device=bench.device) as server, tt.connect(server.grpc_url, new=True) as session:

        def loop() -> None:
            x = tt.zeros(buffer_bytes // 4)
            for _ in range(1000):
                x = x * 1.01 + 1
            x[0].item()

        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        _, (peak,) = _watched(loop, process)
        buffers = session.stats().peak_bytes / buffer_bytes
    measured = f"peak {buffers * 64:.0f} MiB of tensors; the process grew by {(peak - before) / MIB:.0f} MiB"
    work = "`x = x * 1.01 + 1` 1,000 times on 64 MiB"
    yield Row(work, measured, "one buffer 64 MiB", f"{buffers:.1f} buffers", "2", buffers <= 2)


def million_ops(bench: Bench) -> Iterator[Row]:
    processes = psutil.Process(), psutil.Process(bench.server.process.pid)
    with tt.connect(bench.server.grpc_url, new=True):
        x = tt.asarray(np.zeros(16, np.float32))
        chain(x, 10_000)
        short, short_peaks = _watched(lambda: chain(x, 100_000), *processes)
        long, long_peaks = _watched(lambda: chain(x, 1_000_000), *processes)
    client, server = ((after - before) / MIB for before, after in zip(short_peaks, long_peaks, strict=True))
    ratio = long / short / 10
    yield Row(
        "a million queued ops",
        f"{long:.1f} µs an op; client {client:+.1f} MiB, server {server:+.1f} MiB",
        f"100,000 ops {short * 10:.1f} µs an op",
        f"{ratio:.2f} of the time",
        "flat",
        ratio <= 1.15 and max(client, server) < 8,
    )


def import_time(bench: Bench) -> Iterator[Row]:
    def importing(module: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True, env=environment)

    # The warm-up leaves bytecode for both, as pip does when it installs a package.
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        ours, theirs = medians(importing("teletensor"), importing("numpy"))
    times = milliseconds(ours), f"NumPy {milliseconds(theirs)}"
    yield Row("`import teletensor`", *times, f"{ours - theirs:.2f} s more", "0.25 s", ours - theirs <= 0.25)
