"""Finds the variables, attributes and modules that a function can reach, and guards them. It runs none of their code.

It follows each chain of look-ups in the function, and in the functions that those lead to. Where a chain ends, its
value is *loose*: it may be passed anywhere. So every chain whose start is unknown, such as a parameter, is tried on it.
Guarding only what is named keeps a counter beside the model from making the function record again.
"""

import builtins
import collections
import functools
import inspect
import operator
import os
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

from .._tensor import Tensor
from ..nn._module import Module
from .chains import Start, Step, Steps, chains_of
from .guards import MISSING, PLAIN, Guards, Slot, is_container, items_of, reference_to

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_OURS = __name__.partition(".")[0]
# What Python or a module calls without naming it.
_IMPLIED = ("forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__enter__", "__init__")
# A list that is only added to, such as a log, changes no result.
_ADDING = {(getattr, "append"), (getattr, "extend")}
_LONGEST_PATH = 8


def _package_of(value: object) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _wrapped_by(value: object) -> Any:
    return inspect.getattr_static(value, "__wrapped__", None)


def _slot_in(holder: object, slot: Slot | None, step: Step) -> Slot:
    """A list or dict cannot be referred to weakly, so its items are found by way of its own slot."""
    get, key = step
    name = (slot.name if slot else type(holder).__name__) + (f".{key}" if get is getattr else f"[{key!r}]")
    if slot is not None and is_container(holder):
        return Slot(slot.start, (*slot.steps, step), name)
    return Slot(reference_to(holder), (step,), name)


