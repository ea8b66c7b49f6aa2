"""What both protocols serve, and the one check that a caller of either has to pass."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..sessions import Registry, Status
from .calls import TensorCalls
from .journal import Entry, Journal


def bearer_token(authorization: str | None) -> str | None:
    scheme, _, token = (authorization or "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


@dataclass
class Service:
    registry: Registry
    status: Status
    journal: Journal = field(default_factory=Journal)

    @contextlib.contextmanager
    def admit(self, entry: Entry, token: str | None, rated: bool = True) -> Iterator[TensorCalls]:
        """The calls of the token's tenant. Batches are not `rated`: a window and a share of the device bound them."""
        tenant = self.registry.tenants.authenticate(token)
        entry.tenant = tenant.name
        if rated:
            tenant.count_request(self.registry.limits.request_rate)
        with contextlib.closing(TensorCalls(self.registry, tenant)) as calls:
            yield calls
