import pytest
from hypothesis import HealthCheck, settings

import teletensor as tt
from teletensor_service.backends import DeviceError, open_backend
from tests.support.server import Server

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server():
    """A CPU server that tests share. It must never log an unexpected error."""
    with Server("--memory-limit", "1GiB") as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture(params=["grpc", "http"])
def transport(request):
    return request.param


@pytest.fixture
def session(server, transport):
    """A fresh session over each transport, in which new tensors are made."""
    with tt.connect(server.url(transport), new=True) as connected:
        yield connected


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device_server(request):
    if request.param == "cpu":
        yield request.getfixturevalue("server")
        return
    try:
        open_backend(request.param)
    except DeviceError as error:
        pytest.skip(str(error))
    with Server("--memory-limit", "1GiB", device=request.param) as running:
        yield running


@pytest.fixture
def device_session(device_server):
    """A fresh session on each device."""
    with tt.connect(device_server.grpc_url, new=True) as connected:
        yield connected
