"""The instructions that define and call programs.

A program is a handle that holds no elements, so it is freed, routed and counted like any other. A call is one op that
may span several slices. It stops at its first failure, which marks all its outputs and all that it would write.
"""

import collections
import time
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from teletensor_proto import dtypes, wire
from teletensor_proto.errors import ArgumentError, MalformedError, ReadOnlyError, TooLargeError
from teletensor_proto.layout import Spec, dense

from ..interpreter import QUICK_WORK, Interpreter, PauseError, scalar_array
from ..marks import Failure, InheritedError, Marks, Origin, merged
from ..planner import Plans
from ..storage import Handle, HandleTable, Operand, Storage, inherited_checks
from . import blueprint
from .definition import Definition, parse
from .replay import Replay
from .workspace import Workspace

_QUICK_STEPS = 32
_IDLE_WORKSPACE_SECONDS = 60


class _Program(Marks):
    """As a mark, it keeps ops from taking its handle for a tensor."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(Failure(ArgumentError("a program is not a tensor"), Origin(None, None)))
        self.definition = definition
        self.replay: Replay | None = None
        # The layout and storage that each captured tensor was planned with.
        self.planned: list[tuple[Spec, Storage]] = []


def _fits(given: Spec, planned: Spec) -> bool:
    return given is planned or (given.shape, given.strides, given.dtype) == (
        planned.shape,
        planned.strides,
        planned.dtype,
    )


class ProgramInterpreter(Interpreter):
    def __init__(self, table: HandleTable, plans: Plans, tables: Mapping[str, HandleTable]) -> None:
        super().__init__(table, plans, tables)
        self._programs: weakref.WeakSet[_Program] = weakref.WeakSet()
        self._workspace = Workspace(table)
        self._running: Generator[None, None, None] | None = None
        self._called_at = 0.0

    def release_workspace(self, if_unused: bool = False) -> None:
        if self._workspace.arena is None or self._running is not None:
            return
        if not (if_unused and self._programs and time.monotonic() - self._called_at < _IDLE_WORKSPACE_SECONDS):
            self._unbind()
            self._workspace.release()

    def _unbind(self) -> None:
        for program in self._programs:
            if program.replay is not None:
                program.replay.unbind()

    def discard(self) -> None:
        """Drop all that has not run, and free everything."""
        self._stop()
        self.release_workspace()
        self.planner.discard()
        self.table.clear()

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def _transfer(self, name: Any, outputs: Any, operands: Any, attrs: Any, site: Any) -> None:
        if name == wire.CALL and operands and len(set(outputs)) == len(outputs):
            self._running = self._running or self._call(outputs, operands)
            try:
                next(self._running)
            except StopIteration:
                self._running = None
            else:
                raise PauseError
        elif name == wire.PROGRAM and len(outputs) == 1:
            if self.quick_only:
                raise PauseError
            self._define(outputs[0], operands, attrs)
        else:
            super()._transfer(name, outputs, operands, attrs, site)

    def _define(self, program_id: int, captured: Any, attrs: Any) -> None:
        limits, device = self.table.limits, self._backend.device
        if len(self._programs) >= limits.programs:
            raise TooLargeError(f"a session may have {limits.programs:,} compiled programs (--max-programs)")
        self._programs.add(program := _Program(parse(captured, attrs, device, limits.batch_ops)))
        self.table.handles[program_id] = Handle(Storage(marks=program), dense((), dtypes.BOOL, device))

    def _program(self, program_id: object) -> _Program:
        handle = self.table.find(program_id)
        if not isinstance(program := handle.storage.marks, _Program):
            inherited_checks([handle])
            raise MalformedError("the first operand of a call is a program")
        return program

    def _arguments(self, definition: Definition, given: Sequence[Any]) -> list[Operand]:
        if len(given) != len(definition.arguments):
            raise ArgumentError(f"the program takes {len(definition.arguments)} arguments, but got {len(given)}")
        arguments: list[Operand] = []
        for reference, spec in zip(given, definition.arguments, strict=True):
            if type(reference) is int:
                arguments.append(handle := self.table.find(reference))
                if handle.storage.marks is not None:
                    inherited_checks([handle])
                if not _fits(handle.spec, spec):
                    raise ArgumentError(
                        f"the program takes {spec.dtype} of shape {spec.shape} and strides {spec.strides}"
                    )
            elif spec.shape or isinstance(number := wire.scalar_from_wire(reference), complex):
                raise ArgumentError("only an argument that has no axes can be given as a real number")
            else:
                arguments.append(scalar_array(number, spec.dtype))
        return arguments

    def _replay(self, program: _Program, captured: list[Handle]) -> Replay:
        layouts = [(handle.spec, handle.storage) for handle in captured]
        if program.replay is None or layouts != program.planned:
            planned = blueprint.plan(program.definition, captured, self.table)
            program.replay, program.planned = Replay(planned, program.definition.arguments, self.table), layouts
        return program.replay

    def _prepare_writes(self, definition: Definition, inputs: Sequence[Any]) -> None:
        """The plan takes each argument for a tensor of its own, which matters only where one of two is written."""
        targets = [inputs[number - 1] for number in definition.written]
        if not all(type(target) is Handle for target in targets):
            raise ArgumentError("an argument that the program writes to must be a tensor")
        written = {target.storage for target in targets}
        shared = [each.storage for each in inputs[len(definition.captured) :] if type(each) is Handle]
        if shared := [storage for storage in shared if storage in written]:
            uses = collections.Counter(each.storage for each in inputs if type(each) is Handle)
            if any(uses[storage] > 1 for storage in shared):
                raise ArgumentError("an argument is a view of another input, and the program writes to one of them")
        for target in targets:
            storage = target.storage
            storage.bounds = None
            if storage.read_only:
                raise ReadOnlyError("a published tensor is read-only; write to a clone of it")
            if storage.buffer.owners > 1:
                with self.table.writing(target, replaces=False):
                    pass  # it now has a buffer of its own

    def _call(self, outputs: Sequence[int], operands: Sequence[Any]) -> Generator[None, None, None]:
        table, program = self.table, self._program(operands[0])
        definition, known = program.definition, program.replay
        is_quick = (
            known and not self.planner.run and len(known.blueprint.notes) <= _QUICK_STEPS and not definition.written
        )
        if self.quick_only and not (known and is_quick and known.blueprint.work < QUICK_WORK):
            yield
        if len(outputs) != len(definition.outputs):
            raise ArgumentError(f"the program has {len(definition.outputs)} outputs, but {len(outputs)} ids were given")
        self.planner.close()
        captured = list(map(table.find, definition.captured))
        inputs = [*captured, *self._arguments(definition, operands[1:])]
        checks = list(inherited_checks(inputs))
        replay = self._replay(program, captured)
        self._pace(replay.blueprint.work)
        if definition.written:
            self._prepare_writes(definition, inputs)
        if not self._workspace.fits(replay.nbytes):
            self._unbind()
            self._workspace.renew(replay.nbytes)
        self._called_at = time.monotonic()
        results = yield from replay.run(inputs, checks, self._workspace, lambda: self._deadline)
        table.handles.update(zip(outputs, results, strict=True))
        if self.job_checks is not None:
            self.job_checks += checks
        for handle in results if checks else ():
            handle.storage.marks = Marks(checks=merged(checks))

    def _fail(self, instruction: Any, error: Exception) -> None:
        self._stop()
        if wire.is_well_formed(instruction) and instruction[0] == wire.CALL and instruction[2]:
            if not isinstance(error, InheritedError):
                error = InheritedError(Failure(error, Origin(wire.CALL, instruction[4])))
            self._fail_writes(instruction[2], error.failure)
        super()._fail(instruction, error)

    def _fail_writes(self, operands: Sequence[Any], failure: Failure) -> None:
        handles = self.table.handles
        holder = handles.get(operands[0]) if type(operands[0]) is int else None
        if holder is not None and isinstance(program := holder.storage.marks, _Program):
            inputs = [*program.definition.captured, *operands[1:]]
            for reference in (each for at, each in enumerate(inputs, 1) if at in program.definition.written):
                target = handles.get(reference) if type(reference) is int else None
                self.table.fail_write(None if target is None or target.storage.read_only else target, failure)
