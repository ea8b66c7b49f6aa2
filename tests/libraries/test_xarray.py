import numpy as np
import pytest
import xarray as xr

import teletensor as tt
from tests.libraries.calls import run

QUEUED = [
    "a * 2 + a.mean('time')",
    "a + a.T",
    "a + a.isel(time=slice(2, None))",
    "np.exp(a)",
    "np.maximum(a, a.T * 2)",
    "(a > 0) & a.notnull()",
    *(f"a.{name}('time')" for name in ("sum", "prod", "mean", "min", "max", "median", "var", "count", "cumsum")),
    "a.std('place', ddof=1)",
    "a.mean()",
    "a.sum('time', skipna=False)",
    "a.sum('time', min_count=6)",
    "a.sel(time=20)",
    "a.sel(time=[30, 10], place=slice('b', 'c'))",
    "a.isel(time=[0, 2], place=[1, 3])",
    "a.groupby('season').mean()",
    "a.groupby('season') - a.groupby('season').mean()",
    "a.coarsen(time=2).mean()",
    "a.where(a > 0)",
    "a.fillna(0).dot(a.fillna(1), dim='place')",
    "a.shift(time=1).diff('time')",
    "a.reindex(time=[0, 5, 10])",
    "a.stack(both=('place', 'time'))",
    "a.round(1).clip(0, 1)",
    "xr.concat([a, a], 'time')",
]
WAIT_ONCE = [
    "a.argmax('time')",
    "a.idxmax('time')",
    "a.dropna('time')",
    "a.quantile(0.3, 'time')",
    "a.weighted(a.fillna(1) ** 2).mean('time')",
]


def labelled(data):
    coords = {"time": np.arange(6) * 10, "place": list("abcd"), "season": ("time", [0, 1, 0, 1, 2, 2])}
    return xr.DataArray(data, coords, ("time", "place"))


@pytest.mark.parametrize("call", QUEUED + WAIT_ONCE)
def test_a_data_array_keeps_its_tensor_and_gives_what_it_gives_for_an_array(call, session):
    outcome = run(f"(lambda a: {call})(labelled(gaps)).data", {"np": np, "xr": xr, "labelled": labelled}, session)
    outcome.check("Tensor", call in WAIT_ONCE)


def test_assigning_by_label_writes_to_the_tensor(session):
    x = tt.zeros((6, 4))
    labelled(x).loc[10, "b"] = 5
    assert (x[1, 1].item(), x.sum().item()) == (5, 5)


def test_values_and_printing_download_once_each(session):
    a = labelled(tt.full((6, 4), 7.5))
    assert (type(a.values), "7.5" in repr(a)) == (np.ndarray, True)
    assert session.stats().round_trips == 2
