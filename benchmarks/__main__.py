"""Run the benchmarks, and print a Markdown table."""

import argparse
import os
import shutil
import subprocess
import sys

import numpy as np

from tests.support.server import Server

from . import array_api, compute, fairness, files, footprint, models, protocol
from .measure import Bench, Benchmark, print_row

BENCHMARKS: dict[str, Benchmark] = {
    "rpc": protocol.against_rpc,
    "fused": compute.fused_expression,
    "matmul": compute.matmul,
    "array-api": array_api.against_numpy,
    "top-k": array_api.top_k_of_a_huge_table,
    "loop": footprint.update_loop,
    "million": footprint.million_ops,
    "import": footprint.import_time,
    "huge": protocol.huge_transfer,
    "load": files.large_file,
    "fairness": fairness.two_tenants,
    **models.BENCHMARKS,
}
_ISOLATED = "BENCHMARK_IS_ISOLATED"


def _move_to_own_network() -> None:
    """PyTorch RPC listens on every interface without authentication, so it gets a network with only loopback."""
    enter = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    enter += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*enter, "true"], capture_output=True).returncode:
        sys.exit("the rpc benchmark needs `unshare` and `ip` to make a private network; name the others to run them")
    environment = os.environ | {_ISOLATED: "1", "HF_HUB_OFFLINE": "1"}
    os.execvpe("unshare", [*enter, sys.executable, "-m", "benchmarks", *sys.argv[1:]], environment)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; by default all")
    arguments = parser.parse_args()
    names = arguments.names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if models.BENCHMARKS.keys() & set(names):
        try:
            models.download()
        except OSError as error:
            print(f"NOT RUN, for lack of the models: {', '.join(models.BENCHMARKS)} ({error})", file=sys.stderr)
            names = [name for name in names if name not in models.BENCHMARKS]
    if "rpc" in names and _ISOLATED not in os.environ:
        _move_to_own_network()

    with Server(device=arguments.device) as server:
        device = next(line for line in server.log.splitlines() if " device " in line).partition("INFO ")[2]
        print(f"{device}; Python {sys.version.split()[0]}, NumPy {np.__version__}\n")
        print("| work | teletensor | baseline | ratio | target |\n|---|---|---|---|---|")
        for name in names:
            for row in BENCHMARKS[name](Bench(server, arguments.device)):
                print_row(row)


if __name__ == "__main__":
    main()
