"""Reads a pickle as data. Python's own unpickler is not used, so nothing that a file names is imported or called.

Invariants:
- A global is only ever a name, which the caller's `Vocabulary` refuses or gives a meaning to.
- No container from the file is hashed, compared or printed, so no nesting can overflow the stack here.
- Time and memory are bounded by the limits on bytes and on opcodes.
"""

import itertools
import pickletools
from typing import Any, Protocol

from ..errors import FileFormatError, TeletensorError, format_bytes
from .entries import MAX_HEADER_BYTES
from .streams import File

# A tensor takes about 30.
_MOST_OPCODES = 1 << 22

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Container:
    """A "list" or a "set" of its items; or a "dict" or an "object", whose items are keys and values in turn."""

    __slots__ = ("items", "kind")

    def __init__(self, kind: str, items: list[Any]) -> None:
        self.kind = kind
        self.items = items


class Vocabulary(Protocol):
    def find(self, name: str) -> object:
        """What stands for a global, such as "collections.OrderedDict"."""

    def call(self, function: object, arguments: tuple[Any, ...]) -> object:
        """What stands for the result of calling something that `find` gave, or of making an instance of it."""

    def persistent(self, reference: object) -> object:
        """What stands for something that is stored outside the pickle."""


class _Limited:
    """A file from which a made-up length cannot read much."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._left = MAX_HEADER_BYTES

    def read(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise FileFormatError(f"its pickle is over the limit of {format_bytes(MAX_HEADER_BYTES)}")
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(min(self._left, 1024))
        self._left -= len(line)
        return line


class _Machine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())

    def _add(self, items: list[Any], *kinds: str) -> None:
        target = self.stack[-1]
        if not isinstance(target, Container) or target.kind not in kinds or ("dict" in kinds and len(items) % 2):
            raise ValueError(f"it adds items to what is no {kinds[0]}")
        target.items += items

    def _build(self, state: object) -> None:
        """An object's state is its attributes. A dict's, such as the `_metadata` of a state dict, is dropped."""
        target = self.stack[-1]
        if isinstance(target, Container) and target.kind == "object" and not target.items:
            target.items = state.items if isinstance(state, Container) and state.kind == "dict" else ["state", state]
        elif not (isinstance(target, Container) and target.kind == "dict"):
            raise ValueError("it sets the state of what has none")

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._pop_marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                stack.append(Container(opcode.removeprefix("EMPTY_").lower(), []))
            case "APPEND":
                self._add(self._pop(1), "list")
            case "APPENDS" | "ADDITEMS":
                self._add(self._pop_marked(), "list", "set")
            case "SETITEM":
                self._add(self._pop(2), "dict")
            case "SETITEMS":
                self._add(self._pop_marked(), "dict")
            case "GLOBAL" | "INST":
                stack.append(self._vocabulary.find(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(self._vocabulary.find(".".join(self._pop(2))))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._vocabulary.call(*self._pop(2)))
            case "BINPERSID":
                stack.append(self._vocabulary.persistent(stack.pop()))
            case "BUILD":
                self._build(stack.pop())
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it has the opcode {opcode}, which tensors and plain containers do not need")


def read(file: File, vocabulary: Vocabulary) -> Any:
    """The next pickle in the file, as scalars, tuples, containers and what the vocabulary gives."""
    machine = _Machine(vocabulary)
    try:
        opcodes = pickletools.genops(_Limited(file))  # type: ignore[arg-type]
        for opcode, argument, _ in itertools.islice(opcodes, _MOST_OPCODES):
            machine.step(opcode.name, argument)
            if opcode.name == "STOP":
                return machine.stack.pop()
    except TeletensorError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise FileFormatError(f"its pickle is truncated or damaged: {str(error)[:200]}") from None
    raise FileFormatError(f"its pickle has more than the limit of {_MOST_OPCODES:,} opcodes")
