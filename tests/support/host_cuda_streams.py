"""Streams and events for the host driver, which can put work off so that a missing wait gives wrong values."""

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple


class HostEvent(NamedTuple):
    stream: "HostStream"
    position: int

    def synchronize(self) -> None:
        self.stream.refuse_in_capture()
        self.stream.run_to(self.position)


class HostStream:
    """Runs its work at once; or, if `late`, only when something waits for it. A GPU may do anything in between."""

    def __init__(self, refuse_in_capture: Callable[[], None], late: bool) -> None:
        self.refuse_in_capture = refuse_in_capture
        self.late = late
        self.waiting: deque[Callable[[], object]] = deque()
        self.done = 0

    def submit(self, work: Callable[[], object]) -> None:
        self.waiting.append(work)
        if not self.late:
            self.run_to(self.done + len(self.waiting))

    def run_to(self, position: int) -> None:
        while self.done < position:
            self.done += 1
            self.waiting.popleft()()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.refuse_in_capture()
        self.submit(functools.partial(ctypes.memmove, target, source, nbytes))

    def record(self) -> HostEvent:
        self.refuse_in_capture()
        return HostEvent(self, self.done + len(self.waiting))

    def wait_for(self, event: HostEvent) -> None:
        self.refuse_in_capture()
        self.submit(event.synchronize)
