"""One session as the event loop sees it: its lease, its place in the stream and its way to the engines."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Sequence

from teletensor_proto.devices import find_device
from teletensor_proto.errors import SessionEndedError, error_from_wire, error_to_wire
from teletensor_proto.wire import Batch, Bytes, Instruction, Query, Reply

from ..engine import Close, Engine, Job, Lapse, Open, Outcome
from .bulk import settling
from .data_dir import DataDir
from .files import FileQueries, is_file_query
from .router import Router
from .sequencer import Deliver, Sequencer


class Session:
    """Used on the event loop only."""

    def __init__(self, session_id: str, engines: Sequence[Engine], data_dir: DataDir | None = None) -> None:
        self.id = session_id
        # New tensors go to the first, unless another is named.
        self.devices = [engine.device for engine in engines]
        self._engine = engines[0] if len(engines) == 1 else Router(session_id, engines)
        self.silent_seconds = 0.0
        self.lapsed = False
        # Why the session is over, once it is.
        self.end_reason: str | None = None
        self._loop = asyncio.get_running_loop()
        self._sequencer = Sequencer()
        self._jobs_running = 0
        # The stream's client counts up from 1, so the two never pick the same id.
        self._server_ids = itertools.count(-1, -1)
        self._expiries: dict[int, asyncio.TimerHandle] = {}
        self._files = FileQueries(self, data_dir)
        self._file_tasks: set[asyncio.Task[None]] = set()
        self._engine.send(Open(session_id))

    @property
    def busy(self) -> bool:
        return self._jobs_running > 0 or bool(self._file_tasks)

    def device(self, name: str | None) -> str:
        return find_device(name or self.devices[0], self.devices)

    def new_tensor_id(self) -> int:
        return next(self._server_ids)

    def renew(self) -> None:
        """The client has been heard from."""
        if self.end_reason is not None:
            raise SessionEndedError(self.end_reason)
        self.silent_seconds = 0.0
        if self.lapsed:
            self.lapsed = False
            self._engine.send(Lapse(self.id, False))

    def lapse(self) -> None:
        """From now on the engine may take this session's memory."""
        self.lapsed = True
        self._engine.send(
            Lapse(self.id, True), lambda outcome: self._loop.call_soon_threadsafe(self._reclaimed, outcome)
        )

    def end(self, reason: str) -> None:
        if self.end_reason is None:
            self.end_reason = reason
            self._engine.send(Close(self.id))
            self._sequencer.abandon(error_to_wire(SessionEndedError(reason)))
            while self._expiries:
                self._expiries.popitem()[1].cancel()

    def receive(self, batch: Batch, deliver: Deliver) -> None:
        """Take a batch from the stream. `deliver` gets its reply once it has run."""
        self.renew()
        for ready in self._sequencer.receive(batch, deliver):
            if is_file_query(ready.query):
                self._submit(Job(self.id, ready.instructions), functools.partial(self._begin_file_query, ready))
                continue
            job = Job(self.id, ready.instructions, ready.query, ready.data)
            self._submit(job, functools.partial(self._complete, ready.seq))

    def call(
        self, instructions: Sequence[Instruction], query: Query | None = None, data: Bytes = b""
    ) -> "asyncio.Future[Outcome]":
        """Queue a strict job now. The future has its outcome, or its first error."""
        self.renew()
        future: asyncio.Future[Outcome] = self._loop.create_future()
        self._submit(Job(self.id, instructions, query, data, strict=True), settling(future))
        return future

    def free(self, *tensor_ids: int) -> None:
        """Free tensors, if they exist, after the work that is queued."""
        for tensor_id in tensor_ids:
            if tensor_id in self._expiries:
                self._expiries.pop(tensor_id).cancel()
        if tensor_ids and self.end_reason is None:
            self._engine.send(Job(self.id, tensor_ids))

    def free_after(self, tensor_id: int, seconds: float) -> None:
        self._expiries[tensor_id] = self._loop.call_later(seconds, self.free, tensor_id)

    def _submit(self, job: Job, callback: Callable[[Outcome], None]) -> None:
        self._jobs_running += 1
        self._engine.send(job, lambda outcome: self._loop.call_soon_threadsafe(self._finished, callback, outcome))

    def _finished(self, callback: Callable[[Outcome], None], outcome: Outcome) -> None:
        self._jobs_running -= 1
        callback(outcome)

    def _begin_file_query(self, batch: Batch, ran: Outcome) -> None:
        async def answer() -> None:
            self._complete(batch.seq, ran if ran.error else await self._files.answer(batch.query or (), batch.data))

        task = self._loop.create_task(answer())
        self._file_tasks.add(task)
        task.add_done_callback(self._file_tasks.discard)

    def _complete(self, seq: int, outcome: Outcome) -> None:
        self._sequencer.complete(Reply(seq, *outcome))

    def _reclaimed(self, outcome: Outcome) -> None:
        self.end(error_from_wire(outcome.error or {}).message)
