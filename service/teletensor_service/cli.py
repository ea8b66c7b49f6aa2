"""The `teletensor` command."""

import asyncio
import json
import logging
import math
import os
import re
import sys
import threading
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from teletensor_proto.errors import format_bytes

from .backends import Backend, DeviceError, open_backends
from .engine import Engine
from .server import GRACE_SECONDS, BindError, Settings, serve

log = logging.getLogger("teletensor_service")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)(b?)|b)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """8GiB and 8G are powers of 1024, as in Docker; 8GB is a power of 1000."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 8GiB, 512MiB or 1.5GB")
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    size = int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
    if size < 1024:
        raise typer.BadParameter(f"{text!r} is only {size} bytes; give a unit, as in 8GiB")
    return size


def _finite(seconds: float) -> float:
    if not math.isfinite(seconds):
        raise typer.BadParameter(f"{seconds} is not a number of seconds")
    return seconds


def _folder(text: str) -> Path:
    if os.open not in os.supports_dir_fd:
        raise typer.BadParameter("this system cannot keep paths inside a folder")
    # An empty one, as from a variable that is not set, would be the working directory.
    if not text or not Path(text).is_dir():
        raise typer.BadParameter(f"{text!r} is not a folder")
    return Path(text)


def _share_of_memory(backend: Backend, backends: list[Backend]) -> int:
    """CPU devices all draw on the one memory of the machine."""
    on_cpu = [each for each in backends if each.device.partition(":")[0] == "cpu"]
    return backend.default_memory_limit() // (len(on_cpu) if backend in on_cpu else 1)


def _exit_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however the parent ends."""
    while os.read(0, 1):
        pass
    os._exit(0)


@app.callback()
def main() -> None:
    """A tensor compute service."""


@app.command("serve")
def serve_command(
    host: Annotated[str, typer.Option(envvar="TELETENSOR_HOST", help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[
        int, typer.Option(envvar="TELETENSOR_HTTP_PORT", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    grpc_port: Annotated[
        int, typer.Option(envvar="TELETENSOR_GRPC_PORT", min=0, max=65535, help="0 takes any free port.")
    ] = 50051,
    device: Annotated[
        str,
        typer.Option(
            envvar="TELETENSOR_DEVICE",
            help="cpu, cuda:N, a list such as cuda:0,cpu, or auto for a GPU if there is one.",
        ),
    ] = "auto",
    memory_limit: Annotated[
        int | None,
        typer.Option(
            envvar="TELETENSOR_MEMORY_LIMIT",
            parser=parse_size,
            metavar="SIZE",
            help="For each device, such as 8GiB. By default most of what the device or cgroup allows.",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(envvar="TELETENSOR_THREADS", min=1, help="For CPU kernels. By default what the cgroup allows."),
    ] = None,
    lease_seconds: Annotated[
        float,
        typer.Option(
            envvar="TELETENSOR_LEASE_SECONDS",
            min=0.1,
            callback=_finite,
            help="After this much silence a session's memory may be taken.",
        ),
    ] = 60,
    keep_seconds: Annotated[
        float,
        typer.Option(
            envvar="TELETENSOR_KEEP_SECONDS",
            min=0.1,
            callback=_finite,
            help="After this much silence a session is ended.",
        ),
    ] = 4 * 3600,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="TELETENSOR_DATA_DIR",
            parser=_folder,
            metavar="FOLDER",
            help="Where clients may load and save files, by server: paths. By default nowhere.",
        ),
    ] = None,
    embedded: Annotated[bool, typer.Option("--embedded", hidden=True)] = False,
) -> None:
    """Serve tensors over HTTP and gRPC."""
    logging.basicConfig(format="%(asctime)s teletensor %(levelname)s %(message)s")
    log.setLevel(logging.WARNING if embedded else logging.INFO)

    def announce(http: str, grpc: str) -> None:
        log.info("listening on %s and %s", http, grpc)
        if embedded:
            print(json.dumps({"http": http, "grpc": grpc}), flush=True)

    def fail(error: Exception) -> NoReturn:
        if embedded:
            print(json.dumps({"error": str(error)}), flush=True)
        else:
            print(f"teletensor: {error}", file=sys.stderr)
        raise typer.Exit(1)

    if embedded:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        backends = open_backends(device, threads)
    except DeviceError as error:
        fail(error)
    engines = [Engine(backend, memory_limit or _share_of_memory(backend, backends)) for backend in backends]
    for backend, engine in zip(backends, engines, strict=True):
        log.info(
            "device %s (%s), memory limit %s", backend.device, backend.description, format_bytes(engine.memory_limit)
        )

    new_loop = asyncio.new_event_loop
    if sys.platform != "win32":
        import uvloop

        new_loop = uvloop.new_event_loop
    with asyncio.Runner(loop_factory=new_loop) as runner:
        try:
            settings = Settings(host, http_port, grpc_port, lease_seconds, keep_seconds, data_dir)
            runner.run(serve(engines, settings, announce))
        except BindError as error:
            fail(error)
        if not all(engine.stop(GRACE_SECONDS) for engine in engines):
            # Nothing can interrupt a kernel, and the interpreter cannot shut down safely beneath one.
            logging.shutdown()
            os._exit(0)
