"""Sessions: leases, sequence numbers and ids, and the route from a session to its device's engine."""

from .registry import Registry
from .session import Session

__all__ = ["Registry", "Session"]
