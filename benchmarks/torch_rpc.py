"""The peer: PyTorch RPC over TCP, with its worker in another process."""

import contextlib
import multiprocessing
import os
import socket
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch.distributed import rpc

_WORKER = "worker"


def _join(name: str, rank: int, port: int) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", module="torch")
    # Left alone it would use shared memory, which no client on another machine has.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _work(port: int) -> None:
    _join(_WORKER, 1, port)
    rpc.shutdown()


@contextlib.contextmanager
def running() -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    worker = multiprocessing.get_context("spawn").Process(target=_work, args=(port,), daemon=True)
    worker.start()
    _join("client", 0, port)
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
    held = rpc.remote(_WORKER, _keep, (torch.from_numpy(array),))
    held._get_future().wait()
    return held


def chain(held: rpc.RRef, ops: int) -> torch.Tensor:
    for _ in range(ops):
        held = rpc.remote(_WORKER, _add_one, (held,))
    return held.to_here()


def op_and_read(held: rpc.RRef) -> torch.Tensor:
    """One call that returns the result: its fastest form, quicker than `remote` and `to_here`."""
    return rpc.rpc_sync(_WORKER, _add_one, (held,))
