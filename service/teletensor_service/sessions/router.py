"""One session's way to several engines, with the interface of one.

Invariants:
- Jobs are taken in order, and each engine runs its share in order. Work on different devices overlaps.
- A move between devices, a strict job and a query over several devices park the session until they are done. They
  never hold up an engine, and nothing can change a tensor while it is being moved.
"""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import numpy as np

from teletensor_proto import dtypes, wire
from teletensor_proto.errors import TeletensorError, TooLargeError, error_to_wire
from teletensor_proto.hostdata import bytes_of, cast
from teletensor_proto.layout import Spec, dense
from teletensor_proto.ops.manipulation import TO_DEVICE
from teletensor_proto.ops.objects import UNPACK

from ..engine import Engine, Job, Mark, Message, Outcome, explained
from . import bulk
from .routes import Move, Routes, Stretch

Callback = Callable[[Outcome], object]

# Far from the ids that the session picks, which count down from -1.
_PACKED_ID = -(1 << 62)


class _Device:
    """One engine, as one session calls it from the event loop."""

    def __init__(self, session_id: str, engine: Engine) -> None:
        self._session_id = session_id
        self.engine = engine

    def run(self, job: Job) -> "asyncio.Future[Outcome]":
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome] = loop.create_future()
        self.engine.send(job, lambda outcome: loop.call_soon_threadsafe(bulk.settling(future), outcome))
        return future

    def call(
        self, instructions: Sequence[wire.Instruction], query: wire.Query | None = None, data: wire.Bytes = b""
    ) -> "asyncio.Future[Outcome]":
        return self.run(Job(self._session_id, instructions, query, data, strict=True))

    def free(self, tensor_id: int) -> None:
        self.engine.send(Job(self._session_id, (tensor_id,)))

    async def spec_of(self, tensor_id: int) -> Spec:
        outcome = await self.run(Job(self._session_id, (), (wire.DESCRIBE, (tensor_id,)), relayed=True))
        _, shape, dtype, device = outcome.result[0]
        return dense(shape, dtypes.as_dtype(dtype), device)


class Router:
    """Used on the event loop only."""

    def __init__(self, session_id: str, engines: Sequence[Engine]) -> None:
        self._session_id = session_id
        self._devices = {engine.device: _Device(session_id, engine) for engine in engines}
        self._routes = Routes(list(self._devices))
        self._jobs: collections.deque[tuple[Job, Callback]] = collections.deque()
        self._worker: asyncio.Task[None] | None = None

    def send(self, message: Message, callback: Callback = lambda outcome: None) -> None:
        if not isinstance(message, Job):
            for device in self._devices.values():
                device.engine.send(message, callback)
            return
        self._jobs.append((message, callback))
        if self._worker is None:
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._jobs:
            job, callback = self._jobs.popleft()
            started: list[asyncio.Future[Outcome]] = []
            try:
                await self._start(job, started)
            except Exception as error:
                started.append(asyncio.get_running_loop().create_future())
                started[-1].set_exception(explained(error))
            asyncio.gather(*started, return_exceptions=True).add_done_callback(_answering(callback))
        self._worker = None

    async def _start(self, job: Job, started: "list[asyncio.Future[Outcome]]") -> None:
        """Queue the job's parts. Once all in `started` are done, the last has the job's outcome."""
        for step in self._routes.steps(job.instructions, job.strict):
            if isinstance(step, Move):
                await self._move_or_mark(step, job.strict)
            else:
                started.append(self._run(job, step))
                if job.strict:
                    await started[-1]
        parts = [] if job.query is None else self._routes.parts(job.query)
        questions = [(self._devices[device], Job(job.session, (), query, job.data)) for device, query in parts]
        if len(questions) == 1:
            started.append(questions[0][0].run(questions[0][1]))
            return
        # In turn, since an error that an engine gives counts as raised, and only one can reach the client.
        whole = Outcome()
        for device, question in questions:
            whole = _joined(whole, await device.run(question))
        started.append(asyncio.get_running_loop().create_future())
        started[-1].set_result(whole)

    def _run(self, job: Job, stretch: Stretch) -> "asyncio.Future[Outcome]":
        return self._devices[stretch.device].run(Job(job.session, stretch.instructions, strict=job.strict))

    async def _move_or_mark(self, move: Move, strict: bool) -> None:
        source, target = self._devices[move.source_device], self._devices[move.target_device]
        try:
            spec = await source.spec_of(move.source_id)
            try:
                await _move(move, spec, source, target)
            except TeletensorError as error:
                error.op, error.site = TO_DEVICE.name, move.site
                raise
        except TeletensorError as error:
            with contextlib.suppress(TeletensorError):  # the session has ended
                await target.call((move.target_id,))
            if strict:
                raise
            target.engine.send(Mark(self._session_id, move.target_id, error_to_wire(error)))


async def _move(move: Move, spec: Spec, source: _Device, target: _Device) -> None:
    result = TO_DEVICE.infer((spec,), move.attrs, spec.device).outputs[0]
    if not dtypes.is_object(spec.dtype):
        await _copy(source, move.source_id, spec, target, move.target_id, result)
        return
    try:
        await source.call([(wire.PACK, (_PACKED_ID,), (move.source_id,), None, None)])
        packed = await source.spec_of(_PACKED_ID)
        await _copy(source, _PACKED_ID, packed, target, _PACKED_ID, dense(packed.shape, packed.dtype, result.device))
        attrs = {"shape": spec.shape, "dtype": dtypes.name_of(spec.dtype)}
        await target.call([(UNPACK.name, (move.target_id,), (_PACKED_ID,), attrs, None)])
    finally:
        source.free(_PACKED_ID)
        target.free(_PACKED_ID)


async def _copy(source: _Device, source_id: int, spec: Spec, target: _Device, target_id: int, result: Spec) -> None:
    async def converted() -> AsyncIterator[wire.Bytes]:
        async with contextlib.aclosing(bulk.download(source, source_id, spec, range(spec.size))) as chunks:
            async for chunk in chunks:
                if result.dtype != spec.dtype:
                    values = np.frombuffer(chunk, np.uint8).view(spec.dtype)
                    chunk = bytes_of(await asyncio.to_thread(cast, values, result.dtype))
                async for piece in bulk.pieces_of(chunk):
                    yield piece

    await bulk.upload(target, target_id, result, converted())


def _joined(whole: Outcome, part: Outcome) -> Outcome:
    if len(whole.data) + len(part.data) > wire.CHUNK_BYTES:
        raise TooLargeError(f"one batch reads at most {wire.CHUNK_BYTES} bytes")
    result = part.result
    if isinstance(whole.result, dict):
        result = {name: count + result[name] for name, count in whole.result.items()}
    elif isinstance(whole.result, list):
        whole.result.extend(result)
        result = whole.result
    return Outcome(None, result, b"".join((whole.data, part.data)))


def _answering(callback: Callback) -> Callable[["asyncio.Future[list[Any]]"], None]:
    def answer(done: "asyncio.Future[list[Any]]") -> None:
        if not done.cancelled():
            errors = [each for each in done.result() if isinstance(each, BaseException)]
            callback(Outcome(error_to_wire(explained(errors[0]))) if errors else done.result()[-1])

    return answer
