"""Reads from a function's bytecode what it looks up, as chains such as `self.layers[0].weight`."""

import dis
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

# `getattr` or `getitem`, and its second argument.
Step: TypeAlias = tuple[Callable[[Any, Any], Any], Any]
Steps: TypeAlias = tuple[Step, ...]

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}


class Start(enum.Enum):
    GLOBAL = enum.auto()
    # A local variable, or one of an enclosing function.
    VARIABLE = enum.auto()
    EXPRESSION = enum.auto()


class Chain(NamedTuple):
    start: Start
    name: str
    steps: Steps


def _chains(code: types.CodeType) -> Iterator[Chain]:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    chain, at = Chain(Start.EXPRESSION, "", ()), 0
    while at < len(instructions) - 1:
        this, following = instructions[at : at + 2]
        at += 1
        if this.is_jump_target:  # as after `a if b else c`, where the value has several sources
            yield chain
            chain = Chain(Start.EXPRESSION, "", ())
        is_subscript = following.opname == "BINARY_SUBSCR" or (following.opname, following.argrepr) == (
            "BINARY_OP",
            "[]",
        )
        if this.opname in _ATTRIBUTES:
            chain = chain._replace(steps=(*chain.steps, (getattr, this.argval)))
        elif is_subscript and not following.is_jump_target and _is_key(this):
            chain = chain._replace(steps=(*chain.steps, (operator.getitem, this.argval)))
            at += 1
        else:
            yield chain
            chain = Chain(Start.EXPRESSION, "", ())
            if this.opname in _GLOBALS:
                chain = Chain(Start.GLOBAL, this.argval, ())
            elif "LOAD_FAST" in this.opname or this.opname.endswith("_DEREF"):
                # Since Python 3.13, one instruction may name two variables.
                *others, name = this.argval if isinstance(this.argval, tuple) else (this.argval,)
                yield from (Chain(Start.VARIABLE, other, ()) for other in others)
                chain = Chain(Start.VARIABLE, name, ())
    yield chain
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _chains(constant)


def _is_key(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(instruction.argval, int | str)


@functools.lru_cache(maxsize=1024)
def chains_of(code: types.CodeType) -> tuple[Chain, ...]:
    """With those of the functions and comprehensions inside it."""
    return tuple(dict.fromkeys(each for each in _chains(code) if each.name or each.steps))
