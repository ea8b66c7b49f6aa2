"""The peer: PyTorch RPC over TCP, with its worker in another process."""

import contextlib
import multiprocessing
import os
import socket
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import torch
from torch.distributed import rpc

from tests.support.server import eventually

WORKER = "worker"


def _join(name: str, rank: int, port: int, threads: int) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", module="torch")
    # Left alone it would use shared memory, which no client on another machine has.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", num_worker_threads=threads, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _work(port: int, threads: int) -> None:
    _join(WORKER, 0, port, threads)
    rpc.shutdown()


@contextlib.contextmanager
def running(route: Callable[[int], int] = lambda port: port, threads: int = 16) -> Iterator[None]:
    """`route` gives the port by which to reach one of the worker's. With one thread, calls run in order."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    worker = multiprocessing.get_context("spawn").Process(target=_work, args=(port, threads), daemon=True)
    worker.start()
    eventually(lambda: any(each.laddr.port == port for each in psutil.Process(worker.pid).net_connections()), 120)
    _join("client", 1, route(port), threads)
    try:
        yield
    finally:
        rpc.shutdown()
        worker.join()


def _keep(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _add_one(held: rpc.RRef) -> torch.Tensor:
    return held.local_value() + 1


def upload(array: np.ndarray) -> rpc.RRef:
    held = rpc.remote(WORKER, _keep, (torch.from_numpy(array),))
    held._get_future().wait()
    return held


def chain(held: rpc.RRef, ops: int) -> torch.Tensor:
    for _ in range(ops):
        held = rpc.remote(WORKER, _add_one, (held,))
    return held.to_here()


def op_and_read(held: rpc.RRef) -> torch.Tensor:
    """One call that returns the result: its fastest form, quicker than `remote` and `to_here`."""
    return rpc.rpc_sync(WORKER, _add_one, (held,))
