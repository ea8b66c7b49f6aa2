"""The CPU backend: NumPy's own loops, run block by block on all cores."""

from .backend import CpuBackend

__all__ = ["CpuBackend"]
