"""`/v1/sessions`: leases, and the batched stream that the Python client uses."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from teletensor_proto import wire
from teletensor_proto.errors import TooLargeError

from . import decoding, models, openapi
from .dependencies import calls_of

router = APIRouter(prefix="/v1/sessions", tags=["sessions"])


@router.post(
    "",
    status_code=201,
    response_model=models.Session,
    openapi_extra=openapi.body(models.SessionRequest, required=False),
)
async def open_session(request: Request) -> dict[str, Any]:
    """Open a session. Its tensors are freed when it is closed, or stays silent for too long."""
    version = await decoding.read_document(request, models.SessionRequest, lambda body: body.protocol_version)
    if version is not None:
        wire.require_version(version, wire.PROTOCOL_VERSION)
    registry = calls_of(request).registry
    return registry.describe(registry.open())


@router.get("/{session_id}", response_model=models.Session)
async def renew_session(request: Request, session_id: str) -> dict[str, Any]:
    """Renew a session's lease. Every call in a session does so too."""
    registry = calls_of(request).registry
    return registry.describe(registry.find(session_id))


@router.delete("/{session_id}", status_code=204)
async def close_session(request: Request, session_id: str) -> None:
    """End a session, drop its queued work and free its tensors."""
    calls_of(request).registry.close(session_id)


@router.post(
    "/{session_id}/exchange",
    response_class=Response,
    responses={200: {"content": openapi.binary(wire.FRAMES_MEDIA_TYPE)}},
    openapi_extra={"requestBody": {"required": True, "content": openapi.binary(wire.FRAMES_MEDIA_TYPE)}},
)
async def exchange(request: Request, session_id: str) -> Response:
    """Run framed batches of instructions, and answer each with a framed reply."""
    session = calls_of(request).registry.find(session_id)
    replies: asyncio.Queue[wire.Reply] = asyncio.Queue()
    splitter = wire.FrameSplitter()
    count = 0
    async for piece in request.stream():
        session.renew()
        for frame in splitter.feed(piece):
            count += 1
            if count > wire.WINDOW:
                raise TooLargeError(f"one request carries at most {wire.WINDOW} batches")
            session.receive(wire.decode_batch(frame), replies.put_nowait)
    splitter.finish()

    async def frames() -> AsyncIterator[bytes]:
        for _ in range(count):
            yield b"".join(wire.encode(await replies.get()))

    if count == 1:
        return Response(b"".join(wire.encode(await replies.get())), media_type=wire.FRAMES_MEDIA_TYPE)
    return StreamingResponse(frames(), media_type=wire.FRAMES_MEDIA_TYPE)
