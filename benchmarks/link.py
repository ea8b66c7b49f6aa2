"""A slow link on loopback. Its relays run in a process of their own, so that they never wait for a contender's GIL."""

import functools
import multiprocessing
import re
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

from tests.support.relay import Relay

_ADDRESS = re.compile(rb"(?<=127\.0\.0\.1:)\d{5}")


class _Rerouted:
    """Stands for a relay's queue, and replaces the port of each address that is put in."""

    def __init__(self, pieces: Any, route: Callable[[int], int]) -> None:
        self._pieces, self._route = pieces, route

    def put(self, timed: tuple[float, bytes] | None) -> None:
        self._pieces.put(timed and (timed[0], _ADDRESS.sub(lambda port: b"%d" % self._route(int(port[0])), timed[1])))


class _Relay(Relay):
    def __init__(self, port: int, round_trip: Any, route: Callable[[int], int] | None) -> None:
        self._round_trip, self._route = round_trip, route
        super().__init__(port)

    _delay_seconds = property(lambda self: self._round_trip.value / 2, lambda self, ignored: None)

    def _read(self, source: Any, pieces: Any) -> None:
        super()._read(source, _Rerouted(pieces, self._route) if self._route else pieces)


def _serve(requests: Connection, round_trip: Any) -> None:
    @functools.cache
    def route(port: int, follows: bool) -> int:
        return _Relay(port, round_trip, functools.partial(route, follows=True) if follows else None).port

    while True:
        requests.send(route(*requests.recv()))


class Link:
    def __enter__(self) -> Self:
        context = multiprocessing.get_context("spawn")
        self._requests, theirs = context.Pipe()
        self._round_trip = context.RawValue("d", 0)
        self._process = context.Process(target=_serve, args=(theirs, self._round_trip), daemon=True)
        self._process.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()

    def route(self, port: int, follows: bool = False) -> int:
        """A port that leads to this one over the link.

        PyTorch RPC's ends tell each other where else to connect. With `follows`, those addresses lead over it too.
        """
        self._requests.send((port, follows))
        return int(self._requests.recv())

    def set_round_trip(self, seconds: float) -> None:
        """Half of it is added in each direction."""
        self._round_trip.value = seconds
