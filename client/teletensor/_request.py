"""A question for the server, and the future of its answer."""

import threading
from collections.abc import Callable
from typing import Any

from teletensor_proto.wire import Bytes, Query, Reply


class Request:
    """Ends a batch. With no query it only tells when that batch has run."""

    __slots__ = ("_finished", "abandoned", "data", "done", "error", "query", "result", "sink")

    def __init__(
        self, query: Query | None = None, data: Bytes = b"", sink: Callable[[Bytes], None] | None = None
    ) -> None:
        self.query = query
        self.data = data
        # Takes the reply's data on the receiving thread, which saves keeping and copying it.
        self.sink = sink
        self.done = False
        self.abandoned = False
        self.result: Any = None
        self.error: dict[str, Any] | None = None
        # A bare lock, because Ctrl-C cannot leave it in a state that blocks anybody for good.
        self._finished = threading.Lock()
        self._finished.acquire()

    def finish(self, reply: Reply) -> None:
        if self.sink is not None and reply.error is None:
            self.sink(reply.data)
        self.result, self.error, self.data, self.sink = reply.result, reply.error, b"", None
        self.done = True
        self._finished.release()

    def wait(self, timeout: float) -> bool:
        if not self.done and self._finished.acquire(timeout=timeout):
            self._finished.release()
        return self.done
