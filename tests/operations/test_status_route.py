"""What the server sends for the status page. `test_browser.py` has what a browser makes of it."""

import json

from tests.operations.team import MIB


def test_the_page_asks_for_the_token_as_a_password_and_is_no_part_of_the_api(team):
    refused = team.server.get("/")
    assert (refused.status_code, refused.headers["www-authenticate"].split()[0]) == (401, "Basic")
    assert team.server.get("/", team.tokens["search"]).headers["content-type"] == "text/html; charset=utf-8"
    assert not {"/", "/v1/status"} & set(team.server.get("/openapi.json").json()["paths"])


def test_the_policy_allows_only_the_pages_own_script_and_no_framing(team):
    header = team.server.get("/", team.tokens["search"]).headers["content-security-policy"]
    policy = {name: sources for name, *sources in map(str.split, header.split(";"))}
    assert policy["default-src"] == policy["frame-ancestors"] == ["'none'"]
    assert [source[:8] for source in policy["script-src"] + policy["style-src"]] == ["'sha256-"] * 2


def test_a_tenants_figures_hold_nothing_of_another(team):
    status = team.server.get("/v1/status", team.tokens["vision"]).json()
    assert "search" not in json.dumps(status)
    assert {"tanh", "exp"} & {row["op"] for row in status["ops"]} == {"tanh"}
    assert [(row["memory_limit"], row["bytes_in_use"]) for row in status["devices"]] == [(8 * MIB, 3 * MIB)]
    assert {name: held[-1] for name, held in status["history"]["bytes_in_use"].items()} == {"vision": 3 * MIB}
