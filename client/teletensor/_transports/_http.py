"""Frames in the bodies of HTTP/1.1 requests. Several run at once, and the server puts their batches in order."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from teletensor_proto import wire
from teletensor_proto.errors import error_from_wire

from .._address import Address
from ._base import CONNECT_SECONDS, Transport

# Few enough that a bulk transfer spreads over the lanes, and no lane waits for the others' replies.
_FRAMES_IN_REQUEST = 8
_SMALL_BODY_BYTES = 1 << 16


class HttpTransport(Transport):
    lanes = 4

    def __init__(self, address: Address, token: str | None) -> None:
        super().__init__(address, token)
        self._sessions_url = f"{address}/v1/sessions"
        # Loading certificates is slow, so it is done once, and not at all where nothing uses them.
        self._verify = httpx.create_ssl_context() if address.scheme == "https" else False
        # A client for each thread: a shared pool may close a broken connection beneath the thread that reads it.
        self._local = threading.local()

    @contextlib.contextmanager
    def _own_client(self) -> Iterator[None]:
        with httpx.Client(
            headers={**self._headers, "accept-encoding": "identity"},
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            trust_env=not self._address.is_local,
            verify=self._verify,
            limits=httpx.Limits(keepalive_expiry=30),
        ) as self._local.client:
            yield

    @contextlib.contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._local.client.stream(method, self._sessions_url + path, **options) as response:
                if response.is_success:
                    yield response
                    return
                response.read()
        except httpx.HTTPError as error:
            refused = isinstance(error, httpx.ConnectError | httpx.TimeoutException)
            hint = "" if refused or self._threads else "; if this is the gRPC port, use grpc://"
            raise self._unreachable(f"{str(error) or type(error).__name__}{hint}") from None
        try:
            problem = response.json()
            fields = {"code": problem["code"], "message": problem["detail"]}
        except (ValueError, KeyError, TypeError):
            raise self._unreachable(f"it answered {response.status_code} {response.reason_phrase}") from None
        raise error_from_wire(fields)

    def _open_session(self) -> Mapping[str, Any]:
        body = {"protocol_version": wire.PROTOCOL_VERSION}
        with self._own_client(), self._request("POST", "", json=body, timeout=CONNECT_SECONDS) as response:
            response.read()
        with contextlib.suppress(ValueError):
            if isinstance(session := response.json(), dict) and "protocol_version" in session:
                return session
        raise self._unreachable("something else answered")

    def _close_session(self, timeout: float) -> None:
        with self._own_client(), self._request("DELETE", f"/{self.session_id}", timeout=timeout) as response:
            response.read()

    def _reconnect(self) -> None:
        with self._request("GET", f"/{self.session_id}", timeout=CONNECT_SECONDS) as response:
            response.read()

    def _disconnect(self) -> None:
        """Each lane closes its own connection as it ends."""

    def _serve(self) -> None:
        with self._own_client():
            super()._serve()

    def _exchange(self) -> None:
        frames = self.queue.next_frames(_FRAMES_IN_REQUEST, lambda: True)
        if not frames:
            return
        parts = [part for frame in frames for part in frame if part][::-1]
        unanswered = len(frames)
        # Nothing here may hold a caller's memory once it has been sent.
        frames.clear()
        pieces = (bytes(parts.pop()) for _ in range(len(parts)))
        length = sum(map(len, parts))
        headers = {"content-type": wire.FRAMES_MEDIA_TYPE, "content-length": str(length)}
        content = b"".join(pieces) if length <= _SMALL_BODY_BYTES else pieces
        splitter = wire.FrameSplitter()
        with self._request("POST", f"/{self.session_id}/exchange", content=content, headers=headers) as response:
            for piece in response.iter_bytes():
                for frame in splitter.feed(piece):
                    self.queue.receive(wire.decode_reply(frame))
                    unanswered -= 1
        if unanswered:
            raise self._unreachable("its answer was cut short")
