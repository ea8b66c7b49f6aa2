"""`/metrics`, read with Prometheus's own parser."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.callers import GrpcCaller, HttpCaller, refusal
from tests.operations.team import MIB, ODD_NAMES, calling, in_a_long_kernel
from tests.support.server import Server, eventually


def scrape(server, token=None):
    response = server.get("/metrics", token).raise_for_status()
    return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]


def values(samples, name, **labels):
    return [s.value for s in samples if s.name == f"teletensor_{name}" and labels.items() <= s.labels.items()]


def test_an_admin_sees_what_each_tenant_holds_and_has_run(team):
    samples = scrape(team.server, team.tokens["ops"])
    assert values(samples, "ready") == [1]
    assert values(samples, "device_memory_limit_bytes", device="cpu") == [64 * MIB]
    assert values(samples, "device_memory_used_bytes") == [sum(values(samples, "tenant_memory_used_bytes"))]
    assert values(samples, "tenant_quota_bytes") == [8 * MIB]
    for tenant, op, held in (("vision", "tanh", 3 * MIB), ("search", "exp", MIB)):
        assert values(samples, "tenant_memory_used_bytes", tenant=tenant) == [held]
        assert values(samples, "ops_total", op=op) == values(samples, "ops_total", op=op, tenant=tenant) == [1]
        assert values(samples, "sessions", tenant=tenant) == values(samples, "published", tenant=tenant) == [1]


def test_a_tenant_sees_nothing_of_another_nor_of_the_process(team):
    assert team.server.get("/metrics").status_code == 401
    samples = scrape(team.server, team.tokens["vision"])
    assert {each.labels["tenant"] for each in samples if "tenant" in each.labels} == {"vision"}
    assert all(each.name.startswith("teletensor_") for each in samples)
    figures = [values(samples, f"device_memory_{kind}_bytes") for kind in ("limit", "used", "pooled")]
    assert figures == [[8 * MIB], [3 * MIB], [0]]


def test_the_token_may_be_a_password(team):
    url = f"{team.server.http_url}/metrics"
    assert httpx.get(url, auth=("x", team.tokens["search"]), trust_env=False).status_code == 200
    assert httpx.get(url, auth=("x", "wrong"), trust_env=False).status_code == 401


def test_odd_names_come_back_whole_and_make_no_sample_of_their_own(team):
    samples = scrape(team.server, team.tokens["ops"])
    assert {each.labels["tenant"] for each in samples if each.name == "teletensor_sessions"} == set(team.tokens)
    assert [values(samples, "published", tenant=name) for name in ODD_NAMES] == [[1]] * len(ODD_NAMES)
    assert {each.name.partition("_")[0] for each in samples} <= {"teletensor", "process"}


@pytest.mark.parametrize(("kind", "route"), [(HttpCaller, "DELETE /v1/tensors/{tensor_id}"), (GrpcCaller, "Free")])
def test_requests_are_counted_by_route_and_code(team, kind, route):
    token, labels = team.tokens["ops"], {"route": route, "tenant": "ops"}
    with calling(team.server, token, kind) as caller:
        for number in range(3):
            refusal(caller.free, f"nothing-{number}")
    eventually(lambda: values(scrape(team.server, token), "requests_total", code="not_found", **labels) == [3])
    samples = scrape(team.server, token)
    buckets = values(samples, "request_seconds_bucket", **labels)
    assert buckets == sorted(buckets)
    assert buckets[-1:] == values(samples, "request_seconds_count", **labels) == [3]


def test_made_up_paths_and_ops_make_no_new_labels(team):
    with calling(team.server, team.tokens["search"]) as caller:
        refusal(caller.get, "/made-up")
        refusal(caller.op, "made-up")
    samples = scrape(team.server, team.tokens["search"])
    assert values(samples, "requests_total", route="other") == [1]
    assert not any("made-up" in str(each.labels) for each in samples)


def test_metrics_and_status_are_answered_during_a_long_kernel():
    with Server("--threads", "1") as server, in_a_long_kernel(server) as is_running:
        assert values(scrape(server), "sessions") == [1]
        assert server.get("/").status_code == 200
        assert is_running()
