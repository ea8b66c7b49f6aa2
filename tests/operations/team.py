"""A server with tenants at work, and names that would do harm if they were taken for anything but text."""

import contextlib
from typing import NamedTuple

import numpy as np

from teletensor_proto.v1 import tensor_service_pb2 as pb
from tests.api.callers import GrpcCaller, HttpCaller, batch
from tests.support.server import Server, eventually
from tests.support.tokens import create_token

MIB = 1 << 20
# Each with the form in which the page and the command show it.
ODD_NAMES = {
    "<script>alert(1)</script>": "<script>alert(1)</script>",
    "../x": "../x",
    "__proto__": "__proto__",
    'a"} 1\nforged\\': 'a"} 1\\nforged\\',
    "[red]x[/] :smile:": "[red]x[/] :smile:",
}


class Team(NamedTuple):
    server: Server
    tokens: dict[str, str]


@contextlib.contextmanager
def calling(server, token=None, kind=HttpCaller):
    caller = kind(server, token)
    with caller.connection:
        yield caller


def publish(caller, name, tensor):
    caller.request("POST", "/v1/published", json={"name": name, "tensor": tensor})


@contextlib.contextmanager
def team_at_work(folder):
    """`vision` holds 3 MiB and `search` 1 MiB, each in one session. Each odd name is a tenant that has published it."""
    path = folder / "tokens.json"
    terms = {"ops": ["--admin"], "vision": ["--quota", "8MiB", "--weight", "2"], "search": []}
    tokens = {name: create_token(path, name, *terms.get(name, ())) for name in (*terms, *ODD_NAMES)}
    with Server("--token-file", str(path), "--memory-limit", "64MiB", "--lease-seconds", "3600") as server:
        for name, op, mebibytes in (("vision", "tanh", 3), ("search", "exp", 1)):
            with calling(server, tokens[name]) as caller:
                caller.session = caller.open_session()
                x = caller.create(np.zeros(mebibytes * MIB // 4, "float32"))
                caller.free(*caller.op(op, x))
                publish(caller, f"{name}-model", x)
                caller.held()
        for name in ODD_NAMES:
            with calling(server, tokens[name]) as caller:
                publish(caller, name, caller.create(np.zeros(1024, "uint8")))
        yield Team(server, tokens)
        assert "Traceback" not in server.log, server.log


@contextlib.contextmanager
def in_a_long_kernel(server):
    """Gives a function that tells whether it still runs. Integers get no BLAS, so the product would take minutes."""
    matrix = ["ones", [1], [], {"shape": [6000, 6000], "dtype": "int16"}, None]
    product = ["matmul", [2], [1, 1], None, None]

    def is_running():
        return [row["state"] for row in server.get("/v1/status").json()["sessions"]] == ["working"]

    with calling(server, kind=GrpcCaller) as rpc:
        frames = [pb.Frame(content=batch(1, [matrix, product], ["sync"]))]
        stream = rpc.stub.Exchange(iter(frames), metadata=[("teletensor-session", rpc.open_session())])
        # The product's memory is taken just before its kernel starts.
        eventually(lambda: server.device_stats()["bytes_in_use"] >= 2 * 6000 * 6000 * 2)
        yield is_running
        stream.cancel()
