import contextlib
import http.server
import re
import shutil
import signal
import subprocess
import sys
import threading

import pytest

import teletensor as tt
from tests.packaging.dockerfile import build, copy_context, read_stages
from tests.packaging.environment import INSTALL_SECONDS, run
from tests.support.server import clean_environment


@pytest.fixture(scope="module")
def stages(pytestconfig):
    return read_stages(pytestconfig.rootpath / "Dockerfile")


@contextlib.contextmanager
def started(image):
    """The image's server, but on free loopback ports. Gives the process and its HTTP and gRPC port."""
    options = image.options(TELETENSOR_HOST="127.0.0.1", TELETENSOR_HTTP_PORT="0", TELETENSOR_GRPC_PORT="0")
    with subprocess.Popen(image.entrypoint, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            log = ""
            while not (ports := re.search(r"listening on \S+:(\d+) and \S+:(\d+)\n", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield process, *ports.groups()
        finally:
            process.kill()


@pytest.mark.full
@pytest.mark.timeout(INSTALL_SECONDS)
def test_the_cpu_images_own_commands_install_start_check_and_stop_a_server(stages, checkout, tmp_path):
    copy_context(checkout, tmp_path / "context")
    image = build(stages, "cpu", tmp_path / "context", tmp_path / "image")

    with started(image) as (process, http_port, grpc_port):

        def health():
            return run(*image.health_check, check=False, **image.options(TELETENSOR_HTTP_PORT=http_port))

        assert health().returncode == 0
        with tt.connect(f"grpc://127.0.0.1:{grpc_port}"):
            assert tt.sum(tt.arange(5)).item() == 10
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
        unhealthy = health()
        assert unhealthy.returncode == 1
        assert unhealthy.stderr.startswith("no answer")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_image_listens_on_every_address_and_does_not_run_as_root(stages, target):
    assert int(dict(stages[target])["USER"].partition(":")[0]) > 0
    assert any("TELETENSOR_HOST=0.0.0.0" in rest for keyword, rest in stages[target] if keyword == "ENV")


def test_the_cpu_image_is_the_default(stages):
    assert list(stages)[-1] == "cpu"


@pytest.mark.parametrize("major", ["12", "13"])
def test_the_cuda_image_is_built_like_the_cpu_image_but_with_a_cuda_extra(stages, project, major):
    """Its install is gigabytes, so this is how it shares in the test of the other."""

    def commands(target):
        steps = (f"{keyword} {rest}" for keyword, rest in stages[target] if keyword not in ("ARG", "ENV"))
        return "\n".join(steps).replace("${CUDA_MAJOR}", major)

    assert f"cuda{major}" in project["optional-dependencies"]
    assert commands("cuda") == commands("cpu").replace("[server]", f"[cuda{major}]")


def test_the_build_context_leaves_out_environments_secrets_and_caches(pytestconfig, tmp_path):
    root, context = tmp_path / "root", tmp_path / "context"
    for name in (".env", ".venv/bin/python", ".git/config", "client/a/__pycache__/b.pyc", "client/a/b.py"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    shutil.copy(pytestconfig.rootpath / ".dockerignore", root)

    copy_context(root, context)

    assert [path for path in context.rglob("*") if path.is_file()] == [context / "client/a/b.py"]


def test_the_health_check_fails_while_the_server_takes_no_work(pytestconfig):
    class NotReady(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    with http.server.HTTPServer(("127.0.0.1", 0), NotReady) as listener:
        threading.Thread(target=listener.handle_request, daemon=True).start()
        variables = clean_environment(TELETENSOR_HTTP_PORT=str(listener.server_port))
        done = run(sys.executable, pytestconfig.rootpath / "docker/healthcheck.py", check=False, env=variables)

    assert (done.returncode, done.stderr) == (1, "/readyz answered 503\n")
