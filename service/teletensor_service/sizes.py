"""Sizes as people type them."""

import re

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)(b?)|b)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """8GiB and 8G are powers of 1024, as in Docker; 8GB is a power of 1000. Raises ValueError."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 8GiB, 512MiB or 1.5GB")
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    size = int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
    if size < 1024:
        raise ValueError(f"{text!r} is only {size} bytes; give a unit, as in 8GiB")
    return size
