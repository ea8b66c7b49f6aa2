"""The ordered queue of ops, frees and requests between a program's threads and a transport's.

Invariants:
- A program's threads and its finalizers only append to `entries`, which is atomic, and wait. They take no
  lock that a transport needs, so neither a garbage collection nor Ctrl-C can leave the queue broken.
- Only transport threads take entries, cut them into batches and touch the outbox, under `_state`.
- Once ended, a queue stays ended, and every use of it raises why.
"""

import collections
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from teletensor_proto.errors import (
    SessionEndedError,
    TeletensorError,
    UnavailableError,
    error_from_wire,
    error_to_wire,
)
from teletensor_proto.wire import Frame, Instruction, Reply

from ._outbox import Outbox
from ._request import Request
from ._sites import locate

log = logging.getLogger("teletensor")

# Ops, bytes and device time are all paid for in one currency, in which a small op costs 1. A full batch is
# 256 ops, 1 MiB or 1/16 s, and a program waits once it is 32 of them ahead of the server.
_BATCH_COST = 256
_MOST_COST_IN_FLIGHT = 32 * _BATCH_COST
_BATCH_SECONDS = 1 / 16
COST_PER_BYTE = _BATCH_COST / (1 << 20)

_MOST_ENTRIES_IN_BATCH = 4096
# Entries go out once none was added for _IDLE_SECONDS, or at the latest after _IDLE_CHECKS such pauses.
_IDLE_SECONDS = 0.002
_IDLE_CHECKS = 5
_AWAKE_SECONDS = 0.02
# Finalizers wake nobody, so their frees are looked for this often.
_POLL_SECONDS = 0.1
# How long a wait lasts while the server cannot be reached.
PATIENCE_SECONDS = 5.0