class _Search:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        # Installed packages whose code is read like the program's own: the function's, and its modules'.
        self._packages: set[str] = set()
        self._pending: list[tuple[Any, Slot | None, Steps]] = []
        self._loose: dict[int, tuple[Any, Slot | None]] = {}
        self._loose_chains: dict[Step, set[Steps]] = collections.defaultdict(set)
        self._read: set[tuple[int, int]] = set()
        self._trees: set[int] = set()

    def run(self, function: Any, arguments: Iterable[object]) -> None:
        inner = function.func if isinstance(function, functools.partial) else function
        self._packages.add(_package_of(inner))
        self._pending += [(each, None, ()) for each in (*arguments, function)]
        while self._pending:
            value, slot, steps = self._pending.pop()
            if isinstance(value, (*PLAIN, Tensor)) or value is MISSING:
                continue
            if isinstance(value, types.ModuleType | type) and not self._is_own(value):
                continue
            if isinstance(value, Module):
                self._add_tree(value)
            if steps:
                self._follow(value, slot, steps)
            else:
                self._let_loose(value, slot)

    def _is_own(self, value: Any) -> bool:
        """Libraries are left out: their state is large, and changes for reasons of its own."""
        package = _package_of(value)
        if isinstance(value, types.FunctionType):  # `wraps` has changed its __module__
            package, file = str(value.__globals__.get("__name__")).partition(".")[0], value.__code__.co_filename
        else:
            home = value if isinstance(value, types.ModuleType) else sys.modules.get(package)
            file = getattr(home, "__dict__", {}).get("__file__") or ""
        if package == _OURS or package in sys.stdlib_module_names:
            return False
        return package in self._packages or not file.startswith(_INSTALLED)

    def _add_tree(self, module: Module) -> None:
        if id(module) not in self._trees:
            self._trees.add(id(module))
            self._packages.update(_package_of(each) for each in type(module).__mro__ if issubclass(each, Module))
            self._guards.watch_module(module)
            self._pending += [(each, None, ()) for each in (module, *module.children())]

    def _visit(self, slot: Slot, steps: Steps, is_guarded: bool = False) -> None:
        value = slot.read()
        if not is_container(value):
            if not is_guarded and not (isinstance(value, types.ModuleType) and not self._is_own(value)):
                self._guards.watch_slot(slot, value)
        elif not steps or not self._leads_into(value, steps[0]):
            if steps and steps[0] in _ADDING:
                return
            self._guards.watch_slot(slot, value)
        self._pending.append((value, slot, steps))

    def _leads_into(self, container: Any, step: Step) -> bool:
        """Whether the step takes one item, which is then all that matters."""
        if step[0] is getattr:
            return step[1] in getattr(type(container), "_fields", ())
        if isinstance(container, dict):
            return step[1] in container
        return isinstance(step[1], int) and -len(container) <= step[1] < len(container)

    def _follow(self, value: Any, slot: Slot | None, steps: Steps) -> None:
        step, rest = steps[0], steps[1:]
        get, name = step
        if isinstance(value, list | tuple | dict) and self._leads_into(value, step):
            self._visit(_slot_in(value, slot, step), rest)
            return
        found = inspect.getattr_static(value, name, MISSING) if get is getattr else MISSING
        is_own_attribute = get is getattr and not isinstance(value, type) and name in getattr(value, "__dict__", ())
        if found is MISSING or (is_container(value) and not is_own_attribute):
            self._let_loose(value, slot)
            if isinstance(value, types.ModuleType):
                return
        elif is_own_attribute or isinstance(found, types.MemberDescriptorType) or not hasattr(type(found), "__get__"):
            is_guarded = isinstance(value, Module) and (is_own_attribute or name == "training")
            self._visit(_slot_in(value, slot, step), rest, is_guarded)
            return
        if get is getattr:
            self._read_methods(value, name)
        self._add_loose_chain(rest)

    def _read_methods(self, value: Any, name: str) -> None:
        """Also those that are overridden, which `super()` reaches."""
        for kind in (value if isinstance(value, type) else type(value)).__mro__:
            method = vars(kind).get(name)
            if isinstance(method, staticmethod):
                self._read_function(method.__func__, MISSING)
            elif isinstance(method, classmethod):
                self._read_function(method.__func__, value if isinstance(value, type) else type(value))
            elif method is not None:
                function = method.fget if isinstance(method, property) else method
                self._read_function(function, MISSING if isinstance(value, type) else value)

    def _let_loose(self, value: Any, slot: Slot | None) -> None:
        if id(value) in self._loose:
            return
        self._loose[id(value)] = value, slot
        if is_container(value):
            if slot is None or len(slot.steps) < _LONGEST_PATH:
                for key, item in items_of(value):
                    if not isinstance(item, (*PLAIN, Tensor)):
                        self._pending.append((item, _slot_in(value, slot, (operator.getitem, key)), ()))
        elif isinstance(value, types.MethodType):
            self._read_function(value.__func__, value.__self__)
            if isinstance(value.__self__, Module):
                self._add_tree(value.__self__)
        elif isinstance(value, functools.partial):
            self._pending += [(each, None, ()) for each in (value.func, *value.args, *value.keywords.values())]
        elif isinstance(value, types.FunctionType):
            self._read_function(value, MISSING)
        else:
            self._pending.append((_wrapped_by(value), None, ()))
            for name in _IMPLIED:
                if name != "__init__" or isinstance(value, type):
                    self._read_methods(value, name)
            if isinstance(value, Module):
                self._pending.append((vars(value).get("forward"), None, ()))
            for chains in list(self._loose_chains.values()):
                self._try(value, slot, list(chains))

    def _add_loose_chain(self, steps: Steps) -> None:
        if steps and steps not in self._loose_chains[steps[0]]:
            self._loose_chains[steps[0]].add(steps)
            for value, slot in list(self._loose.values()):
                if not is_container(value) and not isinstance(value, types.FunctionType | types.MethodType):
                    self._try(value, slot, [steps])

    def _try(self, value: Any, slot: Slot | None, chains: list[Steps]) -> None:
        """The chains have the same first step."""
        get, key = chains[0][0]
        if get is getattr:
            fits = key in getattr(value, "__dict__", ()) or hasattr(
                value if isinstance(value, type) else type(value), key
            )
        else:
            fits = isinstance(value, dict) and key in value
        if fits:
            self._pending += [(value, slot, steps) for steps in chains]

    def _read_function(self, function: Any, instance: Any) -> None:
        if (id(function), id(instance)) in self._read:
            return
        self._read.add((id(function), id(instance)))
        if (wrapped := _wrapped_by(function)) is not None:
            if instance is MISSING:
                self._pending.append((wrapped, None, ()))
            else:
                self._read_function(wrapped, instance)
        if not isinstance(function, types.FunctionType) or not self._is_own(function):
            return
        code, start = function.__code__, reference_to(function)
        own_name = code.co_varnames[0] if instance is not MISSING and code.co_argcount else None
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for at, default in enumerate(defaults):
            if not isinstance(default, (*PLAIN, Tensor)):
                self._visit(Slot(reference_to(default), (), f"default {at} of {function.__name__}"), ())
        if own_name is None or "super" in code.co_names:
            self._pending.append((instance, None, ()))
        for kind, name, steps in chains_of(code):
            if kind is Start.GLOBAL:
                if name in function.__globals__ or not hasattr(builtins, name):
                    self._visit(Slot(reference_to(function.__globals__), ((operator.getitem, name),), name), steps)
            elif name in code.co_freevars:
                at = code.co_freevars.index(name)
                path = (getattr, "__closure__"), (operator.getitem, at), (getattr, "cell_contents")
                self._visit(Slot(start, path, name), steps)
            elif name == own_name:
                self._pending.append((instance, None, steps))
            else:
                self._add_loose_chain(steps)


def guards_for(function: Any, arguments: Iterable[object]) -> Guards:
    """`arguments` are those that are no tensors."""
    guards = Guards()
    _Search(guards).run(function, arguments)
    return guards
