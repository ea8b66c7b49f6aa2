"""A TCP relay on loopback that can delay, stall and cut what passes through it."""

import contextlib
import queue
import socket
import threading
import time


class Relay:
    def __init__(self, target_port, delay_seconds=0.0):
        self._target = ("127.0.0.1", target_port)
        self._delay_seconds = delay_seconds
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._cut = []
        self.port = self._listener.getsockname()[1]
        self.bytes_to_client = 0
        # Cleared, the relay passes nothing on but keeps its connections.
        self.flowing = threading.Event()
        self.flowing.set()
        # Cut every connection once this many more bytes have passed, in either direction.
        self.cut_after_bytes = None
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.flowing.set()
        self._sockets.append(self._listener)
        self.cut()
        for connection in self._sockets:
            connection.close()

    def cut(self):
        self.cuts += 1
        self._cut = list(self._sockets)
        for connection in self._cut:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self._sockets.append(client)
                server = socket.create_connection(self._target)
                self._sockets.append(server)
                for source, sink in ((client, server), (server, client)):
                    pieces = queue.SimpleQueue()
                    threading.Thread(target=self._read, args=(source, pieces), daemon=True).start()
                    threading.Thread(target=self._write, args=(sink, pieces, sink is client), daemon=True).start()

    def _read(self, source, pieces):
        with contextlib.suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while piece := source.recv(1 << 18):
                pieces.put((time.monotonic() + self._delay_seconds, piece))
        pieces.put(None)
        # Closed by its only reader: a thread that reads a closed socket may get the next one with its number.
        if source in self._cut:
            source.close()

    def _write(self, sink, pieces, to_client):
        with contextlib.suppress(OSError):
            for due, piece in iter(pieces.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                self.flowing.wait()
                if (left := self.cut_after_bytes) is not None:
                    self.cut_after_bytes = left - len(piece) if left > len(piece) else None
                    if left <= len(piece):
                        sink.sendall(piece[:left])
                        self.cut()
                self.bytes_to_client += len(piece) if to_client else 0
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)
