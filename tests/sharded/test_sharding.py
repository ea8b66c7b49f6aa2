"""Making a sharded tensor, and getting the whole back."""

import copy
import gc

import numpy as np
import pytest

import teletensor as tt
from tests.sharded.support import DEVICES, MIB, lengths, split_at, splits
from tests.support.arrays import ALL_DTYPES, assert_identical, sample

ARRAY = sample((5, 1, 4), "float32")


@pytest.mark.parametrize(("axis", "expected"), [(0, [3, 2]), (-3, [3, 2]), (1, [1, 0]), (-1, [2, 2])])
def test_host_data_a_tensor_and_a_sharded_tensor_are_split_as_evenly_as_can_be(axis, expected):
    for source in (ARRAY, ARRAY.tolist(), tt.asarray(ARRAY, device="cpu:1"), *splits(ARRAY)):
        x = tt.shard(source, axis, DEVICES)

        assert not isinstance(x, tt.Tensor)
        assert (x.axis, lengths(x), [shard.device for shard in x.shards]) == (axis % 3, expected, DEVICES)
        assert (x.shape, x.dtype, x.ndim, x.size, x.nbytes, len(x)) == (ARRAY.shape, tt.float32, 3, 20, 80, 5)
        assert_identical(x.into_data(), ARRAY)


def test_every_dtype_comes_back():
    for dtype in ALL_DTYPES:
        array = sample((2, 3), dtype, special=True)
        x = tt.shard(array, 1, DEVICES)
        assert_identical(x.into_data(), array)
        assert_identical(x.gather().into_data(), array)
    words = tt.shard([["a", "bc", ""]], 1, DEVICES)
    assert words.into_data().tolist() == words.gather().tolist() == [["a", "bc", ""]]
    assert (words == "bc").into_data().tolist() == [[False, True, False]]


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_a_tensor_without_elements_comes_back(shape):
    x = tt.shard(np.zeros(shape), 0, DEVICES)
    assert x.into_data().shape == x.gather().into_data().shape == shape


@pytest.mark.parametrize("axis", [0, 1])
def test_shards_of_several_chunks_are_read_in_one_round_trip(axis, session):
    array = np.arange(701 * 999, dtype=np.int32).reshape(701, 999)
    x = tt.shard(array, axis, DEVICES)
    before = session.stats().round_trips
    assert np.array_equal(x.into_data(), array)
    assert session.stats().round_trips == before + 1


def test_gather_goes_to_the_first_shards_device_or_the_one_named():
    x = tt.shard(ARRAY, 0, DEVICES[::-1])
    assert (x.gather().device, x.gather("cpu:0").device) == ("cpu:1", "cpu:0")
    assert x.devices == ("cpu:1", "cpu:0")


@pytest.mark.parametrize("devices", [DEVICES, ["cpu:1"]])
def test_shard_gather_and_clone_are_copies(devices):
    source = tt.zeros(4, device="cpu:1")
    x = tt.shard(source, 0, devices)
    copies = [x.gather(), x.clone(), copy.copy(x), tt.shard(x, 0, devices)]
    x += 1
    x.shards[0][0] = 5
    assert x.into_data().tolist() == [5, 1, 1, 1]
    assert not any(each.into_data().any() for each in (source, *copies))


def test_a_shard_does_not_keep_its_source_alive_and_free_frees_all(session):
    x = tt.shard(tt.ones(MIB, dtype=tt.uint8), 0, DEVICES)
    assert session.stats().bytes_in_use == MIB
    x.free()
    assert session.stats().bytes_in_use == 0
    for use in (x.gather, x.into_data, x.sum, lambda: x + 1):
        with pytest.raises(tt.TeletensorError, match="has been freed"):
            use()


def test_temporaries_go_without_the_garbage_collector(session):
    gc.disable()
    try:
        tt.clip(tt.random.uniform(size=(4, 4), device=DEVICES) @ tt.eye(4) + 1, 0, 1).var(0).tolist()
        assert session.stats().handles == 0
    finally:
        gc.enable()


