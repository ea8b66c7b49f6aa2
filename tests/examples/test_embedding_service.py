"""The service as it is deployed: uvicorn with two workers, and a server with tokens."""

import asyncio
import contextlib
import http.client
import json
import selectors
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import teletensor as tt
from embed import BATCH_SIZE, MODEL, Encoder
from embedding_service.app import MOST_REQUESTS
from embedding_service.embedder import Embedder
from embedding_service.messages import MOST_BYTES, MOST_CHARACTERS, MOST_SENTENCES
from tests.packaging.programs import free_port, listening
from tests.support.server import Server, clean_environment, eventually
from tests.support.tokens import create_token, token_command

pytestmark = pytest.mark.full

UVICORN = (sys.executable, "-m", "uvicorn", "--app-dir", "examples", "embedding_service.app:app")
# On a busy machine uvicorn would take a worker that starts slowly for dead.
TWO_WORKERS = ("--workers", "2", "--timeout-worker-healthcheck", "60")
REQUESTS = [
    *([f"Sentence {number} is {'very ' * number}short.", "Ünïcödé, 漢字 and 🙂", ""] for number in range(12)),
    [f"word{number}" for number in range(BATCH_SIZE + 1)],
    ["a " * (MOST_CHARACTERS // 2)],
]


class Service:
    def __init__(self, stack, root, folder, persist):
        self.tokens, self.log, port = folder / "tokens.json", folder / "log", free_port()
        self.token = create_token(self.tokens, "embedding")
        (folder / "secret").write_text(f"{self.token}\n")
        self.server = stack.enter_context(Server("--token-file", self.tokens, "--data-dir", folder))
        variables = clean_environment(
            TELETENSOR_URL=self.server.grpc_url,
            EMBEDDING_TOKEN_FILE=str(folder / "secret"),
            EMBEDDING_PERSIST=str(int(persist)),
        )
        command = (*UVICORN, "--port", str(port), *TWO_WORKERS)
        stack.enter_context(listening(command, port, self.log, cwd=root, env=variables))
        eventually(lambda: self.log.read_text().count("Application startup complete") == 2, 120)
        # A connection for each request, so that both workers get some.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120, limits=limits)
        )

    def embed(self, sentences):
        answer = self.http.post("/embed", json={"sentences": sentences})
        assert answer.status_code == 200, self.log.read_text()
        return np.array(answer.json()["embeddings"], np.float32)

    def require_vectors(self, expected):
        with ThreadPoolExecutor(8) as callers:
            for found, wanted in zip(callers.map(self.embed, REQUESTS), expected, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-6, strict=True)

    def copies_of_the_weights(self):
        (published,) = self.server.get("/v1/published", self.token).json()["published"]
        return round(self.server.device_stats(self.token)["bytes_in_use"] / published["nbytes"], 1)


@contextlib.contextmanager
def running(root, folder, persist=False):
    with contextlib.ExitStack() as stack:
        service = Service(stack, root, folder, persist)
        yield service
    assert "Traceback" not in service.log.read_text(), service.log.read_text()


@pytest.fixture(scope="module")
def service(pytestconfig, tmp_path_factory):
    with running(pytestconfig.rootpath, tmp_path_factory.mktemp("service")) as started:
        yield started


@pytest.fixture(scope="module")
def expected(roomy_server):
    with tt.connect(roomy_server.grpc_url, new=True):
        encoder = Encoder()
        return [encoder(sentences).into_data() for sentences in REQUESTS]


def test_concurrent_requests_get_the_vectors_of_embed_py_from_one_copy_of_the_weights(service, expected):
    service.require_vectors(expected)

    assert 'teletensor_sessions{tenant="embedding"} 2.0' in service.server.get("/metrics", service.token).text
    assert service.copies_of_the_weights() == 1


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 422, "the body: Invalid JSON"),
        (b'{"sentences": ["\\ud800"]}', 422, "the body: Invalid JSON"),
        ({"sentence": ["a"]}, 422, "sentence"),
        ({"sentences": []}, 422, "sentences: List should have at least 1"),
        ({"sentences": ["a", 1]}, 422, "sentences.1: Input should be a valid string"),
        ({"sentences": ["a"] * (MOST_SENTENCES + 1)}, 422, f"sentences: List should have at most {MOST_SENTENCES}"),
        (
            {"sentences": ["a" * (MOST_CHARACTERS + 1)]},
            422,
            f"sentences.0: String should have at most {MOST_CHARACTERS}",
        ),
        ({"sentences": ["a" * MOST_BYTES]}, 413, f"a request has at most {MOST_BYTES} bytes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(service, body, status, message):
    content = body if isinstance(body, bytes) else json.dumps(body)

    answer = service.http.post("/embed", content=content, headers={"content-type": "application/json"})

    assert answer.status_code == status
    assert answer.json()["detail"].startswith(message)


def test_a_body_that_a_web_page_could_send_unasked_is_refused(service):
    answer = service.http.post("/embed", content='{"sentences": ["a"]}', headers={"content-type": "text/plain"})

    assert answer.status_code == 415


def test_a_request_beyond_what_the_workers_hold_is_refused_until_others_have_gone(service):
    unfinished = b"POST /embed HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\ncontent-length: 9\r\n\r\n{"
    address = ("127.0.0.1", service.http.base_url.port)

    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as answered:
        for _ in range(2 * MOST_REQUESTS + 1):
            caller = stack.enter_context(socket.create_connection(address))
            caller.sendall(unfinished)
            answered.register(caller, selectors.EVENT_READ)
        refusal = stack.enter_context(http.client.HTTPResponse(answered.select()[0][0].fileobj))
        refusal.begin()

        assert (refusal.status, json.load(refusal)) == (
            503,
            {"detail": f"this worker has {MOST_REQUESTS} requests already"},
        )
    eventually(lambda: service.http.post("/embed", json={"sentences": ["a"]}).is_success)


@pytest.mark.parametrize("persist", [False, True], ids=["uploaded again", "persisted"])
def test_no_request_fails_when_the_server_is_killed_and_started_again(pytestconfig, tmp_path, expected, persist):
    with running(pytestconfig.rootpath, tmp_path, persist) as service, ThreadPoolExecutor(1) as background:
        restarted = threading.Event()

        def keep_calling():
            while not restarted.is_set():
                service.require_vectors(expected)

        calling = background.submit(keep_calling)
        try:
            eventually(lambda: '"POST /embed' in service.log.read_text())
            service.server.restart()
        finally:
            restarted.set()
        calling.result()

        service.require_vectors(expected)
        assert service.copies_of_the_weights() == 1
        assert service.server.get("/v1/published", service.token).json()["published"][0]["persist"] == persist


def test_once_its_token_is_revoked_the_service_answers_503_and_logs_why(pytestconfig, tmp_path):
    with running(pytestconfig.rootpath, tmp_path) as service:
        token_command(service.tokens, "revoke", "embedding")
        assert service.server.get("/v1/stats", service.token).status_code == 401

        assert service.http.post("/embed", json={"sentences": ["a"]}).status_code == 503
        assert "revoked" in service.log.read_text()


def test_the_loop_goes_on_while_the_server_stands_still(expected):
    async def embed_while_stopped(server):
        async with tt.connect_async(server.grpc_url, new=True) as session:
            embedder = await asyncio.to_thread(Embedder, session, MODEL, False)
            server.process.send_signal(signal.SIGSTOP)
            try:
                requests = asyncio.gather(*map(embedder.embed, REQUESTS))
                # Only the loop can wake the server, so a call that blocked it would never return.
                done, _ = await asyncio.wait([requests], timeout=2)
                assert not done
            finally:
                server.process.send_signal(signal.SIGCONT)
            return await requests

    with Server() as server:
        found = asyncio.run(embed_while_stopped(server))

    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=0, atol=1e-6)


def test_a_service_that_starts_before_its_server_waits_for_it(pytestconfig, tmp_path):
    port, grpc_port, log = free_port(), free_port(), tmp_path / "log"
    variables = clean_environment(TELETENSOR_URL=f"grpc://127.0.0.1:{grpc_port}")
    command = (*UVICORN, "--port", str(port))

    with ThreadPoolExecutor(1) as background, contextlib.ExitStack() as stack:

        def start_server():
            eventually(lambda: "waiting for the server" in log.read_text(), 60)
            return Server(grpc_port=grpc_port)

        log.touch()
        starting = background.submit(start_server)
        stack.callback(lambda: starting.result().stop())
        stack.enter_context(listening(command, port, log, cwd=pytestconfig.rootpath, env=variables))

        assert httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False, timeout=120).is_success


def test_without_a_servers_address_the_service_does_not_start(pytestconfig):
    options = {"cwd": pytestconfig.rootpath, "env": clean_environment(), "capture_output": True, "text": True}

    done = subprocess.run((*UVICORN, "--port", "0"), **options)

    assert done.returncode != 0
    assert "set TELETENSOR_URL" in done.stderr
