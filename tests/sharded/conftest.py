import gc

import pytest

import teletensor as tt


@pytest.fixture(autouse=True)
def session(two_cpus_server):
    """Each test has a session of its own, and must leave nothing on either device."""
    with tt.connect(two_cpus_server.grpc_url, new=True) as connected:
        yield connected
        # A caught error's traceback keeps the tensors in its frames. A full collection is slow, so it comes last.
        for generation in (1, 2):
            gc.collect(generation)
            if not (stats := connected.stats()).handles:
                break
        assert (stats.handles, stats.bytes_in_use) == (0, 0)
