"""Every error leaves the server as an RFC 9457 problem document with a stable code."""

import asyncio
import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from teletensor_proto import errors
from teletensor_proto.errors import TeletensorError, shown

MEDIA_TYPE = "application/problem+json"

_STATUS: dict[type[TeletensorError], int] = {
    errors.MalformedError: 400,
    errors.NotFoundError: 404,
    errors.VersionError: 409,
    errors.SessionEndedError: 410,
    errors.ServerRestartedError: 410,
    errors.TooLargeError: 413,
    errors.OutOfMemoryError: 413,
    errors.MediaTypeError: 415,
    errors.InternalError: 500,
    errors.UnavailableError: 503,
}


def _problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    body = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "code": code,
        "detail": detail,
    }
    return Response(json.dumps(body) + "\n", status, headers, MEDIA_TYPE)


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case TeletensorError():
            return _problem(_STATUS.get(type(error), 422), error.code, str(error))
        case RequestValidationError():
            first = error.errors()[0]
            return _problem(422, errors.ArgumentError.code, f"{first['loc'][-1]}: {first['msg']}")
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            detail = error.detail
            if error.status_code in (404, 405):
                detail = f"there is no route {request.method} {shown(request.url.path)}; /docs lists them"
            if error.status_code == 405 and error.headers:
                detail += f". This path takes {error.headers['Allow']}"
            return _problem(error.status_code, code, detail, error.headers)
        case ClientDisconnect():
            return _problem(400, errors.MalformedError.code, "the request ended before its body did")
    return _problem(500, errors.InternalError.code, "an unexpected error in the server; its log has the details")


class _AnswerWhenCancelled:
    """uvicorn cancels the requests that outlast a shutdown, and would give each a traceback and a bare 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def noting_start(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._app(scope, receive, noting_start)
        except asyncio.CancelledError:
            if not started:
                await _problem(503, errors.UnavailableError.code, "the server is shutting down")(scope, receive, send)


def install(app: FastAPI) -> None:
    app.add_middleware(_AnswerWhenCancelled)
    for kind in (TeletensorError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
