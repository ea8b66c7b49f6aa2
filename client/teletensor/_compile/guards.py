"""What Python looked like when a function was recorded. A recording is replayed only while all its guards hold.

A guard refers to models and tensors weakly, so that a recording keeps none of them alive.
"""

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .._tensor import Tensor
from ..nn import _module
from .chains import Steps

PLAIN = (int, float, complex, str, bytes, np.generic, type(None))
MISSING = object()
# A longer list or dict is data, such as a vocabulary or a data set, and too slow to compare in each call.
_MOST_ITEMS, _MOST_TENSORS = 64, 4096
_DEEPEST = 8


def reference_to(value: object) -> Callable[[], Any]:
    """A weak one, where the type allows that."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def is_container(value: object) -> bool:
    # An optimizer's group is not compared whole, since its learning rate may change.
    return isinstance(value, list | tuple | dict) and type(value).__module__ != "teletensor.optim"


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """Those that are worth watching, with their keys."""
    values = container.values() if isinstance(container, dict) else container
    holds_tensors = isinstance(next(iter(values), None), Tensor | _module.Module)
    if len(container) > (_MOST_TENSORS if holds_tensors else _MOST_ITEMS):
        return ()
    return list(container.items() if isinstance(container, dict) else enumerate(container))


class _Contents(NamedTuple):
    kind: type
    length: int
    keys: list[Any]
    items: list[Any]


class _Same(NamedTuple):
    value: object


def _snapshot(value: Any, depth: int = 0) -> Any:
    """Objects count by identity, and plain values and containers by what they hold."""
    if is_container(value) and depth < _DEEPEST:
        items = dict(items_of(value))
        keys = list(items) if isinstance(value, dict) else []
        return _Contents(type(value), len(value), keys, [_snapshot(each, depth + 1) for each in items.values()])
    try:
        return _Same(value) if isinstance(value, PLAIN) else weakref.ref(value)
    except TypeError:
        return _Same(value)


def _matches(value: Any, snapshot: Any) -> bool:
    if type(snapshot) is weakref.ref:
        return snapshot() is value and value is not None
    if type(snapshot) is _Same:
        old = snapshot[0]
        # By text, 0.0 is not -0.0, and NaN is NaN.
        return value is old or (type(value) is type(old) and isinstance(old, PLAIN) and repr(value) == repr(old))
    kind, length, keys, items = snapshot
    if type(value) is not kind or len(value) != length or (keys and list(value) != keys):
        return False
    return all(map(_matches, value.values() if keys else value, items))


class Slot(NamedTuple):
    """Where a value is found, starting from an object."""

    start: Callable[[], Any]
    steps: Steps
    name: str

    def read(self) -> Any:
        value = self.start()
        try:
            for get, key in self.steps:
                value = get(value, key)
        except (AttributeError, LookupError, TypeError, ValueError):
            return MISSING
        return value


def _attributes(module: _module.Module) -> dict[str, Any]:
    """What is inside a list or dict changes without an assignment, so that is left to the guard of a slot."""
    attributes = {"training": module.training, **vars(module)}
    return {name: id(value) if isinstance(value, list | dict) else value for name, value in attributes.items()}


class Guards:
    def __init__(self) -> None:
        self._slots: dict[object, tuple[Slot, Any]] = {}
        # Both by the owner's id.
        self._modules: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}
        self._states: dict[int, tuple[weakref.ref[Any], Callable[[Any], object], object]] = {}
        # Modules are compared only after some module has changed, so that a large model costs a call nothing.
        self._verdict: tuple[object, str | None] = (None, None)
        self._owners: list[weakref.ref[Any]] = []

    def watch_slot(self, slot: Slot, value: object) -> None:
        key = id(slot.start()), slot.steps
        if key not in self._slots:
            self._slots[key] = slot, _snapshot(value)

    def watch_module(self, module: _module.Module) -> None:
        """Its own attributes, and not those of the modules below it."""
        if id(module) not in self._modules or self._modules[id(module)][0]() is not module:
            snapshots = {name: _snapshot(value) for name, value in _attributes(module).items()}
            self._modules[id(module)] = weakref.ref(module), snapshots

    def watch_state(self, owner: Any, state: Callable[[Any], object]) -> None:
        if id(owner) not in self._states or self._states[id(owner)][0]() is not owner:
            self._states[id(owner)] = weakref.ref(owner), state, state(owner)

    def finish(self) -> None:
        """Once the function has returned. What is gone by now was its own, and needs no guard."""
        self._modules = {key: each for key, each in self._modules.items() if each[0]() is not None}
        self._states = {key: each for key, each in self._states.items() if each[0]() is not None}
        self._owners = [each[0] for each in self._modules.values()] + [each[0] for each in self._states.values()]

    @property
    def are_dead(self) -> bool:
        return any(each is None for each in map(operator.call, self._owners))

    def changed(self) -> str | None:
        """The name of something that is not as it was."""
        for slot, snapshot in self._slots.values():
            if not _matches(slot.read(), snapshot):
                return slot.name
        for reference, state, expected in self._states.values():
            if (owner := reference()) is None or state(owner) != expected:
                return "an optimizer's settings or a requires_grad"
        verdict = self._verdict
        if verdict[0] is not (latest := _module.latest_change):
            verdict = self._verdict = latest, self._changed_attribute()
        return verdict[1]

    def _changed_attribute(self) -> str | None:
        for reference, snapshots in self._modules.values():
            if (module := reference()) is None:
                return "a module"
            attributes = _attributes(module)
            for name in attributes.keys() ^ snapshots.keys():
                return f"{type(module).__name__}.{name}"
            for name, value in attributes.items():
                if not _matches(value, snapshots[name]):
                    return f"{type(module).__name__}.{name}"
        return None
