"""Transports carry a queue's frames to a server and its replies back. Each is imported on first use."""

from .._address import Address
from ._base import Transport

__all__ = ["Transport", "connect_transport"]


def connect_transport(address: Address, token: str | None) -> Transport:
    """Open a session on the server, and start the threads that serve its queue."""
    transport: Transport
    if address.scheme.startswith("grpc"):
        from ._grpc import GrpcTransport

        transport = GrpcTransport(address, token)
    else:
        from ._http import HttpTransport

        transport = HttpTransport(address, token)
    transport.start()
    return transport
