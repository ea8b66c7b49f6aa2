"""The benchmarks by name."""

import sys

import numpy as np

from tests.support.server import Server

from . import array_api, cluster, compute, fairness, files, footprint, gpu, mlp, models, protocol
from .measure import Bar, Bench, Benchmark, Point, print_row

BENCHMARKS: dict[str, Benchmark] = {
    "rpc": protocol.against_rpc,
    "latency": mlp.over_slow_links,
    "chain": protocol.compiled_chain,
    "mlp": mlp.compiled_step,
    "fused": compute.fused_expression,
    "kernels": compute.row_kernels,
    "matmul": compute.matmul,
    "array-api": array_api.against_numpy,
    "top-k": array_api.top_k_of_a_huge_table,
    "loop": footprint.update_loop,
    "million": footprint.million_ops,
    "import": footprint.import_time,
    "huge": protocol.huge_transfer,
    "load": files.large_file,
    "fairness": fairness.two_tenants,
    "cluster": cluster.two_workers,
    **models.BENCHMARKS,
    **gpu.BENCHMARKS,
}


def run(name: str, device: str, is_first: bool) -> list[Bar | Point]:
    """Print its rows, and give what the charts show of them."""
    drawn = []
    with Server(device=device) as server:
        if is_first:
            described = next(line for line in server.log.splitlines() if " device " in line).partition("INFO ")[2]
            print(f"{described}; Python {sys.version.split()[0]}, NumPy {np.__version__}\n")
            print("| work | teletensor | baseline | ratio | target |\n|---|---|---|---|---|", flush=True)
        for row in BENCHMARKS[name](Bench(server, device)):
            print_row(row)
            drawn += [row.drawn] if row.drawn else []
    return drawn
