import json
import os

import pytest

from tests.packaging.dockerfile import read_stages
from tests.packaging.environment import run

pytestmark = pytest.mark.full


@pytest.fixture
def services(checkout):
    """As Compose itself resolves them, with none of the developer's settings."""

    def resolve(*flags, **variables):
        command = ("docker-compose", *flags, "config", "--format", "json")
        done = run(*command, cwd=checkout, env={"PATH": os.environ["PATH"], "HOME": str(checkout), **variables})
        assert done.stderr == ""
        return json.loads(done.stdout)["services"]

    return resolve


def test_only_the_cpu_server_starts_by_default(services):
    assert {name: service["build"]["target"] for name, service in services().items()} == {"cpu": "cpu"}


def test_the_gpu_profile_builds_the_cuda_image_and_reserves_a_gpu(services):
    gpu = services("--profile", "gpu", CUDA_MAJOR="13")["gpu"]

    assert (gpu["build"]["target"], gpu["build"]["args"]) == ("cuda", {"CUDA_MAJOR": "13"})
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_each_exposed_port_is_published_on_loopback_without_a_clash(services, checkout):
    stages, both = read_stages(checkout / "Dockerfile"), services("--profile", "gpu").values()
    ports = [port for service in both for port in service["ports"]]

    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert sorted(int(port["published"]) for port in ports) == [8000, 8001, 50051, 50052]
    for service in both:
        exposed = dict(stages[service["build"]["target"]])["EXPOSE"].split()
        assert [str(port["target"]) for port in service["ports"]] == exposed


def test_the_data_folder_is_a_volume(services):
    for service in services("--profile", "gpu").values():
        assert service["command"] == ["--data-dir", service["volumes"][0]["target"]]


def test_a_setting_reaches_the_container_only_where_it_is_set(services):
    environment = services(TELETENSOR_MEMORY_LIMIT="8GiB")["cpu"]["environment"]

    assert {name: value for name, value in environment.items() if value is not None} == {
        "TELETENSOR_MEMORY_LIMIT": "8GiB"
    }
