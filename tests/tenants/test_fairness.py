"""One tenant's backlog does not hold up another. These tests compare orders and counts; the benchmark has the times."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import teletensor as tt
from tests.api.callers import RAW, HttpCaller, batch
from tests.support.server import eventually


def ops_run(team, tenant, op):
    return sum(row["count"] for row in team.get("/v1/status", team.tokens[tenant]).json()["ops"] if row["op"] == op)


def test_a_read_overtakes_another_tenants_backlog(team):
    bob = HttpCaller(team, team.tokens["bob"])
    bob.session = bob.open_session()
    products = [each for _ in range(20_000) for each in (["matmul", [2], [1, 1], None, None], 2)]
    body = batch(1, [["ones", [1], [], {"shape": [600, 600]}, None], *products])
    head = f"POST /v1/sessions/{bob.session}/exchange HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
    with contextlib.closing(bob.connection), socket.create_connection(("127.0.0.1", team.http_port)) as backlog:
        backlog.sendall(f"{head}authorization: Bearer {bob.token}\r\n\r\n".encode() + body)
        eventually(lambda: ops_run(team, "bob", "matmul"))
        with tt.connect(team.grpc_url, token=team.tokens["ada"]):
            assert [tt.asarray(number).item() for number in range(20)] == list(range(20))
        assert ops_run(team, "bob", "matmul") < 20_000
        bob.close_session(bob.session)


def test_short_ops_do_not_fuse_into_one_long_kernel_while_another_tenant_is_at_work(team):
    with tt.connect(team.grpc_url, token=team.tokens["ada"]):
        tt.ones(1).item()
    with tt.connect(team.grpc_url, token=team.tokens["bob"]) as session:
        x = tt.ones(4 << 20)
        for _ in range(60):
            x = x + 1
        assert x[0].item() == 61
        assert session.stats().kernels >= 5


def test_clients_that_stop_reading_hold_up_nobody(team):
    bob = HttpCaller(team, team.tokens["bob"])
    bob.session = bob.open_session()
    (tensor,) = bob.op("ones", shape=[64 << 20], dtype="uint8")
    reads = b"".join(batch(seq, query=["read", [[1, 0, 2 << 20]]]) for seq in range(2, 60))
    bob.send([["ones", [1], [], {"shape": [2 << 20], "dtype": "uint8"}, None]])
    headers = {"accept": RAW, "authorization": f"Bearer {bob.token}"}
    with (
        contextlib.closing(bob.connection),
        bob.connection.stream("GET", f"/v1/tensors/{tensor}/data", headers=headers),
        bob.connection.stream("POST", f"/v1/sessions/{bob.session}/exchange", content=reads, headers=headers),
    ):
        for name in ("ada", "bob"):
            with tt.connect(team.http_url, token=team.tokens[name]):
                assert tt.ones(1 << 20).into_data().all()
        bob.close_session(bob.session)


def test_one_tenants_large_answers_do_not_hold_up_anothers_small_ones(team):
    bob, ada = (HttpCaller(team, team.tokens[name]) for name in ("bob", "ada"))
    with bob.connection, ada.connection, ThreadPoolExecutor(40) as threads:
        (tensor,) = bob.op("ones", shape=[150_000], ttl_seconds=60)
        reads = [threads.submit(bob.request, "GET", f"/v1/tensors/{tensor}/data") for _ in range(40)]
        next(as_completed(reads))
        ada.post("/v1/run", {"inputs": {"x": {"data": [0] * 3000}}, "outputs": ["x"]})
        assert sum(read.done() for read in reads) < 20
