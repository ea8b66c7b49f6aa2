"""One published value. Its tensors live in a session of their own, which ends when nobody needs it any more."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from teletensor_proto.errors import ArgumentError, SessionEndedError, error_from_wire, shown
from teletensor_proto.files import listing
from teletensor_proto.files.listing import Listing
from teletensor_proto.wire import Instruction

from ..engine import BORROW, Job, Loan, Outcome
from .bulk import settling
from .session import Session


class Record(NamedTuple):
    owner: str
    name: str
    # New each time that the name is published, and the same after a restart.
    version: str
    shared: bool
    persist: bool


@dataclass(eq=False)
class Publication:
    record: Record
    # The tensor at position p has the id p + 1 there.
    holder: Session
    devices: Sequence[str] = ()
    positions: dict[str, int] = field(default_factory=dict)
    nbytes: int = 0
    encoded_listing: bytes = b""
    # Why a persisted value could not be brought back.
    error: dict[str, Any] | None = None
    # What the API has made of it, if it is a program that has been called; and the sessions that run that.
    program: Any = None
    followers: list[Session] = field(default_factory=list)
    # The catalog, and each loan or call that is under way.
    _users: int = field(default=1, init=False)

    def describe_as(self, contents: Listing, devices: Sequence[str]) -> None:
        self.devices, self.positions = devices, {entry.name: at for at, entry in enumerate(contents.entries)}
        self.nbytes = sum(entry.nbytes for entry in contents.entries)
        self.encoded_listing = listing.encode(contents)

    def require_whole(self) -> None:
        if self.error is not None:
            raise error_from_wire(self.error)

    def position_of(self, key: str | None) -> int:
        self.require_whole()
        if key is None and len(self.positions) == 1:
            return 0
        if key is None or key not in self.positions:
            keys = shown(list(itertools.islice(self.positions, 7)))
            raise ArgumentError(f"{shown(self.record.name)} needs a key among {keys}, not {shown(key)}")
        return self.positions[key]

    def lend(
        self, session: Session, pairs: Iterable[tuple[int, int]], strict: bool = True
    ) -> "asyncio.Future[Outcome]":
        """Queue the making of read-only tensors now, each with an id and of a position. No bytes move."""
        self.require_whole()
        instructions: list[Instruction] = []
        for tensor_id, position in pairs:
            if not 0 <= position < len(self.devices):
                raise ArgumentError(f"{shown(self.record.name)} has no tensor {position}")
            attrs = {"device": self.devices[position], "loan": Loan(self.holder.id, position + 1)}
            instructions.append((BORROW, (tensor_id,), (), attrs, None))
        lent: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def finished(outcome: Outcome) -> None:
            self.let_go()
            settling(lent)(outcome)

        self._users += 1
        session.submit(Job(session.id, instructions, strict=strict), finished)
        return lent

    @property
    def is_alive(self) -> bool:
        return self._users > 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self.let_go()

    def let_go(self) -> None:
        self._users -= 1
        if not self._users:
            self.program = None
            for session in (*self.followers, self.holder):
                session.end(SessionEndedError("the value is no longer published"))
