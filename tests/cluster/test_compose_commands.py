"""The commands of compose.cluster.yaml, run without Docker."""

import contextlib
import os
import re
import secrets
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import teletensor as tt
from tests.support.cluster import ray_environment
from tests.support.server import clean_environment, eventually
from tests.support.tokens import create_token

pytestmark = [pytest.mark.full, pytest.mark.ray]


def test_the_head_and_a_worker_that_start_together_serve_a_client(pytestconfig, tmp_path):
    services = yaml.safe_load((pytestconfig.rootpath / "compose.cluster.yaml").read_text())["services"]
    token, log = create_token(tmp_path / "tokens", "me"), tmp_path / "log"
    (tmp_path / "ray_token").write_text(secrets.token_hex(32) + "\n")
    (tmp_path / "data").mkdir()

    def local(text):
        text = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text)
        return text.replace("head:", "127.0.0.1:").replace("/run/secrets", str(tmp_path)).replace("/app", str(tmp_path))

    def end_all(home):
        """`ray start` leaves its processes to init, so they are known by the folder that was made for them."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("RAY_TMPDIR") == home:
                    process.kill()

    with ray_environment() as variables, log.open("a") as sink, contextlib.ExitStack() as stack:
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        for name in ("head", "worker"):
            settings = {key: local(value) for key, value in services[name]["environment"].items() if value}
            environment = clean_environment(**variables | settings | {"TELETENSOR_RAY_CPU_WORKERS": "1"})
            command = list(map(local, services[name]["entrypoint"]))
            stack.enter_context(psutil.Popen(command, env=environment, stdout=sink, stderr=sink))
            stack.callback(end_all, variables["RAY_TMPDIR"])
        eventually(lambda: "listening on" in log.read_text(), 150)
        with tt.connect("grpc://127.0.0.1:50051", token=token, new=True):
            assert (tt.devices(), tt.arange(5).sum().item()) == (["cpu:0"], 10)
