import pytest

from tests.support.server import Server
from tests.support.tokens import create_token


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A server with `tokens` for the tenants ada (64 MiB), bob and ops (an admin), and a data folder."""
    folder = tmp_path_factory.mktemp("team")
    path, data = folder / "tokens.json", folder / "data"
    data.mkdir()
    terms = {"ada": ("--quota", "64MiB"), "bob": (), "ops": ("--admin",)}
    tokens = {name: create_token(path, name, *flags) for name, flags in terms.items()}
    with Server("--token-file", str(path), "--data-dir", str(data), "--memory-limit", "512MiB") as running:
        running.tokens, running.token_file, running.data = tokens, path, data
        yield running
        assert "Traceback" not in running.log, running.log
        assert not any(token in running.log for token in tokens.values())
