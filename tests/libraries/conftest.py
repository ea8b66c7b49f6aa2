import pytest

import teletensor as tt


@pytest.fixture
def session(server):
    """One transport is enough: a library cannot tell them apart."""
    with tt.connect(server.grpc_url, new=True) as connected:
        yield connected
