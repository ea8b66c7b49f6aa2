"""`tt.profile`."""

import itertools
import json
import operator
import sys

import numpy as np
import pytest

import teletensor as tt


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


def test_it_counts_ops_bytes_round_trips_and_live_tensors_by_line(session, capsys):
    before = tt.ones(100)
    with tt.profile() as p:
        x, upload = tt.asarray(np.ones(1 << 20, np.float32)), here()
        y, made = (tt.tanh(x * 2 + 1), here())
        views = [y[:5], y[5:], before[1:]]
        for view in views:
            view[0].item()
        reads = here(-1)
        tt.asarray([1, 2]).prefetch()
        y.into_data()
        download = here(-1)
        del y
    assert {name: count for name, (count, _) in p.ops.items() if name in ("tanh", "multiply", "upload")} == {
        "tanh": 1,
        "multiply": 1,
        "upload": 2,
    }
    assert (p.bytes_uploaded, p.bytes_downloaded) == ((4 << 20) + 16, (4 << 20) + 12 + 16)
    assert {line: count for line, (count, _) in p.round_trips.items()} == {upload: 1, reads: 3, download: 1}
    assert p.live == {upload: (1, 4 << 20), made: (1, 4 << 20)}
    assert 0 < sum(seconds for _, seconds in p.ops.values()) < p.seconds
    assert capsys.readouterr().out == f"{p}\n"
    assert all(words in str(p) for words in ("4.0 MiB uploaded", "tanh", reads, made))


def test_what_backward_has_saved_is_live_and_the_trace_has_every_device(two_cpus_server, tmp_path):
    with tt.connect(two_cpus_server.grpc_url, new=True), tt.profile(quiet=True) as p:
        weight, first = tt.ones(256).requires_grad_(), here()
        loss, second = tt.exp(weight).sum(), here()
        tt.compile(tt.negative)(tt.ones(1 << 17, device="cpu:1") * 2 + 1)[0].item()
    assert (p.live, loss.shape) == ({first: (1, 1024), second: (2, 1028)}, ())
    p.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    places = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    seen = {(places[event["pid"]], event["name"]) for event in events if event["ph"] == "X"}
    assert {("client", "wait for read"), ("cpu:0", "exp"), ("cpu:1", "call")} <= seen


def test_it_cannot_nest_and_an_error_ends_it(session):
    with pytest.raises(RuntimeError, match="profiled already"), tt.profile(), tt.profile():
        pass
    with tt.profile(quiet=True) as p:
        pass
    assert (p.ops, p.round_trips, p.live) == ({}, {}, {})


def test_its_figures_cannot_be_read_before_they_are_there(session, tmp_path):
    names = ("seconds", "ops", "round_trips", "live", "bytes_uploaded", "bytes_downloaded")
    readers = [str, lambda p: p.export_chrome_trace(tmp_path / "trace.json"), *map(operator.attrgetter, names)]
    with pytest.raises(ZeroDivisionError), tt.profile() as failed:
        raise ZeroDivisionError
    with tt.profile(quiet=True) as running:
        for read, p in itertools.product(readers, (tt.profile(), failed, running)):
            with pytest.raises(RuntimeError, match="only after its `with` block"):
                read(p)
    with pytest.raises(RuntimeError, match="covers one block"), running:
        pass


def test_a_compiled_function_shows_its_ops_and_their_lines(any_backend, tmp_path):
    function, line = tt.compile(lambda x, ids: tt.tanh(tt.take(x @ x, ids, axis=0) * 2).sum()), here()
    x, ids = tt.eye(64), tt.asarray([1, 2])
    results = [function(x, ids).item()]
    with tt.profile(quiet=True) as p:
        results += [function(x, ids).item() for _ in range(3)]
    assert len({*results, function(x, ids).item()}) == 1
    counts = {name: count for name, (count, seconds) in p.ops.items() if seconds > 0}
    assert counts == dict.fromkeys(("call", "matmul", "take", "multiply", "tanh", "sum"), 3)
    p.export_chrome_trace(tmp_path / "trace.json")
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert {"matmul", "multiply+tanh+sum"} <= {each["name"] for each in events if each["args"]["line"] == line}
