"""A NumPy-like repr that fetches only the elements that it shows, in one round trip."""

import itertools
import sys
from typing import TYPE_CHECKING

import numpy as np

from teletensor_proto import dtypes

from . import _transfer

if TYPE_CHECKING:
    from ._tensor import Tensor

_PREFIX = "Tensor("


def describe(x: "Tensor") -> str:
    options = np.get_printoptions()
    edge = max(options["edgeitems"], 1)
    summarized = x.size > options["threshold"]
    cut = [summarized and length > 2 * edge for length in x.shape]
    # Each long axis shrinks to its two ends, and one element between them that NumPy prints as "...".
    shape = [2 * edge + 1 if is_cut else length for is_cut, length in zip(cut, x.shape, strict=True)]
    shown = np.zeros(shape, dtypes.widened(x.dtype))
    ends = [(slice(edge), slice(-edge, None)) if is_cut else (slice(None),) for is_cut in cut]
    corners = list(itertools.product(*ends))
    for corner, values in zip(corners, _transfer.download([x[corner] for corner in corners]), strict=True):
        shown[corner] = values
    if x.dtype == dtypes.FLOAT16:
        shown = shown.astype(x.dtype)

    threshold = 0 if summarized else sys.maxsize
    body = np.array2string(shown, separator=", ", prefix=_PREFIX, suffix=",", threshold=threshold, edgeitems=edge)
    shape_part = f"shape={x.shape}, " if any(cut) or not x.size else ""
    return f"{_PREFIX}{body}, {shape_part}dtype={x.dtype}, device={x.device!r})"