def test_nothing_waits_before_a_read(session):
    x = tt.shard(ARRAY, 0, DEVICES) * tt.random.normal(size=ARRAY.shape, device=DEVICES) + tt.ones(4)
    x -= x.mean(0)
    y = tt.shard(x @ tt.eye(4), 2, DEVICES)
    results = [y.gather(), y.var(), y.argmax(), (y @ tt.ones(4)), *tt.all_reduce(y.shards)]
    assert repr(y) == "ShardedTensor(shape=(5, 1, 4), dtype=float32, axis=2, lengths={'cpu:0': 2, 'cpu:1': 2})"
    assert session.stats().round_trips == 0
    tt.read(results)
    assert session.stats().round_trips == 1


@pytest.mark.parametrize(
    ("devices", "kind", "message"),
    [
        ([], ValueError, "needs at least one device"),
        (["cpu:0", "cpu:0"], ValueError, "each device may come once"),
        (["cpu", "cpu:0", "cpu:1"], ValueError, "each device may come once"),
        (["cpu:0", "cuda:7"], ValueError, "there is no device 'cuda:7'"),
        ([0, 1], TypeError, "a list of names"),
        (["cpu:0", None], TypeError, "a list of names"),
    ],
)
def test_a_bad_list_of_devices_is_refused_by_name(devices, kind, message):
    calls = {
        "shard": lambda: tt.shard(ARRAY, 0, devices),
        "asarray": lambda: tt.asarray(ARRAY, device=devices),
        "zeros": lambda: tt.zeros(4, device=devices),
        "eye": lambda: tt.eye(4, device=devices),
        "normal": lambda: tt.random.normal(size=4, device=devices),
        "load": lambda: tt.load("missing.npy", device=devices),
    }
    for name, call in calls.items():
        with pytest.raises(kind, match=f"^{name}: .*{message}"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tt.shard(ARRAY, 0, "cpu:0"), "shard: the devices are a list"),
        (lambda: tt.shard(ARRAY, 3, DEVICES), "shard: axis 3"),
        (lambda: tt.shard(1.5, 0, DEVICES), "shard: a 0-d tensor has no axis"),
        (lambda: tt.ShardedTensor([]), "needs at least one device"),
        (lambda: tt.ShardedTensor(ARRAY), "use tt.shard"),
        (lambda: tt.ShardedTensor([tt.ones(1), tt.ones(1)]), "each device may come once"),
        (lambda: tt.ShardedTensor([tt.ones((1, n + 1), device=DEVICES[n]) for n in (0, 1)]), "may differ only in"),
        (lambda: tt.ShardedTensor([tt.asarray([1], device="cpu:0"), tt.ones(1, device="cpu:1")]), "may differ only"),
    ],
)
def test_what_cannot_be_sharded_is_refused(call, message):
    with pytest.raises(tt.TeletensorError, match=message):
        call()


def test_a_sharded_tensor_stays_with_its_session(two_cpus_server):
    x = tt.shard(ARRAY, 0, DEVICES)
    with tt.connect(two_cpus_server.grpc_url, new=True) as other:
        assert_identical((tt.ones_like(x) * x + [0.0]).into_data(), ARRAY)
        assert x.argmax().item() == ARRAY.argmax()
        assert other.stats().ops == 0
        for foreign in (tt.ones(4), tt.shard(ARRAY, 0, DEVICES)):
            with pytest.raises(ValueError, match="different sessions"):
                x + foreign


def test_an_error_in_one_shard_reaches_all_that_is_computed_from_it():
    good = split_at(np.ones(4), 0, 2)
    x = tt.ShardedTensor([good.shards[0], good.shards[1][tt.asarray([0, 1], device="cpu:1") + 1]])
    for result in (x + 1, x.sum(), x.gather(), x @ good, *tt.all_reduce(x.shards)):
        with pytest.raises(IndexError):
            result.into_data()
