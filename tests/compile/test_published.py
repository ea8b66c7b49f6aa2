"""Compiled functions that are published, and called by clients that speak plain HTTP or gRPC."""

from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

import teletensor as tt
from teletensor_proto.v1 import tensor_service_pb2 as pb
from tests.api.callers import MSGPACK, GrpcCaller, HttpCaller, refusal
from tests.support.server import Server, eventually
from tests.support.tokens import create_token


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    tokens = {name: create_token(folder / "tokens", name) for name in ("ada", "bob")}
    with Server("--token-file", str(folder / "tokens"), "--data-dir", str(folder)) as running:
        running.tokens = tokens
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture
def ada(team):
    with tt.connect(team.grpc_url, token=team.tokens["ada"], new=True) as session:
        yield session
        for each in session.published():
            session.unpublish(each.name)
    eventually(lambda: not any(team.device_stats(token)["handles"] for token in team.tokens.values()))


@pytest.fixture
def bob(team):
    caller = HttpCaller(team, team.tokens["bob"])
    with caller.connection:
        yield caller


def publish_affine(name, scale=1, **options):
    weight = tt.asarray([[1.0, 2.0], [3.0, 4.0], [9.0, 9.0]]) * scale
    part = weight[:2].T
    affine = tt.compile(lambda x, *, extra: {"y": x @ part + extra["bias"], "echo": x[::-1]})
    for rows in (1, 2):
        affine(tt.ones((rows, 2)), extra={"bias": tt.asarray(0.0)})
    affine.publish(name, shared=True, **options)
    weight[...] = 0


def call(caller, name, x):
    return caller.post(f"/v1/programs/{name}", {"inputs": {"x": x, "extra.bias": 10}})["outputs"]


def test_http_and_grpc_call_it_with_the_weights_that_it_had(team, ada, bob):
    publish_affine("models/affine")
    assert call(bob, "models/affine", [[1, 0], [0, 1]]) == {
        "y": {"data": [[11, 13], [12, 14]], "shape": [2, 2], "dtype": "float32"},
        "echo": {"data": [[0, 1], [1, 0]], "shape": [2, 2], "dtype": "float32"},
    }
    raw = {"data": np.ones(2, np.float64).tobytes(), "shape": [1, 2], "dtype": "float64"}
    body = msgpack.packb({"inputs": {"x": raw, "extra.bias": 0}})
    assert bob.post("/v1/programs/models/affine", content=body, content_type=MSGPACK)["outputs"]["y"]["data"] == [
        [3, 7]
    ]
    rpc = GrpcCaller(team, team.tokens["bob"])
    with rpc.connection:
        inputs = {
            "x": pb.CreateRequest(shape=[1, 2], values={"ints": [1, 1]}),
            "extra.bias": {"values": {"floats": [1]}},
        }
        y = rpc.call("CallProgram", name="models/affine", inputs=inputs).outputs["y"]
    assert (list(y.shape), list(y.values.floats)) == ([1, 2], [4, 8])
    first, _ = bob.get("/v1/programs/models/affine")["signatures"]
    assert (first["inputs"]["x"], first["outputs"]) == ({"shape": [1, 2], "dtype": "float32"}, ["y", "echo"])
    assert team.get("/v1/status", team.tokens["bob"]).json()["ops"]


def test_a_wrong_call_says_what_it_takes(ada, bob):
    publish_affine("affine")
    ada.publish("value", tt.ones(1), shared=True)
    ada.publish("forged", {"teletensor.program": "AAAA"}, shared=True)
    assert "'x': (1, 2)" in refusal(call, bob, "affine", [[1, 2, 3]]).detail
    assert "input 'x'" in refusal(call, bob, "affine", [["a", "b"]]).detail
    assert [refusal(call, bob, name, 1).code for name in ("nothing", "value", "forged")] == [
        "not_published",
        "invalid_argument",
        "malformed",
    ]


def test_calls_go_on_through_swaps_and_a_restart(team, ada, bob):
    publish_affine("affine")
    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda _: call(bob, "affine", [[1, 0]])["y"]["data"][0], range(100))
        for scale in range(2, 8):
            publish_affine("affine", scale, persist=True)
        assert all(second - 10 == 3 * (first - 10) for first, second in answers)
    team.restart()
    assert call(bob, "affine", [[1, 0]])["y"]["data"] == [[17, 31]]


def test_each_call_draws_its_own_random_numbers_and_an_error_names_its_op(ada, bob):
    table = tt.zeros(3)
    noisy = tt.compile(lambda ids: tt.take(table, ids) + tt.random.uniform(size=1))
    noisy(tt.asarray([0]))
    noisy.publish("noisy", shared=True)
    draws = [bob.post("/v1/programs/noisy", {"inputs": {"ids": [2]}})["outputs"]["output"]["data"][0] for _ in range(3)]
    assert len(set(draws)) == 3
    assert "take: index 3" in refusal(bob.post, "/v1/programs/noisy", {"inputs": {"ids": [3]}}).detail


def test_what_a_caller_could_not_use_is_refused_when_it_is_published(ada):
    total = tt.zeros(1)
    never_called, writing, ambiguous = (tt.compile(each) for each in (tt.abs, total.__iadd__, tt.multiply))
    writing(tt.ones(1))
    for factor in (2, 3):
        ambiguous(tt.ones(1), factor)
    for function, cause in (
        (never_called, "call the function first"),
        (writing, "read-only"),
        (ambiguous, "several ways"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            function.publish("f")
