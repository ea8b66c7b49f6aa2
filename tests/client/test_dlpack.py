import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import ALL_DTYPES, LAYOUTS, assert_identical, sample

DTYPES = [dtype for dtype in ALL_DTYPES if dtype != tt.bfloat16]


def test_every_dtype_and_layout_goes_to_numpy_and_back(session):
    for dtype in DTYPES:
        for shape in ((), (0, 2), (3, 4)):
            array = sample(shape, dtype, special=True)
            assert_identical(tt.from_dlpack(array.T), array.T)
            for name, upload in LAYOUTS.items():
                assert_identical(np.from_dlpack(upload(array)), array, name)


def test_an_export_is_a_copy_that_costs_one_round_trip_and_outlives_the_tensor(session):
    x = tt.arange(3)
    array = np.from_dlpack(x, device="cpu", copy=True)
    assert session.stats().round_trips == 1
    array[0] = 7
    assert x.tolist() == [0, 1, 2]
    x.free()
    assert array.tolist() == [7, 1, 2]


def test_an_import_is_a_copy_that_does_not_wait(session):
    array = np.arange(3)
    x = tt.from_dlpack(array)
    array[0] = 7
    assert session.stats().round_trips == 0
    assert x.tolist() == [0, 1, 2]


def test_a_read_only_array_with_repeated_elements_can_be_imported(session):
    assert tt.from_dlpack(np.broadcast_to(np.arange(2), (2, 2))).tolist() == [[0, 1], [0, 1]]


def test_importing_a_tensor_leaves_it_on_the_server(session):
    x = tt.zeros(2)
    same, copy = tt.from_dlpack(x, copy=False), tt.from_dlpack(x, copy=True)
    x += 1
    assert session.stats().round_trips == 0
    assert (same.tolist(), copy.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: np.from_dlpack(tt.ones(2), copy=False), BufferError, "without a copy"),
        (lambda: np.from_dlpack(tt.ones(2, dtype=tt.bfloat16)), BufferError, "astype"),
        (lambda: tt.ones(2).__dlpack__(dl_device=(2, 0)), BufferError, "CPU memory only"),
        (lambda: tt.ones(2).__dlpack__(stream=1), BufferError, "no stream"),
        (lambda: tt.from_dlpack(np.ones(2), copy=False), BufferError, "makes a copy"),
        (lambda: tt.from_dlpack(np.array(["a"])), BufferError, "cannot take the ndarray"),
        (lambda: tt.from_dlpack(np.ones(2), device="cuda:7"), ValueError, "no device"),
        (lambda: tt.from_dlpack([1, 2]), TypeError, "use asarray"),
    ],
)
def test_what_cannot_be_exchanged_is_refused_before_any_download(call, error, message, session):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, tt.TeletensorError)
    assert session.stats().round_trips == 0


@pytest.mark.full
def test_every_dtype_goes_to_pytorch_and_back(session):
    import torch

    for dtype in DTYPES:
        array = sample((3, 4), dtype, special=True)
        theirs = torch.from_dlpack(tt.asarray(array)[::-1])
        assert_identical(theirs.numpy(), array[::-1])
        assert_identical(tt.from_dlpack(theirs.T), array[::-1].T)


@pytest.mark.full
def test_a_pytorch_tensor_that_cannot_be_exported_is_refused_with_the_reason(session):
    import torch

    with pytest.raises(BufferError, match="not bfloat16"):
        tt.from_dlpack(torch.ones(2, dtype=torch.bfloat16))
    with pytest.raises(BufferError, match="detach"):
        tt.from_dlpack(torch.ones(2, requires_grad=True))
