import numpy as np
import pytest

from teletensor_service.backends.cpu import CpuBackend


@pytest.fixture(autouse=True)
def _without_float_warnings():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(scope="module")
def compiled():
    """A backend that compiles each graph before its first run."""
    backend = CpuBackend(3)
    backend.builder.at_once = True
    return backend


@pytest.fixture(scope="module")
def uncompiled():
    """One with the library of kernels, but to which no graph is ever hot."""
    backend = CpuBackend(2)
    backend.builder.request = lambda variant: None
    return backend


@pytest.fixture(scope="module")
def plain():
    """One without a compiler."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TELETENSOR_CC", "none")
        return CpuBackend(2)
