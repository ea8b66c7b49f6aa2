import http.server
import ssl
import sys
import threading

import pytest

from tests.packaging.environment import run
from tests.support.certificates import issue
from tests.support.server import Server, clean_environment


@pytest.fixture
def check(pytestconfig):
    def run_check(port, **variables):
        variables = clean_environment(TELETENSOR_HTTP_PORT=str(port), **variables)
        done = run(sys.executable, pytestconfig.rootpath / "docker/healthcheck.py", check=False, env=variables)
        return done.returncode, done.stdout + done.stderr

    return run_check


@pytest.fixture
def authority(tmp_path):
    return issue(tmp_path, "authority")


@pytest.fixture
def pair(tmp_path, authority):
    return issue(tmp_path, "server", authority)


def test_a_server_with_tls_is_healthy_and_logs_no_complaint(check, pair):
    with Server("--tls-cert", pair.cert, "--tls-key", pair.key) as server:
        before = server.log

        assert check(server.http_port) == (0, "")
        assert server.log == before


def test_with_mutual_tls_readiness_is_asked_only_if_there_is_a_client_certificate(check, authority, pair, tmp_path):
    own, foreign = issue(tmp_path, "client", authority), issue(tmp_path, "foreign")

    with Server("--tls-cert", pair.cert, "--tls-key", pair.key, "--tls-client-ca", authority.cert) as server:
        status, message = check(server.http_port)
        assert status == 0
        assert "to ask /readyz, set TELETENSOR_CERT_FILE" in message
        assert check(server.http_port, TELETENSOR_CERT_FILE=own.cert, TELETENSOR_KEY_FILE=own.key) == (0, "")
        assert check(server.http_port, TELETENSOR_CERT_FILE=foreign.cert, TELETENSOR_KEY_FILE=foreign.key)[0] == 1
        assert "must be a PEM certificate and its key" in check(server.http_port, TELETENSOR_CERT_FILE=own.cert)[1]

    assert check(server.http_port)[0] == 1


@pytest.mark.parametrize("secure", [False, True])
def test_the_check_fails_while_the_server_takes_no_work(check, pair, secure):
    class NotReady(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    with http.server.HTTPServer(("127.0.0.1", 0), NotReady) as listener:
        if secure:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*pair)
            listener.socket = context.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            assert check(listener.server_port) == (1, "/readyz answered 503\n")
        finally:
            listener.shutdown()
