import contextlib

import numpy as np
import pytest

from tests.api.callers import GrpcCaller, HttpCaller, assert_same


@contextlib.contextmanager
def _in_a_session(caller):
    with caller.connection:
        session = caller.session = caller.open_session()
        yield caller
        caller.close_session(session)


@pytest.fixture
def http(server):
    with _in_a_session(HttpCaller(server)) as caller:
        yield caller


@pytest.fixture
def rpc(server):
    with _in_a_session(GrpcCaller(server)) as caller:
        yield caller


@pytest.fixture
def api(request, transport):
    """Each protocol in turn, in a session of its own."""
    return request.getfixturevalue({"http": "http", "grpc": "rpc"}[transport])


@pytest.fixture
def untouched():
    """A `with` block that gets a 2 by 3 tensor, and must leave the session exactly as it found it."""

    @contextlib.contextmanager
    def guard(caller):
        values = np.arange(6, dtype="float32").reshape(2, 3)
        tensor = caller.create(values)
        before = caller.held()
        yield tensor
        assert caller.held() == before
        assert_same(caller.read(tensor), values)

    return guard
