"""The transcripts that an `AgentEnv` keeps of its sub-agents."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import rl
from rl.core import secrets
from rl.rollout import frozen
from rl.rollout.runner import play
from rl.testing import ScriptedPolicy, tool_call

KEY = "sk-0123456789abcdefghij"


class Office(rl.AgentEnv):
    @asynccontextmanager
    async def setup(self, scene):
        async def read() -> str:
            return f"The key is {KEY}."

        async def wait() -> None:
            await asyncio.sleep(60)

        scene.tools += [read, wait]
        yield


def helper_script(messages):
    task, last = messages[1]["content"], messages[-1]["content"]
    if task == "crash":
        raise KeyError("no reply")
    if "Write a summary" in last:
        return "I have read it."
    return tool_call(task) if last in ("read", "wait") else "Done."


@pytest.fixture(autouse=True)
def helper(monkeypatch):
    monkeypatch.setattr(frozen, "_declared", {"helper": ScriptedPolicy(helper_script)})


def delegating(*tasks):
    return "".join(tool_call("delegate", task=task) for task in tasks)


def test_every_sub_agent_leaves_a_transcript_however_it_ended(monkeypatch):
    class Greeting(Office):
        async def run(self, task, policy):
            await policy.chat([{"role": "user", "content": "Hello"}])
            return await super().run(task, policy)

    monkeypatch.setattr(secrets, "_known", {KEY: True})
    policy = ScriptedPolicy(["Hi", delegating("read", "crash", "?"), delegating("wait")])
    env = Greeting(subagent="helper", time_limit_s=0.5)
    info = asyncio.run(play(env, rl.Task("t", "Go."), policy, 30)).episode.info
    assert info["ended"] == "time" and info["subagents"] == 3
    found = [(own["call"], own["task"], own["ended"]) for own in info["delegations"]]
    assert found == [(1, "read", "answer"), (1, "crash", "error"), (2, "wait", "time")]
    read, crashed, waited = (own["messages"] for own in info["delegations"])
    assert [message["role"] for message in read] == ["system", "user", "assistant", "tool", "assistant"]
    assert read[2]["tool_calls"][0]["id"] == read[3]["tool_call_id"]
    assert read[3]["content"] == f"The key is {secrets.HIDDEN}."
    assert len(crashed) == 2 and waited[-1]["tool_calls"][0]["function"]["name"] == "wait"


def test_a_transcript_keeps_what_a_summary_cleared_and_the_leaders_summaries_count_as_calls():
    script = [tool_call("read"), "So far, so good.", delegating("read"), "Still good.", "Finished."]
    episode = rl.testing.play(Office(subagent="helper", summarise_at=1), rl.Task("t", "Go."), script)
    (delegation,) = episode.info["delegations"]
    assert episode.calls[delegation["call"]].text == delegating("read")
    *_, result, request, summary, resumed, report = (message["content"] for message in delegation["messages"])
    assert KEY in result and "Write a summary" in request
    assert summary == "I have read it." and summary in resumed and report == "Done."


def test_without_sub_agents_there_is_no_such_key():
    assert "delegations" not in rl.testing.play(Office(), rl.Task("t", "Go."), "Done.").info
