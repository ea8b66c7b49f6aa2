"""Takes arguments and results apart into their tensors and all the rest."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from teletensor_proto.errors import DTypeError, TooLargeError

from .._tensor import Tensor

# None stands for the next tensor. Anything else is (kind, what it takes to build one, ...). It can be hashed.
Structure: TypeAlias = Any

_DEEPEST = 32


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, type)


def flatten(value: Any, leaves: list[Any], depth: int = 0) -> Structure:
    """Tensors and arrays are added to `leaves`."""
    kind = type(value)
    if isinstance(value, Tensor) or is_array(value):
        leaves.append(value)
        return None
    if depth > _DEEPEST:
        raise TooLargeError(f"a value is nested more than {_DEEPEST} deep, or contains itself", "compile")
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return kind, None, tuple([flatten(item, leaves, depth + 1) for item in value])
    if isinstance(value, Mapping):
        return kind, tuple(value), tuple([flatten(item, leaves, depth + 1) for item in value.values()])
    if not isinstance(value, Hashable):
        raise DTypeError(
            f"takes and gives tensors, lists, tuples, dicts and hashable values, not a {kind.__name__}", "compile"
        )
    # By text, 0.0 is not -0.0, and NaN is NaN.
    return (kind, _Number(value)) if isinstance(value, float | complex) else (kind, value)


class _Number(str):
    value: float | complex

    def __new__(cls, value: float | complex) -> "_Number":
        text = super().__new__(cls, repr(value))
        text.value = value
        return text


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if len(structure) == 2:
        return structure[1].value if type(structure[1]) is _Number else structure[1]
    kind, keys, parts = structure
    items = [rebuild(part, leaves) for part in parts]
    if keys is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    mapping = dict(zip(keys, items, strict=True))
    try:
        return mapping if kind is dict else kind(mapping)
    except TypeError:  # such as a defaultdict
        return mapping


def constants(structure: Structure) -> Iterator[Any]:
    """All that is neither a tensor nor a container."""
    if structure is not None and len(structure) == 2:
        yield structure[1]
    elif structure is not None:
        for part in structure[2]:
            yield from constants(part)


def paths(structure: Structure, prefix: Sequence[str] = ()) -> Iterator[str]:
    """A dotted name for each tensor."""
    if structure is None:
        yield ".".join(prefix)
    elif len(structure) == 3:
        kind, keys, parts = structure
        for key, part in zip(keys or getattr(kind, "_fields", range(len(parts))), parts, strict=True):
            yield from paths(part, (*prefix, str(key)))
