import httpx
import pytest

import teletensor as tt
from tests.packaging.programs import free_port, listening, substituted
from tests.support.server import Server, eventually
from tests.support.tokens import create_token

pytestmark = pytest.mark.full


def test_prometheus_scrapes_another_tenants_memory_with_the_token_in_its_secret(pytestconfig, tmp_path):
    tokens, secret, config = tmp_path / "tokens.json", tmp_path / "prometheus.token", tmp_path / "prometheus.yml"
    secret.write_text(create_token(tokens, "prometheus", "--admin") + "\n")
    token, port = create_token(tokens, "lab"), free_port()
    flags = (f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/db", f"--web.listen-address=127.0.0.1:{port}")

    def memory_of_lab():
        query = {"query": 'teletensor_tenant_memory_used_bytes{tenant="lab"}'}
        answer = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params=query, trust_env=False, timeout=60)
        return [int(row["value"][1]) for row in answer.json()["data"]["result"]] if answer.is_success else []

    with Server("--token-file", tokens) as server, tt.connect(server.grpc_url, token=token, new=True) as session:
        held = tt.random.normal(0, 1, (1 << 20,))
        session.sync()
        changes = {"server:8000": f"127.0.0.1:{server.http_port}", "/run/secrets/prometheus_token": secret, "15s": "1s"}
        config.write_text(substituted((pytestconfig.rootpath / "docker/prometheus.yml").read_text(), changes))

        with listening(("prometheus", *flags), port, tmp_path / "log"):
            eventually(memory_of_lab, 60)
            assert memory_of_lab() == [held.nbytes]
