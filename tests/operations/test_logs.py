"""What reaches the log, and what must not."""

import base64
import json
import re
import subprocess
import sys

import grpc
import pytest

from teletensor_proto.v1 import tensor_service_pb2 as pb
from teletensor_service import token_file
from tests.api.callers import GrpcCaller, refusal
from tests.operations.team import Team, calling
from tests.support.server import Server, eventually
from tests.support.tokens import create_token

FORGER = "x\n2030-01-01 00:00:00,000 teletensor ERROR forged\r\x1b[2J\u2028"
TEXT_LINE = re.compile(r"[\d-]+ [\d:,]+ teletensor (?P<level>[A-Z]+) (?P<message>.*?)(?P<fields>(?: \w+=.*)?)")
TEXT_FIELD = re.compile(r' (\w+)=(?:("(?:[^"\\]|\\.)*")|(\S+))')


def event_of(line):
    """A line of either format, in the fields of the JSON one."""
    if line.startswith("{"):
        return json.loads(line)
    level, message, fields = TEXT_LINE.fullmatch(line).groups()
    pairs = {name: json.loads(quoted) if quoted else plain for name, quoted, plain in TEXT_FIELD.findall(fields)}
    return {"level": level.lower(), "message": message, **pairs}


class LoggingServer(Server):
    """`Server` looks for its addresses at the end of a line, so `log` has the messages alone."""

    @property
    def raw(self):
        return super().log

    @property
    def events(self):
        return list(map(event_of, self.raw.rpartition("\n")[0].splitlines()))

    @property
    def log(self):
        return "".join(f"{event['message']}\n" for event in self.events)

    def request(self, request_id):
        """The line of a request, which may be written after its answer."""

        def found():
            return [e for e in self.events if (e["message"], e.get("request_id")) == ("request", request_id)]

        eventually(found)
        (event,) = found()
        return event


