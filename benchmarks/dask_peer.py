"""The peer: Dask distributed over TCP, with one worker in another process."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import distributed
import numpy as np

from .bare import Mover


@contextlib.contextmanager
def mover(array: np.ndarray) -> Iterator[Mover]:
    """Straight to the worker, past the scheduler, and without hashing the data: its fastest form."""
    dask: Any = distributed
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0, "silence_logs": logging.ERROR}
    with dask.LocalCluster(n_workers=1, **options) as cluster, dask.Client(cluster, direct_to_workers=True) as client:

        def upload() -> Any:
            return client.scatter(array, direct=True, hash=False)

        yield Mover(upload, upload().result)
