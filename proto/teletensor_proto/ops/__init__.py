"""The op table, a file for each family. Importing a family enters its ops in `OPS`."""

from . import creation, elementwise, fft, indexing, linalg, manipulation, nn, objects, optim, random, reduction, sorting
from .table import OPS, Call, Effect, IndexLimit, Op, Operand, find_op

__all__ = [
    "OPS",
    "Call",
    "Effect",
    "IndexLimit",
    "Op",
    "Operand",
    "creation",
    "elementwise",
    "fft",
    "find_op",
    "indexing",
    "linalg",
    "manipulation",
    "nn",
    "objects",
    "optim",
    "random",
    "reduction",
    "sorting",
]
