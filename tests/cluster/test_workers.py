"""Where sessions land, and how tensors travel between workers."""

import contextlib
import threading

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.support.relay import Relay
from tests.support.server import eventually
from tests.support.tokens import create_token

pytestmark = [pytest.mark.full, pytest.mark.ray]

DEVICES = ["cpu:0", "cpu:1"]
MIB = 1 << 20


def test_each_node_has_one_of_the_devices(gateway):
    with tt.connect(gateway.server.grpc_url, new=True):
        assert sorted(tt.devices()) == DEVICES
    homes = [[gateway.worker(each) in node.workers() for each in DEVICES] for node in gateway.cluster.nodes]
    assert sorted(homes) == [[False, True], [True, False]]


def test_sessions_that_open_together_spread_out(gateway):
    with contextlib.ExitStack() as stack:
        homes = []
        for _ in range(4):
            stack.enter_context(tt.connect(gateway.server.http_url, new=True))
            homes.append(tt.zeros(1).device)
    assert sorted(homes) == sorted(DEVICES * 2)


@pytest.mark.parametrize("full", DEVICES)
def test_a_new_session_avoids_the_worker_whose_memory_is_full(gateway, full):
    with tt.connect(gateway.server.grpc_url, new=True) as session:
        held = tt.ones(200 * MIB, dtype=tt.uint8, device=full)
        session.sync()
        eventually(lambda: gateway.row(full)["bytes_in_use"] >= held.nbytes)
        with tt.connect(gateway.server.grpc_url, new=True), tt.connect(gateway.server.grpc_url, new=True):
            assert tt.zeros(1).device != full


def test_a_move_passes_neither_the_client_nor_the_gateway_and_does_not_wait(gateway):
    def written_by_gateway():
        return psutil.Process(gateway.server.process.pid).io_counters().write_chars

    with Relay(gateway.server.grpc_port) as relay, tt.connect(f"grpc://127.0.0.1:{relay.port}", new=True) as session:
        x = tt.arange(8 * MIB, device="cpu:0")
        waits, written = session.stats().round_trips, written_by_gateway()
        moved = x.to("cpu:1")
        assert session.stats().round_trips == waits
        assert (moved.device, (moved == tt.arange(8 * MIB, device="cpu:1")).all().item()) == ("cpu:1", True)
        assert written_by_gateway() - written < MIB
        assert relay.bytes_to_client < MIB


def test_moves_keep_their_place_among_the_writes_around_them(gateway):
    with tt.connect(gateway.server.http_url, new=True):
        x, seen = tt.zeros(100_000, dtype=tt.int64, device="cpu:0"), []
        for _ in range(20):
            x += 1
            there = x.to("cpu:1")
            x += 10
            there *= 2
            seen.append(there.to("cpu:0")[-1])
        assert tt.stack(seen).tolist() == [2 * (11 * step + 1) for step in range(20)]


def test_sessions_that_move_in_opposite_directions_do_not_block_each_other(gateway):
    results = {}

    def shuttle(start, other):
        with tt.connect(gateway.server.grpc_url, new=True):
            x = tt.zeros(MIB, device=start)
            for _ in range(5):
                x = (x.to(other) + 1).to(start)
            results[start] = x.mean().item()

    threads = [threading.Thread(target=shuttle, args=pair) for pair in (DEVICES, DEVICES[::-1])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(DEVICES, 5)


def test_a_published_value_is_opened_on_each_sessions_own_worker(gateway):
    url = gateway.server.grpc_url
    with tt.connect(url, new=True) as first:
        first.publish("table", {"w": tt.arange(6.0)})
        with tt.connect(url, new=True) as second:
            opened = second.open("table")["w"]
            assert opened.device == tt.zeros(1).device != first.open("table")["w"].device
            assert (opened + tt.ones(6)).tolist() == [1, 2, 3, 4, 5, 6]
        first.unpublish("table")


def test_the_status_and_the_metrics_show_each_worker(gateway):
    metrics = gateway.server.get("/metrics").text
    for device in DEVICES:
        assert (gateway.row(device)["state"], gateway.row(device)["node"]) == ("up", "127.0.0.1")
        assert f'teletensor_device_up{{device="{device}"}} 1.0' in metrics


def test_tokens_and_quotas_hold_on_every_worker(cluster, tmp_path):
    token = create_token(tmp_path / "tokens", "lab", "--quota", "8MiB")
    with cluster.gateway("--token-file", str(tmp_path / "tokens")) as server:
        with pytest.raises(PermissionError):
            tt.connect(server.grpc_url, token="tt_" + "0" * 64, new=True)
        with tt.connect(server.grpc_url, token=token, new=True):
            for device in DEVICES:
                with pytest.raises(MemoryError, match=f"on {device}, but tenant 'lab'"):
                    tt.ones(9 * MIB, dtype=tt.uint8, device=device)[0].item()
            held = [tt.ones(5 * MIB, dtype=tt.uint8, device=device) for device in DEVICES]
            with pytest.raises(MemoryError, match="to_device"):
                held[0].to("cpu:1")[0].item()
            np.testing.assert_array_equal(tt.read([each[0] for each in held]), [1, 1])


def test_an_open_that_finds_no_room_leaves_no_copies(gateway):
    with tt.connect(gateway.server.grpc_url, new=True) as session:
        own, other = tt.devices()
        session.publish("four", {name: tt.ones(10 * MIB, dtype=tt.uint8, device=other) for name in "abcd"})
        filler = tt.ones(230 * MIB, dtype=tt.uint8)
        with pytest.raises(MemoryError):
            tt.read(session.open("four"))
        eventually(lambda: gateway.row(own)["bytes_in_use"] == filler.nbytes)
        session.unpublish("four")


def test_tensors_keep_their_workers_when_they_are_so_many_that_the_gateway_checks_its_list(gateway):
    with tt.connect(gateway.server.http_url, new=True) as session:
        tables = [tt.arange(12_000, device=device) for device in DEVICES]
        rows = [[table[at] for at in range(12_000)] for table in tables]
        assert session.stats().handles == 24_002
        assert [((row[5] + row[-1]).item(), row[5].device) for row in rows] == [(12_004, each) for each in DEVICES]
