import numpy as np

from tests.api.callers import GrpcCaller, HttpCaller, refusal
from tests.support.server import Server, eventually


def test_closing_a_session_frees_its_tensors_and_says_so(api, server):
    api.session = api.open_session()
    assert api.renew_session(api.session) == api.session
    tensor = api.create(np.zeros(8 << 20, "uint8"))
    before = server.device_stats()["bytes_in_use"]
    api.close_session(api.session)
    assert server.device_stats()["bytes_in_use"] <= before - (8 << 20)
    for error in (refusal(api.read, tensor), refusal(api.renew_session, api.session), refusal(api.stats)):
        assert (error.status, error.code) in ((410, "session_ended"), ("FAILED_PRECONDITION", "session_ended"))


def test_a_result_belongs_to_the_session_of_its_operands(api):
    session, x = api.session, api.create(np.ones(2))
    api.session = None
    api.op("negative", x)
    api.session = session
    assert api.held() == (2, 32)


def test_one_op_cannot_mix_sessions(api, untouched):
    session, api.session = api.session, api.open_session()
    other = api.create(np.ones(3))
    other_session, api.session = api.session, session
    with untouched(api) as x:
        assert "mix sessions" in refusal(api.op, "add", x, other).detail
    api.close_session(other_session)


def test_a_version_mismatch_names_both_versions(api):
    error = refusal(api.open_session, protocol_version=99)
    assert error.code == "version_mismatch"
    assert "version 99" in error.detail
    assert "version 1;" in error.detail


def test_a_session_that_never_was_is_not_found(api):
    api.session = "nonsense"
    assert refusal(api.create, np.ones(1)).code == "not_found"
    assert refusal(api.stats).code == "not_found"


def test_a_silent_session_gives_way_or_expires_and_its_ids_name_nothing_on_another_server(http):
    with Server("--lease-seconds", "0.1", "--keep-seconds", "1.5", "--memory-limit", "1MiB") as server:
        silent, other = HttpCaller(server), GrpcCaller(server)
        with silent.connection, other.connection:
            silent.session = silent.open_session()
            (tensor,) = silent.op("ones", shape=[700_000], dtype="uint8")

            def fits():
                return silent.connection.post("/v1/ops", json={"op": "ones", "kwargs": {"shape": 150_000}}).is_success

            eventually(fits)
            assert "its memory was needed" in refusal(silent.read, tensor).detail

            expiring = other.open_session()
            eventually(lambda: silent.get("/v1/stats")["sessions"] == 0)
            assert refusal(other.renew_session, expiring).code == "session_ended"
    assert refusal(http.read, tensor).code == "server_restarted"
