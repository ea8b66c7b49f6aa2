import contextlib

import numpy as np
import pytest

import teletensor as tt

DEVICES = ["cpu:0", "cpu:1"]
MIB = 1 << 20


def split_at(array, axis, at, devices=DEVICES):
    """Sharded so that the first device has the first `at` positions."""
    parts = np.split(array, [at], axis)
    return tt.ShardedTensor([tt.asarray(part, device=name) for part, name in zip(parts, devices, strict=True)], axis)


def splits(array):
    """Along each axis: unevenly on the devices in reverse, and with either shard empty."""
    for axis, length in enumerate(array.shape):
        yield split_at(array, axis, length // 2, DEVICES[::-1])
        yield split_at(array, axis, length if axis % 2 else 0)


def lengths(x):
    return [shard.shape[x.axis] for shard in x.shards]


def values_of(results):
    """Those of ordinary and sharded tensors, in one round trip."""
    groups = [x.shards if isinstance(x, tt.ShardedTensor) else (x,) for x in results]
    arrays = iter(tt.read([each for group in groups for each in group]))
    return [
        np.concatenate([next(arrays) for _ in x.shards], x.axis) if isinstance(x, tt.ShardedTensor) else next(arrays)
        for x in results
    ]


@contextlib.contextmanager
def says_gather(op=""):
    with pytest.raises(TypeError, match=rf"^{op}.*gather\(\) it first") as raised:
        yield
    assert isinstance(raised.value, tt.TeletensorError)
