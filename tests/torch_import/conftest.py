import pytest

import teletensor as tt


@pytest.fixture(autouse=True)
def session(server):
    import torch

    torch.manual_seed(0)
    with tt.connect(server.grpc_url, new=True) as connected:
        yield connected
