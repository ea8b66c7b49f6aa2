"""`teletensor.v1.TensorService`, with reflection and the standard health service."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from teletensor_proto import dtypes, errors, grpc_codec, wire
from teletensor_proto.errors import MalformedError, TeletensorError, TooLargeError
from teletensor_proto.hostdata import bytes_of
from teletensor_proto.v1 import tensor_service_pb2 as pb

from ..sessions import Registry
from . import grpc_values
from .calls import Descriptor, TensorCalls

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

MAX_MESSAGE_BYTES = 64 << 20
# An element takes up to 16 bytes in `Values`, whatever its dtype.
_MAX_READ_ELEMENTS = MAX_MESSAGE_BYTES // 16

_STATUS: dict[type[TeletensorError], grpc.StatusCode] = {
    errors.OutOfRangeError: grpc.StatusCode.OUT_OF_RANGE,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.TooLargeError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.OutOfMemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.VersionError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.SessionEndedError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.ServerRestartedError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.InternalError: grpc.StatusCode.INTERNAL,
}


@contextlib.asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except TeletensorError as error:
        status = _STATUS.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
        # A status travels as metadata, which clients cap at a few kilobytes.
        await context.abort(status, str(error)[:1000], ((grpc_codec.CODE_TRAILER, error.code),))


def _session_id(context: Context) -> str | None:
    metadata: Any = context.invocation_metadata() or ()
    return next((value for key, value in metadata if key == wire.SESSION_HEADER), None)


def _tensor(descriptor: Descriptor) -> pb.Tensor:
    return pb.Tensor(**descriptor._asdict())


def _unary(request_type: type[Message], method: Callable[[Any, Context], Awaitable[Message]]) -> Any:
    # Parsing here, and not in gRPC, makes bad bytes the caller's error instead of an internal one.
    async def handle(data: bytes, context: Context) -> bytes:
        async with _errors_as_status(context):
            try:
                request = request_type.FromString(data)
            except DecodeError as error:
                raise MalformedError(f"not a valid {request_type.__name__}: {error}") from None
            response = await method(request, context)
        return response.SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


class _TensorService:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._calls = TensorCalls(registry)

    def handlers(self) -> dict[str, Any]:
        return {
            "Create": _unary(pb.CreateRequest, self._create),
            "Op": _unary(pb.OpRequest, self._op),
            "Read": _unary(pb.ReadRequest, self._read),
            "Free": _unary(pb.FreeRequest, self._free),
            "OpenSession": _unary(pb.OpenSessionRequest, self._open_session),
            "RenewSession": _unary(pb.SessionRequest, self._renew_session),
            "CloseSession": _unary(pb.SessionRequest, self._close_session),
            "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
        }

    async def _create(self, request: pb.CreateRequest, context: Context) -> pb.Tensor:
        session = self._calls.session(_session_id(context))
        values = await asyncio.to_thread(grpc_values.tensor_from, request)
        ttl_seconds = request.ttl_seconds if request.HasField("ttl_seconds") else None
        return _tensor(await self._calls.create_from(session, values, request.device, ttl_seconds))

    async def _op(self, request: pb.OpRequest, context: Context) -> pb.OpResponse:
        args = list(map(grpc_values.argument_from, request.args))
        kwargs = grpc_values.kwargs_from(request.kwargs)
        ttl_seconds = request.ttl_seconds if request.HasField("ttl_seconds") else None
        outputs = await self._calls.op(_session_id(context), request.op, args, kwargs, ttl_seconds)
        return pb.OpResponse(outputs=map(_tensor, outputs))

    async def _read(self, request: pb.ReadRequest, context: Context) -> pb.ReadResponse:
        async with self._calls.snapshot(request.id) as (session, tensor_id, spec):
            elements = range(spec.size)[request.start :][: request.count if request.HasField("count") else None]
            most = MAX_MESSAGE_BYTES // spec.dtype.itemsize if request.raw else _MAX_READ_ELEMENTS
            if len(elements) > most:
                raise TooLargeError(f"one Read returns at most {most} elements; page with start and count")
            if request.raw:
                dtypes.ANY.require(spec.dtype)
            fetched = await self._calls.fetch(session, tensor_id, spec, elements)
        if request.raw:
            values = pb.Values(raw=bytes(bytes_of(fetched.array)))
        else:
            values = await asyncio.to_thread(grpc_values.values_of, fetched)
        return pb.ReadResponse(shape=spec.shape, dtype=dtypes.name_of(spec.dtype), values=values)

    async def _free(self, request: pb.FreeRequest, context: Context) -> pb.FreeResponse:
        await self._calls.free(request.id)
        return pb.FreeResponse()

    async def _open_session(self, request: pb.OpenSessionRequest, context: Context) -> pb.Session:
        if request.HasField("protocol_version"):
            wire.require_version(request.protocol_version, wire.PROTOCOL_VERSION)
        return pb.Session(**self._registry.describe(self._registry.open()))

    async def _renew_session(self, request: pb.SessionRequest, context: Context) -> pb.Session:
        return pb.Session(**self._registry.describe(self._registry.find(request.id)))

    async def _close_session(self, request: pb.SessionRequest, context: Context) -> pb.CloseSessionResponse:
        self._registry.close(request.id)
        return pb.CloseSessionResponse()

    async def _exchange(self, messages: object, context: Context) -> None:
        replies: asyncio.Queue[wire.Reply] = asyncio.Queue()
        unwritten = asyncio.Semaphore(wire.WINDOW)

        async def write_replies() -> None:
            with contextlib.suppress(Exception):  # the peer has gone, which the reader sees too
                while True:
                    await context.write(grpc_codec.serialize_frame(wire.encode(await replies.get())))
                    unwritten.release()

        async with _errors_as_status(context):
            session_id = _session_id(context)
            if session_id is None:
                raise MalformedError(f"Exchange needs the metadata {wire.SESSION_HEADER}, from OpenSession")
            session = self._registry.find(session_id)
            writer = asyncio.create_task(write_replies())
            try:
                while isinstance(message := await context.read(), bytes):
                    await unwritten.acquire()
                    session.receive(wire.decode_batch(grpc_codec.frame_content(message)), replies.put_nowait)
                for _ in range(wire.WINDOW):
                    await unwritten.acquire()
            finally:
                writer.cancel()


class GrpcServer:
    def __init__(self, registry: Registry) -> None:
        self._server = grpc.aio.server(
            options=[
                # Otherwise a second server on the same port starts too, and takes half of the calls.
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES + (1 << 16)),
                grpc_codec.LARGE_FRAMES,
            ]
        )
        handlers = _TensorService(registry).handlers()
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(grpc_codec.SERVICE, handlers)])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = (grpc_codec.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)

    def bind(self, address: str) -> int:
        """The port that was bound. Raises RuntimeError if none could be."""
        return self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._health.set(grpc_codec.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)
