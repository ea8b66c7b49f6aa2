"""Measures how deep JSON is nested without parsing it, since the parser has no limit that can be set."""

import json

import numpy as np

_OTHER_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_AT_ONCE = 1 << 20


def is_deeper(text: bytes | bytearray, limit: int) -> bool:
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    if not (encoding := json.detect_encoding(text)).startswith("utf-8"):
        text = text.decode(encoding, "replace").encode()
    marks = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _OTHER_BYTES), np.uint8)
    depth = quotes = 0
    for start in range(0, marks.size, _AT_ONCE):
        piece = marks[start : start + _AT_ONCE]
        quotes_so_far = quotes + np.cumsum(piece == ord('"'))
        depths = depth + np.cumsum(np.where(quotes_so_far & 1, 0, _STEPS[piece]))
        if depths.max() > limit:
            return True
        depth, quotes = int(depths[-1]), int(quotes_so_far[-1])
    return False