@pytest.fixture(scope="module", params=["text", "json"])
def logged(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "tokens.json"
    tokens = {name: create_token(path, name) for name in ("lab", FORGER)}
    with LoggingServer("--token-file", str(path), "--log-format", request.param) as server:
        assert {line[0] == "{" for line in server.raw.splitlines()} == {request.param == "json"}
        yield Team(server, tokens)


def open_session(server, transport, token, offered_id=None):
    """The request id that comes back, whether the session is opened or not."""
    headers = {"authorization": f"Bearer {token}"} | ({"x-request-id": offered_id} if offered_id else {})
    if transport == "http":
        with calling(server) as http:
            return http.connection.post("/v1/sessions", json={}, headers=headers).headers["x-request-id"]
    with calling(server, kind=GrpcCaller) as rpc:
        try:
            _, call = rpc.stub.OpenSession.with_call(pb.OpenSessionRequest(), metadata=tuple(headers.items()))
        except grpc.RpcError as error:
            call = error
        return dict(call.trailing_metadata())["x-request-id"]


def test_a_request_and_its_events_carry_the_id_that_its_caller_is_told(logged, transport):
    server, tokens = logged
    request_id = open_session(server, transport, tokens["lab"])
    route = {"http": "POST /v1/sessions", "grpc": "OpenSession"}[transport]
    expected = {"level": "info", "protocol": transport, "route": route, "tenant": "lab", "code": "ok"}
    assert expected.items() <= server.request(request_id).items()
    assert [e["message"] for e in server.events if e.get("request_id") == request_id] == ["session opened", "request"]


def test_a_refusal_is_logged_with_its_id_and_code_and_no_tenant(logged, transport):
    event = logged.server.request(open_session(logged.server, transport, "wrong"))
    assert (event["code"], event.get("tenant")) == ("unauthorized", None)


def test_the_ids_of_proxies_and_tracers_are_kept_and_odd_ones_replaced(logged, transport):
    server, tokens = logged
    for offered in (f"job-7.{transport}", transport.encode().hex() * 4, f"00-{'a' * 32}-{'b' * 16}-{transport}"):
        assert open_session(server, transport, tokens["lab"], offered) == offered
        assert server.request(offered)["code"] == "ok"
    for offered in ("a tenant=b", '"', "x" * 65):
        assert re.fullmatch("[0-9a-f]{16}", open_session(server, transport, tokens["lab"], offered))


def test_probes_and_scrapes_that_succeed_are_left_out_unless_the_level_is_debug(logged):
    server, tokens = logged
    quiet = [server.get(path, tokens["lab"]).headers["x-request-id"] for path in ("/readyz", "/metrics", "/v1/status")]
    server.request(server.get("/metrics").headers["x-request-id"])
    assert not any(each in server.raw for each in quiet)


def test_the_debug_level_adds_probes():
    with LoggingServer("--log-level", "debug") as server:
        assert server.request(server.get("/readyz").headers["x-request-id"])["level"] == "debug"


def test_a_token_never_reaches_the_log_wherever_it_is_put(logged):
    server, tokens = logged
    token = tokens["lab"]
    basic = base64.b64encode(f"x:{token}".encode()).decode()
    with calling(server, token) as http, calling(server, token, GrpcCaller) as rpc:
        refusal(http.get, f"/{token}")
        refusal(http.get, f"/v1/tensors?token={token}")
        refusal(http.post, "/v1/tensors", {"data": token})
        refusal(http.get, "/v1/tensors", headers={"authorization": f"Basic {basic}"})
        refusal(http.get, "/v1/tensors", headers={"authorization": token})
        refusal(http.get, "/v1/tensors", headers={"origin": token})
        http.get("/v1/status", headers={"authorization": f"Basic {basic}"})
        for caller in (http, rpc):
            refusal(caller.read, token)
            refusal(caller.op, token)
            refusal(caller.renew_session, token)
    for transport in ("http", "grpc"):
        for offered in (token, token.removeprefix("tt_"), token[:24], token[:64].upper()):
            server.request(open_session(server, transport, token, offered))
    assert token[3:15] not in server.raw.lower()
    assert basic not in server.raw
    assert token_file.digest(token) not in server.raw


def test_a_name_with_a_newline_cannot_forge_a_line(logged):
    server, tokens = logged
    assert server.request(open_session(server, "http", tokens[FORGER]))["tenant"] == FORGER
    assert "forged" not in [event["message"] for event in server.events]
    assert server.raw.replace("\n", "").isprintable()


UNEXPECTED = """
import logging, sys, warnings
from teletensor_service import logs
logs.configure(logs.Format(sys.argv[1]), logs.Level.INFO)
logging.getLogger("teletensor_service").error("about %s", sys.argv[2], exc_info=ValueError(sys.argv[2]))
warnings.warn(sys.argv[2])
"""


@pytest.mark.parametrize("style", ["text", "json"])
def test_an_error_or_a_warning_that_quotes_a_caller_forges_no_line_and_shows_no_token(style):
    token = token_file.new_token()
    command = [sys.executable, "-c", UNEXPECTED, style, FORGER + token]
    log = subprocess.run(command, capture_output=True, check=True).stderr.decode()
    assert [event_of(line)["level"] for line in log.splitlines() if line[0] != " "] == ["error", "warning"]
    assert "ValueError: x" in log
    assert token[3:15] not in log


# The race is too rare to provoke, so this logs as grpcio then does.
FROM_GRPCIO = """
from grpc._cython import cygrpc
from teletensor_service import logs
logs.configure(logs.Format.JSON, logs.Level.INFO)
cygrpc._LOGGER.error("the caller left", exc_info=cygrpc.ExecuteBatchError())
cygrpc._LOGGER.error("a fault", exc_info=cygrpc.InternalError())
"""


def test_a_send_to_a_grpc_caller_who_has_just_left_is_no_error():
    log = subprocess.run([sys.executable, "-c", FROM_GRPCIO], capture_output=True, check=True, text=True).stderr
    assert [event_of(line)["message"] for line in log.splitlines()] == ["a fault"]


def test_a_grpc_call_whose_caller_has_left_is_not_logged_as_ok(logged):
    server, tokens = logged
    headers = (("authorization", f"Bearer {tokens['lab']}"), ("x-request-id", "impatient"))
    with calling(server, tokens["lab"], GrpcCaller) as rpc:
        (matrix,) = rpc.op("ones", shape=[1000, 1000], dtype="int64")
        request = pb.OpRequest(op="matmul", args=[pb.Argument(tensor=matrix)] * 2)
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            rpc.stub.Op(request, metadata=headers, timeout=0.1)
    assert server.request("impatient")["code"] == "disconnected"
