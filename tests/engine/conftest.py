import pytest

import teletensor as tt


@pytest.fixture(
    params=["server", "tiny_blocks_server", "host_cuda_server", pytest.param("gpu_server", marks=pytest.mark.gpu)]
)
def any_engine(request):
    """A session on each way that the engine can run an op."""
    with tt.connect(request.getfixturevalue(request.param).grpc_url, new=True) as session:
        yield session