class OpQueue:
    def __init__(self, devices: Sequence[str], lease_seconds: float, work_per_second: float) -> None:
        self.devices = tuple(devices)
        # Where new tensors go unless told otherwise.
        self.device = devices[0]
        self.entries: collections.deque[Instruction | Request] = collections.deque()
        self.new_id = itertools.count(1).__next__
        self.cost_per_work = _BATCH_COST / (_BATCH_SECONDS * work_per_second)
        self.ops_sent = 0
        self.round_trips = 0
        self.errors_raised = 0
        self.end_error: dict[str, Any] | None = None
        # Since when the server has been out of reach, and why.
        self.outage: tuple[float, str] | None = None
        # When an outage that no reply has followed began, and when it seemed to end.
        self._unproven: tuple[float, float] | None = None
        self._credit: float = _BATCH_COST
        self._in_flight: collections.deque[tuple[Request, float]] = collections.deque()
        self._asleep = True
        # True asks for a flush now, False for a look at the entries.
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._taking = threading.Lock()
        self._state = threading.Lock()
        self._outbox: Outbox[Request] = Outbox()
        self._heartbeat_seconds = min(lease_seconds / 4, 15)
        self._last_sent = time.monotonic()

    # The program's side.

    def push(self, instructions: tuple[Instruction, ...], cost: float) -> None:
        """Queue instructions with nothing between them."""
        # Before the append, so that a batch does not end between an op and the frees that follow it.
        if self._credit < 0:
            self._throttle()
        self.entries.extend(instructions)
        self._credit -= cost
        if self._asleep:
            self._asleep = False
            self._wakeups.put(False)

    def submit(self, request: Request) -> Request:
        self.require_open()
        self.entries.append(request)
        self._wakeups.put(True)
        return request

    def wait(self, request: Request) -> Reply:
        started = time.monotonic()
        try:
            while (reply := request.wait(_POLL_SECONDS)) is None:
                self.require_open()
                if (outage := self.outage) and time.monotonic() - max(outage[0], started) > PATIENCE_SECONDS:
                    raise UnavailableError(outage[1])
        except BaseException:
            request.abandoned = True
            raise
        if reply.error is not None:
            self.errors_raised += 1
            raise locate(error_from_wire(reply.error))
        return reply

    def require_open(self) -> None:
        if self.end_error is not None:
            raise error_from_wire(self.end_error)

    def _throttle(self) -> None:
        """End the batch, and wait if the program is too far ahead. One more batch is always allowed."""
        self._in_flight.append((self.submit(Request()), _BATCH_COST - self._credit))
        self._credit = _BATCH_COST
        running = [batch for batch in self._in_flight.copy() if batch[0].reply is None]
        cost = sum(cost for _, cost in running)
        for request, request_cost in running[:-1]:
            if cost > _MOST_COST_IN_FLIGHT:
                self.wait(request)
                cost -= request_cost
        self.require_open()

    # The transport's side.

    def next_frames(self, most: int, wanted: Callable[[], bool]) -> list[Frame]:
        """Block until there are frames to send. There are none once the queue ends or they are not `wanted`."""
        with self._taking:
            flush, seen, checks = False, 0, 0
            while self.end_error is None and wanted():
                with self._state:
                    self._cut_batches(flush)
                    frames = list(itertools.islice(iter(self._outbox.next_frame, None), most))
                if frames:
                    self._last_sent = time.monotonic()
                    return frames
                # A busy program is polled, which is cheaper for it than waking this thread with each first op.
                # Set before the entries are looked at, so that an op queued in between is not missed.
                self._asleep = time.monotonic() - self._last_sent > _AWAKE_SECONDS
                seen = len(self.entries)
                self._asleep &= not seen
                try:
                    flush = self._wakeups.get(timeout=_POLL_SECONDS if self._asleep else _IDLE_SECONDS)
                except queue.Empty:
                    checks += bool(seen)
                    flush = len(self.entries) == seen or checks >= _IDLE_CHECKS
            # A flush may have been meant for the thread that takes over.
            self._wakeups.put(True)
            return []

    def _cut_batches(self, flush: bool) -> None:
        outbox, entries = self._outbox, self.entries
        while self._in_flight and self._in_flight[0][0].reply:
            self._in_flight.popleft()
        batch: list[Instruction] = []
        for _ in range(len(entries) if flush else 0):
            entry = entries.popleft()
            if isinstance(entry, Request):
                outbox.add(batch, entry.query, entry.data, entry)
                batch = []
                continue
            batch.append(entry)
            self.ops_sent += type(entry) is not int
            if len(batch) == _MOST_ENTRIES_IN_BATCH:
                outbox.add(batch)
                batch = []
        if batch or (outbox.idle and time.monotonic() - self._last_sent > self._heartbeat_seconds):
            outbox.add(batch)

    def receive(self, reply: Reply) -> None:
        error = None if reply.error is None else error_from_wire(reply.error)
        if isinstance(error, SessionEndedError):
            self.end(error)
            return
        if isinstance(error, UnavailableError):
            return  # a later copy of the batch gets the real reply
        with self._state:
            request = self._outbox.answer(reply.seq)
            if self._outbox.backed_up:
                self._wakeups.put(False)
        self.outage = self._unproven = None
        if request is not None:
            request.finish(reply)
            if error is not None and request.abandoned:
                # The server takes this error as raised, and may now let a stale value be read.
                log.warning("an interrupted wait would have raised: %s", locate(error))

    def reconnected(self) -> None:
        """The server is there, though a long op may keep its replies back."""
        if outage := self.outage:
            self.outage, self._unproven = None, (outage[0], time.monotonic())

    def disconnected(self, cause: str) -> float:
        """A connection broke, and what it carried goes out again. Gives the seconds that the outage has lasted."""
        since = now = time.monotonic()
        if outage := self.outage:
            since = outage[0]
        elif (unproven := self._unproven) and now - unproven[1] < PATIENCE_SECONDS:
            since = unproven[0]  # connections that break as soon as they are used are one outage
        self.outage = (since, cause)
        with self._state:
            self._outbox.rewind()
            if self._outbox.idle:
                self._outbox.add(())
        self._wakeups.put(True)
        return now - since

    def end(self, error: TeletensorError) -> None:
        with self._state:
            if self.end_error is not None:
                return
            self.sever(error)
            waiting = self._outbox.abandon()
        for request in waiting:
            request.finish(Reply(0, self.end_error))
        self._wakeups.put(True)

    def sever(self, error: TeletensorError) -> None:
        """End without taking a lock or waking anybody, which is all that is safe in a forked child."""
        self.end_error = error_to_wire(error)
        self._credit = -math.inf
        self.entries = collections.deque(maxlen=0)
