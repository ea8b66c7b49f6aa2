"""No tenant can see, use, free or tell apart what is another's, or take more than its quota."""

import contextlib

import numpy as np
import pytest

import teletensor as tt
from tests.api.callers import GrpcCaller, HttpCaller, batch, refusal
from tests.support.server import eventually
from tests.support.tokens import create_token

MIB = 1 << 20


@pytest.fixture
def callers(team, transport):
    kind = {"http": HttpCaller, "grpc": GrpcCaller}[transport]
    ada, bob = (kind(team, team.tokens[name]) for name in ("ada", "bob"))
    with contextlib.closing(ada.connection), contextlib.closing(bob.connection):
        yield ada, bob


def invented(public_id):
    """An id of the same form that has never existed."""
    epoch, session, *tensor = public_id.split("-")
    return "-".join((epoch, "f" * len(session), *tensor))


def assert_like_one_that_never_existed(call, public_id):
    real, made_up = refusal(call, public_id), refusal(call, invented(public_id))
    assert (real.status, real.code) == (made_up.status, made_up.code)
    assert real.detail.replace(public_id, "") == made_up.detail.replace(invented(public_id), "")


@pytest.mark.parametrize("in_a_session", [False, True])
def test_anothers_tensor_is_like_one_that_never_existed(callers, in_a_session):
    ada, bob = callers
    ada.session = ada.open_session() if in_a_session else None
    tensor, own = ada.create(np.arange(3.0)), bob.create(np.zeros(3))
    for call in (bob.read, bob.free, lambda x: bob.op("negative", x), lambda x: bob.op("assign", x, own)):
        assert_like_one_that_never_existed(call, tensor)
    assert ada.read(tensor).tolist() == [0, 1, 2]
    ada.free(tensor)
    bob.free(own)
    if in_a_session:
        ada.close_session(ada.session)


def test_anothers_session_is_like_one_that_never_existed(callers):
    ada, bob = callers
    session = ada.open_session()

    def joining(call):
        def joined(session_id):
            bob.session = session_id
            return call()

        return joined

    calls = (
        bob.renew_session,
        bob.close_session,
        joining(lambda: bob.exchange(batch(1))),
        joining(lambda: bob.op("ones", shape=1)),
    )
    for call in calls:
        assert_like_one_that_never_existed(call, session)
    assert ada.renew_session(session) == session
    ada.close_session(session)
    for call in calls:
        assert_like_one_that_never_existed(call, session)


def test_a_batch_cannot_borrow_from_another_session(callers):
    ada, bob = callers
    ada.session, bob.session = ada.open_session(), bob.open_session()
    ada.send([["ones", [1], [], {"shape": 1}, None]])
    for loan in ([ada.session, 1, False, None], {"session": ada.session, "tensor_id": 1}):
        reply = bob.send([["open", [1], [], {"loan": loan}, None]], ["read", [[1, 0, 1]]])
        assert reply.error["code"] == "unknown_op"
        bob.send([1])
    for caller in callers:
        caller.close_session(caller.session)


def test_counters_show_a_tenant_only_its_own_part(team):
    with tt.connect(team.grpc_url, token=team.tokens["bob"]) as session:
        x = tt.ones(MIB)
        session.sync()
        seen = {name: team.get("/v1/stats", token).json() for name, token in team.tokens.items()}
        assert team.get("/v1/tensors", team.tokens["ada"]).json() == {"tensors": []}
    figures = {name: (stats["sessions"], stats["devices"][0]["bytes_in_use"]) for name, stats in seen.items()}
    assert figures == {"ada": (0, 0), "bob": (1, x.nbytes), "ops": (1, x.nbytes)}
    assert seen["ada"]["devices"][0]["memory_limit"] == 64 * MIB


def test_a_quota_covers_all_sessions_scratch_and_strings_and_spares_the_others(team):
    with tt.connect(team.grpc_url, token=team.tokens["ada"], new=True):
        held = tt.zeros(40 * MIB, dtype=tt.uint8)
        held[0].item()
        with tt.connect(team.http_url, token=team.tokens["ada"], new=True):
            with pytest.raises(
                MemoryError, match=r"zeros: 40.0 MiB asked on cpu, but tenant 'ada' has 24.0 MiB of its 64"
            ):
                tt.zeros(40 * MIB, dtype=tt.uint8)[0].item()
            with pytest.raises(MemoryError, match="quota"):
                tt.broadcast_to(tt.asarray(["x" * 1000]), 100_000).clone()[0].item()
            with tt.connect(team.grpc_url, token=team.tokens["bob"]):
                assert tt.ones(100 * MIB, dtype=tt.uint8)[0].item() == 1
            held.free()
            eventually(lambda: team.device_stats(team.tokens["ada"])["bytes_in_use"] == 0)
            assert tt.zeros(60 * MIB, dtype=tt.uint8)[0].item() == 0


def test_each_tenant_saves_in_a_folder_of_its_own_and_all_load_the_operators_files(team):
    np.save(team.data / "model.npy", np.array([7]))
    odd = create_token(team.token_file, "../<script>\n")
    with tt.connect(team.grpc_url, token=odd):
        tt.save("server:model.npy", tt.asarray([1]))
        tt.save("server:runs/private.npy", tt.asarray([2]))
        assert tt.load("server:model.npy").tolist() == [1]
    (private,) = team.data.parent.rglob("private.npy")
    assert private.relative_to(team.data).parts[:2] == (".teletensor", "tenants")
    (team.data / "link").symlink_to(private)
    with tt.connect(team.grpc_url, token=team.tokens["bob"]):
        assert tt.load("server:model.npy").tolist() == [7]
        with pytest.raises(FileNotFoundError):
            tt.load("server:runs/private.npy")
        for path in (private.relative_to(team.data), "link", ".TELETENSOR/format"):
            with pytest.raises(PermissionError, match="the server's own"):
                tt.load(f"server:{path}")
