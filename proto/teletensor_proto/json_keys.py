"""`json.loads` keeps the last of a repeated key, and so loses the others without a word."""

from collections.abc import Callable
from typing import Any


def unique_keys(refusal: Callable[[str], Exception]) -> Callable[[list[tuple[str, Any]]], dict[str, Any]]:
    """An `object_pairs_hook` that raises what `refusal` makes of the first repeated key."""

    def hook(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields:
                raise refusal(key)
            fields[key] = value
        return fields

    return hook
