"""Small ops and bulk transfers, against PyTorch RPC."""

from collections.abc import Callable, Iterator

import numpy as np

import teletensor as tt

from .measure import Bench, Row, medians

CHAIN_OPS = 1000
READS = 200
TRANSFER_BYTES = 64 << 20


def chain(x: tt.Tensor, ops: int) -> np.ndarray:
    for _ in range(ops):
        x = x + 1
    return x.into_data()


def _repeated(function: Callable[[], object]) -> Callable[[], object]:
    return lambda: [function() for _ in range(READS)]


def _over(bench: Bench, transport: str) -> Iterator[Row]:
    from . import torch_rpc

    def row(work: str, ours: str, theirs: str, ratio: str, target: str, met: bool) -> Row:
        """The targets are for gRPC, the default transport."""
        return Row(
            f"{work}, {transport}", ours, f"RPC {theirs}", ratio, *((target, met) if transport == "grpc" else ())
        )

    small = np.zeros(16, np.float32)
    x, held = tt.asarray(small), torch_rpc.upload(small)
    assert chain(x, CHAIN_OPS).tolist() == torch_rpc.chain(held, CHAIN_OPS).tolist()
    ours, theirs = medians(lambda: chain(x, CHAIN_OPS), lambda: torch_rpc.chain(held, CHAIN_OPS), rounds=15)
    rates = (f"{CHAIN_OPS / seconds:,.0f} ops/s" for seconds in (ours, theirs))
    yield row("1,000 dependent ops and a read", *rates, f"{theirs / ours:.1f}x the rate", "25x", theirs >= 25 * ours)

    ours, theirs = medians(_repeated(lambda: (x + 1).into_data()), _repeated(lambda: torch_rpc.op_and_read(held)))
    times = (f"{seconds / READS * 1e6:.0f} µs" for seconds in (ours, theirs))
    yield row("one op and a read", *times, f"{ours / theirs:.2f} of the time", "0.7", ours <= 0.7 * theirs)

    large = np.random.default_rng(0).random(TRANSFER_BYTES // 4, np.float32)
    stored, held = tt.asarray(large), torch_rpc.upload(large)
    assert np.array_equal(stored.into_data(), large)
    for work, contenders in {
        "upload": (lambda: tt.asarray(large), lambda: torch_rpc.upload(large)),
        "download": (stored.into_data, held.to_here),
    }.items():
        ours, theirs = medians(*contenders, rounds=15)
        speeds = (f"{TRANSFER_BYTES / seconds / 1e9:.2f} GB/s" for seconds in (ours, theirs))
        yield row(f"{work} of 64 MiB", *speeds, f"{theirs / ours:.2f}x the speed", "1x", ours <= theirs)


def against_rpc(bench: Bench) -> Iterator[Row]:
    from . import torch_rpc

    with torch_rpc.running():
        for transport in ("grpc", "http"):
            with tt.connect(bench.server.url(transport), new=True):
                yield from _over(bench, transport)


def huge_transfer(bench: Bench) -> Iterator[Row]:
    """Larger than a protobuf message, a msgpack value or a 32-bit offset can be."""
    huge = np.arange(5 << 26, dtype=np.int64)
    for transport in ("grpc", "http"):
        with tt.connect(bench.server.url(transport), new=True):
            assert np.array_equal(tt.asarray(huge).into_data(), huge)
            part = huge[: TRANSFER_BYTES // 8]
            times = medians(*(lambda a=array: tt.asarray(a).into_data() for array in (huge, part)), rounds=1)
        ours, usual = (2 * array.nbytes / seconds / 1e9 for array, seconds in zip((huge, part), times, strict=True))
        work = f"2.5 GiB up and back, unchanged, {transport}"
        yield Row(work, f"{ours:.2f} GB/s", f"64 MiB {usual:.2f} GB/s", f"{ours / usual:.2f}x the speed")
