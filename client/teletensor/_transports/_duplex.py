"""A socket that one thread reads while another writes."""

import contextlib
import selectors
import socket
import ssl
import threading
from collections.abc import Callable
from typing import Any

from teletensor_proto.wire import Bytes

# The other thread may take in the very bytes that this one waits for, as when TLS renews its keys.
_RETRY_SECONDS = 0.25
# A poll takes no file descriptor of its own, and unlike a select takes those above 1,023.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Duplex:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._is_secure = isinstance(connection, ssl.SSLSocket)
        # OpenSSL lets one thread at a time use a connection, so there each waits outside of it.
        self._turn = threading.Lock()
        connection.setblocking(not self._is_secure)

    def receive_into(self, space: memoryview) -> int:
        return self._in_turn(self._socket.recv_into, space) if self._is_secure else self._socket.recv_into(space)

    def send(self, data: Bytes) -> None:
        if not self._is_secure:
            self._socket.sendall(data)
            return
        rest = memoryview(data)
        while rest:
            rest = rest[self._in_turn(self._socket.send, rest) :]

    def cut(self) -> None:
        """For any thread. It ends the calls of the others."""
        with contextlib.suppress(OSError):
            # Not the method of a TLS socket, which would take its state away from the thread that reads it.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _in_turn(self, call: Callable[[Any], int], buffer: memoryview) -> int:
        while True:
            try:
                with self._turn:
                    return call(buffer)
            except ssl.SSLWantReadError:
                event = selectors.EVENT_READ
            except ssl.SSLWantWriteError:
                event = selectors.EVENT_WRITE
            with _Selector() as selector:
                selector.register(self._socket, event)
                selector.select(_RETRY_SECONDS)
