import pytest
from hypothesis import HealthCheck, settings

import teletensor as tt
from teletensor_service.backends import DeviceError, open_backend
from tests.support.host_cuda import host_cuda_backend
from tests.support.server import Server
from tests.support.variants import variant

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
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


@pytest.fixture(scope="session")
def gpu_server():
    try:
        open_backend("cuda:0")
    except DeviceError as error:
        pytest.skip(str(error))
    with Server("--memory-limit", "1GiB", device="cuda:0") as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture(params=["server", pytest.param("gpu_server", marks=pytest.mark.gpu)])
def device_session(request):
    """A fresh session on each device."""
    with tt.connect(request.getfixturevalue(request.param).grpc_url, new=True) as connected:
        yield connected


@pytest.fixture(scope="session")
def tiny_blocks_server():
    with Server(command=variant("tiny-blocks")) as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="session")
def host_cuda_server():
    host_cuda_backend()  # skips where its tools are missing
    with Server(command=variant("host-cuda")) as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture(
    params=["server", "tiny_blocks_server", "host_cuda_server", pytest.param("gpu_server", marks=pytest.mark.gpu)]
)
def any_engine(request):
    """A session on each way that the engine can run an op."""
    with tt.connect(request.getfixturevalue(request.param).grpc_url, new=True) as session:
        yield session


@pytest.fixture(scope="session")
def two_cpus_server():
    with Server("--memory-limit", "256MiB", device="cpu:0,cpu:1") as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture(params=["server", "host_cuda_server", pytest.param("gpu_server", marks=pytest.mark.gpu)])
def any_backend(request):
    with tt.connect(request.getfixturevalue(request.param).grpc_url, new=True) as session:
        yield session
