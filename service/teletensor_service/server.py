"""One process and one event loop that serve both protocols over the same sessions."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from teletensor_proto.hostdata import keep_chunks_mapped

from .api.grpc_service import GrpcServer
from .api.http import create_app
from .engine import Engine
from .sessions import Registry

log = logging.getLogger(__name__)

GRACE_SECONDS = 1
# Longer than clients and proxies keep idle connections, so that they close first.
_KEEP_ALIVE_SECONDS = 90


class BindError(Exception):
    """An address cannot be listened on; the message says why."""


@dataclass(frozen=True)
class Settings:
    host: str
    http_port: int
    grpc_port: int
    lease_seconds: float
    keep_seconds: float
    data_dir: Path | None


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise SIGTERM again after its own shutdown, and so skip gRPC's.
        yield


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise BindError(f"cannot listen on {host}, port {port}: {cause}; check --host and {flag}") from None


def _address(listener: socket.socket, port: int | None = None) -> str:
    host, own_port = listener.getsockname()[:2]
    return f"{f'[{host}]' if ':' in host else host}:{own_port if port is None else port}"


def _tune_interpreter() -> None:
    # Decoded batches are many short-lived tuples without cycles, and collecting among them finds nothing.
    gc.freeze()
    gc.set_threshold(50_000)
    # The event loop should not wait the default 5 ms for the GIL behind a busy engine.
    sys.setswitchinterval(0.001)
    keep_chunks_mapped()


async def serve(engines: Sequence[Engine], settings: Settings, announce: Callable[[str, str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `announce` gets the HTTP and the gRPC address once both are up."""
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))

    registry = Registry(engines, settings.lease_seconds, settings.keep_seconds, settings.data_dir)
    with _listen(settings.host, settings.http_port, "--http-port") as listener:
        # gRPC does not say why a bind failed, so the port is tried here first.
        _listen(settings.host, settings.grpc_port, "--grpc-port").close()
        grpc_server = GrpcServer(registry)
        try:
            grpc_port = grpc_server.bind(_address(listener, settings.grpc_port))
        except RuntimeError:
            raise BindError(f"cannot listen on {settings.host}, port {settings.grpc_port}") from None
        config = uvicorn.Config(
            create_app(registry),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        http_server = _HttpServer(config)
        await grpc_server.start()
        http = asyncio.create_task(http_server.serve([listener]))
        http.add_done_callback(lambda _: stopping.set())
        leases = asyncio.create_task(registry.watch_leases())
        _tune_interpreter()
        announce(f"http://{_address(listener)}", f"grpc://{_address(listener, grpc_port)}")

        await stopping.wait()
        log.info("shutting down")
        leases.cancel()
        registry.close_all()
        http_server.should_exit = True
        await asyncio.gather(http, grpc_server.stop(GRACE_SECONDS))
