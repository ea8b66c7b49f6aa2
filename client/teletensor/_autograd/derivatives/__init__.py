"""The derivative of each op, a file for each family. They are made of ordinary ops, so each has a derivative too."""

from . import elementwise, layout, linalg, reduction

__all__ = ["elementwise", "layout", "linalg", "reduction"]
