"""All of a server's sessions, and the public ids of sessions and tensors.

Every id starts with the server's epoch, so an id from before a restart never names anything new.
"""

import asyncio
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from teletensor_proto.errors import NotFoundError, ServerRestartedError, SessionEndedError, shown
from teletensor_proto.wire import PROTOCOL_VERSION

from ..engine import Engine, Outcome, Report
from .data_dir import DataDir
from .session import Session

_SESSION_ID = re.compile(r"(?P<epoch>[0-9a-f]{12})-(?:0|[0-9a-f]{24})")
_TENSOR_ID = re.compile(rf"(?P<session>{_SESSION_ID.pattern})-(?P<picker>[sc])(?P<number>[1-9][0-9]{{0,17}})")


class Registry:
    """Made and used on the event loop."""

    def __init__(
        self, engines: Sequence[Engine], lease_seconds: float, keep_seconds: float, data_dir: Path | None = None
    ) -> None:
        self.epoch = secrets.token_hex(6)
        self.engines = engines
        self.accepting = True
        self._lease_seconds = lease_seconds
        self._keep_seconds = max(keep_seconds, lease_seconds)
        self._data_dir = None if data_dir is None else DataDir(data_dir)
        self._leased: dict[str, Session] = {}
        # Holds the tensors of callers that name no session. It has no lease.
        self.shared = Session(f"{self.epoch}-0", engines)

    @property
    def ready(self) -> bool:
        return self.accepting and all(engine.alive for engine in self.engines)

    def open(self) -> Session:
        session = Session(f"{self.epoch}-{secrets.token_hex(12)}", self.engines, self._data_dir)
        self._leased[session.id] = session
        return session

    def find(self, session_id: str) -> Session:
        """The leased session with this id. Asking counts as hearing from its client."""
        session = self._leased.get(session_id)
        if session is not None:
            session.renew()
            return session
        match = _SESSION_ID.fullmatch(session_id)
        if match is None or session_id == self.shared.id:
            raise NotFoundError(f"there is no session {shown(session_id)}")
        if match["epoch"] != self.epoch:
            raise ServerRestartedError("the server has restarted since then, and its tensors are gone")
        raise SessionEndedError("the session was closed or has expired, and its tensors are gone")

    def close(self, session_id: str) -> None:
        self.find(session_id).end("the session was closed")
        del self._leased[session_id]

    def close_all(self) -> None:
        self.accepting = False
        for session in (self.shared, *self._leased.values()):
            session.end("the server has shut down or restarted, and its tensors are gone")

    def describe(self, session: Session) -> dict[str, Any]:
        return {
            "id": session.id,
            "epoch": self.epoch,
            "protocol_version": PROTOCOL_VERSION,
            "lease_seconds": self._lease_seconds,
            "devices": session.devices,
            "work_per_second": min(engine.work_per_second for engine in self.engines),
        }

    def public_id(self, session: Session, tensor_id: int) -> str:
        return f"{session.id}-{'s' if tensor_id < 0 else 'c'}{abs(tensor_id)}"

    def locate(self, public_id: str) -> tuple[Session, int]:
        """The session that a tensor would be in, and its id there."""
        match = _TENSOR_ID.fullmatch(public_id)
        if match is None:
            raise NotFoundError(f"there is no tensor {shown(public_id)}")
        session = self.shared if match["session"] == self.shared.id else self.find(match["session"])
        return session, int(match["number"]) * (-1 if match["picker"] == "s" else 1)

    async def report(self) -> dict[str, Any]:
        loop = asyncio.get_running_loop()
        outcomes: asyncio.Queue[Outcome] = asyncio.Queue()
        devices = []
        for engine in self.engines:
            engine.send(Report(), lambda outcome: loop.call_soon_threadsafe(outcomes.put_nowait, outcome))
            devices.append((await outcomes.get()).result)
        sessions = sum(session.end_reason is None for session in self._leased.values())
        return {"sessions": sessions, "devices": devices}

    async def watch_leases(self) -> None:
        tick = min(self._lease_seconds / 8, 1.0)
        while True:
            await asyncio.sleep(tick)
            self.pass_time(tick)

    def pass_time(self, seconds: float) -> None:
        """Silence is counted in ticks and not by the clock, so a server that was paused expires nobody."""
        for session in list(self._leased.values()):
            session.silent_seconds = 0.0 if session.busy else session.silent_seconds + seconds
            if session.silent_seconds > self._keep_seconds:
                session.end(f"the session expired after {self._keep_seconds:g} seconds of silence")
                del self._leased[session.id]
            elif session.silent_seconds > self._lease_seconds and not session.lapsed:
                session.lapse()
