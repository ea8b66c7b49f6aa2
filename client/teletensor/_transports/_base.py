"""What is the same for every transport: opening, reconnecting and closing."""

import abc
import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any

from teletensor_proto import wire
from teletensor_proto.errors import InternalError, TeletensorError, UnavailableError

from .._address import Address
from .._queue import OpQueue

CONNECT_SECONDS = 10.0
_FIRST_RETRY_SECONDS = 0.02
_LONGEST_RETRY_SECONDS = 1.0


class Transport(abc.ABC):
    """One session on a server. Methods raise UnavailableError where trying again may help."""

    queue: OpQueue
    session_id: str
    # Threads that each run `_exchange`.
    lanes = 1

    def __init__(self, address: Address, token: str | None) -> None:
        self._address = address
        self._headers = {} if token is None else {"authorization": f"Bearer {token}"}
        self._threads: list[threading.Thread] = []

    @abc.abstractmethod
    def _open_session(self) -> Mapping[str, Any]: ...

    @abc.abstractmethod
    def _exchange(self) -> None:
        """Send frames from the queue, and hand it their replies."""

    @abc.abstractmethod
    def _reconnect(self) -> None:
        """Renew the session over a new connection, which the server answers however busy its device is."""

    @abc.abstractmethod
    def _close_session(self, timeout: float) -> None: ...

    @abc.abstractmethod
    def _disconnect(self) -> None:
        """Release connections, and make any `_exchange` that is running end."""

    def _unreachable(self, cause: object) -> UnavailableError:
        hint = f"; if it has no TLS, use {self._address.scheme[:-1]}://" if "WRONG_VERSION_NUMBER" in str(cause) else ""
        return UnavailableError(f"cannot reach a teletensor server at {self._address}: {cause}{hint}")

    def start(self) -> None:
        try:
            session = self._open_session()
            wire.require_version(wire.PROTOCOL_VERSION, session["protocol_version"])
        except BaseException:
            self._disconnect()
            raise
        self.session_id = session["id"]
        self.queue = OpQueue(session["devices"], session["lease_seconds"], session["work_per_second"])
        for _ in range(self.lanes):
            self._threads.append(threading.Thread(target=self._serve, name="teletensor", daemon=True))
            self._threads[-1].start()

    def close(self, reason: TeletensorError, timeout: float) -> None:
        """If the server cannot be told in time, it frees the session when its lease runs out."""
        deadline = time.monotonic() + timeout
        was_open = self.queue.end_error is None
        self.queue.end(reason)
        if was_open:
            with contextlib.suppress(TeletensorError):
                self._close_session(timeout)
        self._disconnect()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0) if self.queue.outage is None else 0)

    def _serve(self) -> None:
        broken = False
        while self.queue.end_error is None:
            try:
                if broken:
                    self._reconnect()
                    self.queue.reconnected()
                    broken = False
                self._exchange()
            except UnavailableError as error:
                broken = True
                lasted = self.queue.disconnected(error.message)
                if self.queue.end_error is None:
                    time.sleep(min(_FIRST_RETRY_SECONDS + lasted, _LONGEST_RETRY_SECONDS))
            except Exception as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        unexpected = InternalError(f"the connection to {self._address} failed: {error!r}")
        self.queue.end(error if isinstance(error, TeletensorError) else unexpected)
