"""A silent session's memory goes to whoever needs it; a live one keeps all, however idle."""

import time

import httpx
import pytest

import teletensor as tt
from tests.support.programs import run_program
from tests.support.server import Server, eventually

MIB = 1 << 20
LEASE = 0.8


@pytest.fixture(scope="module")
def short_leases():
    with Server("--lease-seconds", str(LEASE), "--memory-limit", "100MiB") as running:
        yield running


def fits(mebibytes):
    try:
        return tt.zeros(mebibytes * MIB, dtype=tt.uint8)[0].item() == 0
    except MemoryError:
        return False


@pytest.mark.slow
def test_a_dead_clients_memory_is_taken_when_needed_and_an_idle_ones_is_not(short_leases, transport):
    with tt.connect(short_leases.url(transport), new=True):
        idle = tt.ones(30 * MIB, dtype=tt.uint8)
        dying = "x = tt.ones(40 << 20, dtype=tt.uint8); x[0].item(); import os; os._exit(0)"
        run_program(dying, url=short_leases.url(transport))
        time.sleep(3 * LEASE)
        with tt.connect(short_leases.url(transport), new=True):
            assert not fits(80)
            assert short_leases.device_stats()["bytes_in_use"] // MIB == 70, "taking it would not have been enough"
            assert fits(60)
        assert tt.sum(idle).item() == 30 * MIB


def test_a_sleeping_client_finds_its_tensors_or_is_told_why_not(short_leases):
    with httpx.Client(base_url=short_leases.http_url, trust_env=False) as client:
        headers = {"teletensor-session": client.post("/v1/sessions").json()["id"]}
        ones = {"op": "ones", "kwargs": {"shape": 60 * MIB, "dtype": "uint8"}}
        tensor = client.post("/v1/ops", json=ones, headers=headers).json()["outputs"][0]["id"]
        time.sleep(2 * LEASE)
        assert client.get(f"/v1/tensors/{tensor}").status_code == 200
        with tt.connect(short_leases.grpc_url, new=True):
            eventually(lambda: fits(60))
        lost = client.get(f"/v1/tensors/{tensor}").json()
    assert lost["code"] == "session_ended"
    assert "its memory was needed" in lost["detail"]


def test_a_silent_session_ends_after_keep_seconds():
    with Server("--lease-seconds", "0.2", "--keep-seconds", "0.5") as server:
        run_program("x = tt.ones(9); x[0].item(); import os; os._exit(0)", url=server.grpc_url)
        eventually(lambda: server.device_stats()["handles"] == 0)
