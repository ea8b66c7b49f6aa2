"""Loading a large file, against uploading the same bytes from memory."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import teletensor as tt
from tests.support.server import Server

from .measure import Bench, Row, medians

MIB = 1 << 20
TENSORS = 32
TENSOR_BYTES = 64 * MIB

# In a process of its own. Its ru_maxrss would start from that of this process, which holds the whole model.
_PEAK_OF_A_LOAD = """
import re, sys
import teletensor as tt
with tt.connect(sys.argv[1]):
    tt.load(sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


def _speed(seconds: float) -> str:
    return f"{TENSORS * TENSOR_BYTES / seconds / 1e9:.2f} GB/s"


def _over(server: Server, transport: str, path: Path, arrays: dict[str, np.ndarray]) -> Iterator[Row]:
    with tt.connect(server.url(transport), new=True):
        upload, load, on_server = medians(
            lambda: [tt.asarray(array) for array in arrays.values()],
            lambda: tt.load(path),
            lambda: tt.load(f"server:{path.name}"),
            rounds=5,
        )
    baseline = f"upload {_speed(upload)}"
    ratio = upload / load
    yield Row(f"`load` of 2 GiB, {transport}", _speed(load), baseline, f"{ratio:.2f}x the speed", "0.8x", ratio >= 0.8)
    work = f"`load` of 2 GiB from a `server:` path, {transport}"
    yield Row(work, _speed(on_server), baseline, f"{upload / on_server:.2f}x the speed")

    peak = int(subprocess.check_output([sys.executable, "-c", _PEAK_OF_A_LOAD, server.url(transport), path])) << 10
    work, share = f"the client's peak memory in that `load`, {transport}", peak / (TENSORS * TENSOR_BYTES)
    yield Row(work, f"{peak / MIB:.0f} MiB", "the file 2 GiB", f"{share:.0%} of it", "200 MiB", peak < 200 * MIB)


def large_file(bench: Bench) -> Iterator[Row]:
    """The file is in the page cache, as the arrays are in memory, so that this measures no disk."""
    rng = np.random.default_rng(0)
    arrays = {f"layer{number}": rng.random(TENSOR_BYTES // 4, np.float32) for number in range(TENSORS)}
    with tempfile.TemporaryDirectory() as folder, Server("--data-dir", folder, device=bench.device) as server:
        path = Path(folder, "model.safetensors")
        with tt.connect(server.grpc_url, new=True):
            tt.save(path, {name: tt.asarray(array) for name, array in arrays.items()})
            assert all(np.array_equal(x.into_data(), arrays[name]) for name, x in tt.load(path).items())
        for transport in ("grpc", "http"):
            yield from _over(server, transport, path, arrays)
