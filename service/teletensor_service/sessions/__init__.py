"""Tenants and their sessions: leases, sequence numbers, ids, published values, and the route to each engine."""

from .fleet import Fleet
from .leased import LeasedSession
from .registry import Registry
from .session import Session
from .status import Status
from .tenants import Tenant, Tenants

__all__ = ["Fleet", "LeasedSession", "Registry", "Session", "Status", "Tenant", "Tenants"]
