"""How much of the machine this process may use, which in a container is less than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders() -> Iterator[Path]:
    """This process's cgroup (version 2) and those above it, any of which may set a limit."""
    own = next((line.removeprefix("0::/") for line in _fields(OWN_CGROUPS) if line.startswith("0::/")), "")
    yield from (CGROUP_ROOT / folder for folder in (Path(own), *Path(own).parents))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_fields(folder / "cpu.max") for folder in _cgroup_folders()]
    quotas.append([*_fields(CGROUP_ROOT / "cpu/cpu.cfs_quota_us"), *_fields(CGROUP_ROOT / "cpu/cpu.cfs_period_us")])
    shares = [math.ceil(int(quota[0]) / int(quota[1])) for quota in quotas if quota and quota[0].isdigit()]
    return min([cores, *shares])


def usable_memory() -> int:
    files = [folder / "memory.max" for folder in _cgroup_folders()]
    files.append(CGROUP_ROOT / "memory/memory.limit_in_bytes")
    limits = [int(field) for path in files for field in _fields(path) if field.isdigit()]
    return min([int(psutil.virtual_memory().total), *limits])
