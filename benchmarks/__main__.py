"""Run the benchmarks, print a Markdown table, and on a CPU draw their figures into docs/charts."""

import argparse
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import catalog, charts, models
from .catalog import BENCHMARKS

_WITH_OPEN_PORTS = {"rpc", "latency", "cluster"}
_ISOLATED = "BENCHMARK_IS_ISOLATED"


def _move_to_own_network() -> None:
    enter = ["sh", str(Path(__file__).parents[1] / "scripts/isolated.sh")]
    if subprocess.run([*enter, "true"], capture_output=True).returncode:
        sys.exit(f"{', '.join(sorted(_WITH_OPEN_PORTS))} need `unshare` and `ip` to isolate them; name the others")
    environment = os.environ | {_ISOLATED: "1", "HF_HUB_OFFLINE": "1"}
    os.execvpe("sh", [*enter, sys.executable, "-m", "benchmarks", *sys.argv[1:]], environment)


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
    if _WITH_OPEN_PORTS & set(names) and _ISOLATED not in os.environ:
        _move_to_own_network()

    for name in names:
        # In a process of its own, since the threads that one peer leaves behind can slow the next severalfold.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            drawn = fresh.submit(catalog.run, name, arguments.device, name == names[0]).result()
        if drawn and arguments.device == "cpu":
            charts.update(name, drawn, list(BENCHMARKS))


if __name__ == "__main__":
    main()
