import pytest

from tests.operations.team import team_at_work


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    with team_at_work(tmp_path_factory.mktemp("team")) as running:
        yield running
