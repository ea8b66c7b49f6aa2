"""All that passes between sessions and an engine. It is plain data, so an engine could live in another process."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from teletensor_proto.wire import Bytes, Instruction, Query


class Open(NamedTuple):
    session: str


class Job(NamedTuple):
    """Instructions to run in order after the session's earlier jobs, and then a query to answer."""

    session: str
    instructions: Sequence[Instruction]
    query: Query | None = None
    data: Bytes = b""
    # Stop at the first failure and answer with it, instead of leaving marks for a later read to find.
    strict: bool = False
    # An error is passed on to another device and not to the client, so it does not count as raised.
    relayed: bool = False


class Mark(NamedTuple):
    """A new tensor that holds an error from another device. The session must have no job queued."""

    session: str
    tensor_id: int
    error: dict[str, Any]


class Lapse(NamedTuple):
    """The session's lease has run out, or has been renewed. Answered only if its memory is then taken."""

    session: str
    lapsed: bool


class Close(NamedTuple):
    """Drop the session's queued jobs and free its tensors."""

    session: str


class Report(NamedTuple):
    """Ask for the device's counters."""


Message: TypeAlias = Open | Job | Mark | Lapse | Close | Report


class Outcome(NamedTuple):
    error: dict[str, Any] | None = None
    result: Any = None
    data: Bytes = b""
