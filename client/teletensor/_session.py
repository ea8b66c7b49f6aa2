"""Sessions, and which of them new tensors go to."""

import atexit
import contextlib
import contextvars
import os
import threading
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, Self

from teletensor_proto import wire
from teletensor_proto.devices import find_device
from teletensor_proto.errors import ArgumentError, SessionEndedError

from ._address import Address, parse_address
from ._queue import OpQueue
from ._request import Request
from ._transports import Transport, connect_transport

if TYPE_CHECKING:
    from ._embedded import EmbeddedServer

_CLOSE_SECONDS = 2.0
_EXIT_SECONDS = 0.3
_CLOSED = "the session was closed, and its tensors are gone"

# Guards the two below and every session's users and transport. Never held by a transport or a finalizer.
_lock = threading.RLock()
_open_sessions: list["Session"] = []
_embedded: "EmbeddedServer | None" = None
_entered: contextvars.ContextVar[tuple["Session", ...]] = contextvars.ContextVar("teletensor", default=())
# While a function works on a tensor, whatever else it makes goes beside that tensor.
pinned_place: contextvars.ContextVar["Place | None"] = contextvars.ContextVar("teletensor-pinned", default=None)
# A forked child must never close or collect its parent's connections.
_inherited: list[Transport] = []


class Place(NamedTuple):
    """Where a tensor is: a session's queue, and one of its server's devices."""

    queue: OpQueue
    device: str

    def on(self, device: str | None) -> "Place":
        return self if device is None else Place(self.queue, find_device(device, self.queue.devices))


@dataclass(frozen=True)
class SessionStats:
    """Counters of one session since it began."""

    handles: int
    """Tensors and views that are alive on the server."""
    bytes_in_use: int
    peak_bytes: int
    """The most that was in use at one time, scratch space included."""
    allocations: int
    """Buffers taken. A result that reuses an operand's buffer takes none."""
    kernels: int
    """Kernels run. A fused run of ops is one."""
    ops: int
    """Ops and uploads sent."""
    round_trips: int
    """Times that the program waited for an answer, not counting `stats` itself."""


class Session:
    """A connection to a server, and the tensors made through it. Get one from `connect`."""

    def __init__(self, address: Address | None, token: str | None, shared: bool) -> None:
        self._address = address
        self._token = token
        self._shared = shared
        self._users = 0
        self._transport: Transport | None = None

    def __repr__(self) -> str:
        return f"<teletensor.Session {self._address or 'embedded'}{'' if self._users else ', closed'}>"

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if _entered.get()[-1:] == (self,):
            _entered.set(_entered.get()[:-1])
        self.close()

    def sync(self) -> None:
        """Wait until all queued work has run. Raises the error of a write that failed, once."""
        transport = self._transport
        # Work that was queued in a lost session has not run, and saying nothing would hide that.
        queue = transport.queue if transport else self._queue()
        queue.round_trips += 1
        queue.wait(queue.submit(Request((wire.SYNC,))))

    def stats(self) -> SessionStats:
        """This session's counters, once its queued work has run."""
        queue = self._queue()
        counters = queue.wait(queue.submit(Request((wire.STATS,)))).result
        names = ("handles", "bytes_in_use", "peak_bytes", "allocations", "kernels")
        return SessionStats(ops=queue.ops_sent, round_trips=queue.round_trips, **{n: counters[n] for n in names})

    def close(self) -> None:
        """Give up one `connect`. The last frees the session's tensors and drops its unread work."""
        with _lock:
            if not self._users:
                return
            self._users -= 1
            if self._users:
                return
            _open_sessions.remove(self)
        self._shut(_CLOSE_SECONDS)

    def _shut(self, timeout: float) -> None:
        if self._transport is not None:
            self._transport.close(SessionEndedError(_CLOSED), timeout)

    def _queue(self, verify: bool = False) -> OpQueue:
        """Where new tensors go: a fresh queue if the server has lost the last one, or after a fork."""
        if not self._users:
            raise SessionEndedError("the session was closed; connect again")
        transport = self._transport
        if transport is not None:
            queue = transport.queue
            if queue.end_error is None and (verify or queue.outage):
                with contextlib.suppress(SessionEndedError):
                    queue.wait(queue.submit(Request()))
            if queue.end_error is None:
                return queue
        with _lock:
            if self._transport is None or self._transport is transport:
                self._transport = connect_transport(self._address or _embedded_address(), self._token)
                if transport is not None:
                    transport.close(SessionEndedError(_CLOSED), 0)
            return self._transport.queue


def connect(address: str | None = None, *, token: str | None = None, new: bool = False) -> Session:
    """Connect to a server, and make new tensors there.

    `address` starts with grpc://, grpcs://, http:// or https://. Without one, `TELETENSOR_URL` and
    `TELETENSOR_TOKEN` are used, and without those a server is started on this machine that ends with this
    process. `token` is sent as a bearer token.

    Connecting again with the same address and token shares the open session, which closes with its last
    user. `new=True` opens a separate one.
    """
    if address is None:
        address = os.environ.get("TELETENSOR_URL", "").strip() or None
        token = os.environ.get("TELETENSOR_TOKEN") if token is None else token
    token = token.strip() or None if isinstance(token, str) else token
    if token is not None and not (isinstance(token, str) and token.isascii() and token.isprintable()):
        raise ArgumentError("a token is a string of printable ASCII characters")
    key = (None if address is None else parse_address(address), token)
    with _lock:
        same = (each for each in _open_sessions if each._shared and (each._address, each._token) == key)
        session = (None if new else next(same, None)) or Session(*key, shared=not new)
        if session._address is None and _embedded is not None and not _embedded.running:
            session._shut(0)
        session._users += 1
        try:
            session._queue(verify=True)
        except BaseException:
            session._users -= 1
            raise
        _open_sessions[:] = [*(each for each in _open_sessions if each is not session), session]
    return session


def current_queue() -> OpQueue:
    """That of the innermost `with` of this thread or task, else of the latest `connect`, else of a new one."""
    if pinned := pinned_place.get():
        return pinned.queue
    if sessions := _entered.get() or _open_sessions[-1:]:
        return sessions[-1]._queue()
    with _lock:
        session = _open_sessions[-1] if _open_sessions else connect()
    return session._queue()


def current_place() -> Place:
    return pinned_place.get() or Place(queue := current_queue(), queue.device)


def devices() -> list[str]:
    """The devices of the current session's server. New tensors go to the first, unless told otherwise."""
    return list(current_queue().devices)


def _embedded_address() -> Address:
    from ._embedded import EmbeddedServer

    global _embedded
    with _lock:
        if _embedded is None or not _embedded.running:
            if _embedded is not None:
                _embedded.stop()
            _embedded = EmbeddedServer()
        return _embedded.address


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    for session in _open_sessions:
        if session._transport is not None:
            _inherited.append(session._transport)
            session._transport.queue.sever(
                SessionEndedError("the tensor belongs to the process that this one was forked from")
            )
            session._transport = None
    if _embedded is not None:
        _embedded.release_pipes()


@atexit.register
def _close_everything() -> None:
    sessions, _open_sessions[:] = _open_sessions[:], []
    for session in sessions:
        session._users = 0
        session._shut(_EXIT_SECONDS / len(sessions))
    if _embedded is not None:
        _embedded.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
