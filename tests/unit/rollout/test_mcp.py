"""What the policy sees of a real MCP server, and which of its failures the policy answers for."""

import asyncio
import json
import sys

import pytest

import rl
from rl.rollout.agents import tools
from rl.rollout.runner import play
from rl.testing import ScriptedPolicy, tool_call
from tests.support import mcp_server

JSON = "application/json"


@pytest.fixture(scope="module")
def http():
    with mcp_server.over_http() as served:
        yield served


def played(server, *calls, retries=0):
    policy = ScriptedPolicy(["".join(calls), "Done."])
    rollout = asyncio.run(play(rl.AgentEnv(mcp=[server], retries=retries), rl.Task("t", "Go."), policy, 60))
    return rollout, [message["content"] for message in policy.calls[-1].messages if message["role"] == "tool"]


def rpc_error(code, message):
    return json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}})


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_servers_own_errors_and_resources_reach_the_policy(http, transport):
    server = http[0] if transport == "http" else f"{sys.executable} {mcp_server.__file__}"
    refusals = [tool_call("refuse", code=code) for code in (-32000, -32001, -32600, -32602, -32603)]
    rollout, seen = played(server, *refusals, tool_call("fetch"))
    assert rollout.error is None and rollout.episode.info["tool_errors"] == 5
    assert seen[:5] == ["Error: no such book"] * 5
    assert seen[-1].splitlines() == [
        "Found:",
        "First page.",
        "[resource file:///a.png]",
        "[resource_link file:///b.txt]",
        "[image]",
    ]


@pytest.mark.parametrize(
    "fault",
    [
        *((status, "text/html", "<h1>No</h1>") for status in (200, 202, 400, 401, 403, 404, 429, 500, 502, 503)),
        (500, JSON, rpc_error(-32603, "Internal server error")),
        (400, JSON, rpc_error(-32000, "Bad Request: No valid session ID provided")),
        (200, JSON, "{"),
        (200, "text/event-stream", ""),
        (200, "text/event-stream", None),
    ],
)
def test_an_http_failure_is_retried_and_never_scored(http, fault, monkeypatch):
    monkeypatch.setattr(tools, "_FIRST_WAIT_S", 0)
    url, faults = http
    faults[:] = [fault]
    rollout, _ = played(url, tool_call("echo", text="hi"))
    assert rollout.infrastructure_failed and (fault[0] == 200 or str(fault[0]) in rollout.error)
    faults[:] = [fault]
    rollout, seen = played(url, tool_call("echo", text="hi"), retries=1)
    assert (rollout.error, seen, rollout.episode.info["tool_errors"]) == (None, ["hi"], 0)


@pytest.mark.parametrize("fault", [(400, JSON, rpc_error(-32602, "text is too short")), (413, "text/html", "Too big")])
def test_a_status_that_the_arguments_caused_is_the_policys(http, fault):
    url, faults = http
    faults[:] = [fault]
    rollout, (seen,) = played(url, tool_call("echo", text="hi"))
    assert rollout.error is None and seen.startswith("Error: ")


def test_one_calls_failure_is_not_put_on_another_of_its_turn(http):
    url, faults = http
    faults[:] = [(503, "text/html", "")]
    rollout, seen = played(url, *[tool_call("refuse", code=-32603)] * 3, retries=1)
    assert rollout.error is None and seen == ["Error: no such book"] * 3
