import pytest

import teletensor as tt
from tests.support.relay import Relay


@pytest.fixture
def relay(server, transport):
    """A relay that the current session, `relay.session`, goes through."""
    with (
        Relay(server.port(transport)) as running,
        tt.connect(f"{transport}://127.0.0.1:{running.port}", new=True) as running.session,
    ):
        yield running
        running.flowing.set()
