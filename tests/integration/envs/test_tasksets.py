"""verifiers tasksets of several turns, played by the real library."""

import asyncio
import json
import select
import socket
import textwrap

import psutil
import pytest

import rl
from rl.cli import main
from rl.core.errors import EngineLost
from rl.core.sequences import Sequence
from rl.engine.protocol import Sampling
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout import frozen
from rl.rollout.policy import RecordingPolicy
from rl.rollout.runner import play
from rl.runs.storage.files import read_lines
from rl.testing import ScriptedPolicy, tool_call
from rl_envs import tasksets
from tests.support import models, runs
from tests.support.foreign import needs
from tests.support.helpers import write
from tests.unit.rollout.test_rollout import letter_by_letter, scripted

pytestmark = needs("verifiers")

TASKSET = """
import verifiers.v1 as vf

class Data(vf.TaskData):
    answer: str

class Notes(vf.State):
    peeks: int = 0

class Guess(vf.Task[Data, Notes]):
    @vf.reward(weight=2.0)
    async def right(self, trace):
        return trace.last_reply == self.data.answer

    @vf.metric
    async def peeks(self, trace):
        return trace.state.peeks
{task}
class Guesses(vf.Taskset[Guess, vf.TasksetConfig]):
    def load(self):
        return [Guess(Data(prompt={prompt}, answer=str(n)), self.config.task) for n in range(7, 15)]
{rest}
"""
TOOLS = """
    class Box(vf.Toolset[vf.{config}, Notes]):
        answer = "shared"

        async def setup_task(self, task):
            self.answer = task.answer

        @vf.tool
        def peek(self) -> str:
            "Looks inside."
            self.state.peeks += 1
            return self.answer

    {owner}.toolsets = classmethod(lambda cls, config: [Box(vf.{config}({options}))])

    if __name__ == "__main__":
        Box.run()
"""
GAME = """
    class GameConfig(vf.EnvConfig):
        player: vf.AgentConfig = vf.AgentConfig()

    class Game(vf.Env[GameConfig]):
        async def run(self, task, agents):
            async with agents.player.interaction(task) as game:
                said = await game.turn("Guess")
                while not said.terminated and said.last_reply != task.data.answer:
                    said = await game.turn("Again")

        async def finalize(self, task, episode):
            (trace,) = episode.traces
            trace.record_reward("brief", -len(str(trace.messages)) % 7 if self.config.player.max_turns == 2 else 0)
"""
DUEL = """
    class DuelConfig(vf.EnvConfig):
        first: vf.AgentConfig = vf.AgentConfig()
        second: vf.AgentConfig = vf.AgentConfig()

    class Duel(vf.Env[DuelConfig]):
        async def run(self, task, agents):
            await agents.first.run(task)
            await agents.second.run(task)
"""
HARNESS = '''
    PROGRAM = """
    import json, os, sys, urllib.request
    messages = [{"role": "user", "content": f"{sys.argv[2]} {os.path.exists(sys.argv[3])}"}]
    for _ in range(2):
        headers = {"Authorization": "Bearer " + os.environ["KEY"], "Content-Type": "application/json"}
        body = json.dumps({"model": "any", "messages": messages}).encode()
        answer = urllib.request.urlopen(urllib.request.Request(sys.argv[1] + "/chat/completions", body, headers))
        messages += [json.load(answer)["choices"][0]["message"], {"role": "user", "content": "Sure?"}]
    open("answer.txt", "w").write(messages[-2]["content"])
    """

    class Twice(vf.Harness[vf.HarnessConfig]):
        async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
            program = await runtime.prepare_uv_script(PROGRAM)
            return await runtime.run_program([*program, endpoint, data.prompt, __file__], {"KEY": secret})
'''
STOP = """
    @vf.stop
    async def rude(self, response: vf.Response):
        return "no" in response.message.content
"""
FILE_REWARD = """
    @vf.reward
    async def written(self, runtime):
        return await runtime.read("answer.txt") == self.data.answer.encode()
"""


def taskset(folder, rest="", task="", prompt='f"Guess {n}\'s twin"'):
    source = TASKSET.format(rest=textwrap.dedent(rest), task=task, prompt=prompt)
    return f"{write(folder / 'Guess-Game.py', source)}:Guesses"


def first(name, **options):
    env = tasksets.Verifiers(name, **options)
    return env, next(env.tasks("train"))


def played(name, script, **options):
    episode = rl.testing.play(*first(name, **options), script)
    return episode, tasksets.score()(episode)


def exactly_sampled(folder, name, texts):
    """Plays replies in tokens that no tokenizer would choose, and checks that the learner gets those, as one path."""
    renderer = Renderer(ModelFiles(str(models.save(folder / "model", template=models.WITH_TOOLS))))
    sample = scripted(renderer, *texts)

    async def generate(context, sampling, seed, **_):
        return await sample(context, sampling, seed)

    rollout = asyncio.run(play(*first(name), RecordingPolicy(renderer, generate, Sampling(99), 9999, 0), 60))
    assert rollout.error is None, rollout.crash.traceback
    (path,) = Sequence.of_calls(rollout.episode.calls).paths
    assert path.ids[path.targets].tolist() == [
        token for text in texts for token in (*letter_by_letter(renderer, text), models.EOS)
    ]
    return rollout.episode, tasksets.score()(rollout.episode)


@pytest.fixture
def unused_proxy(monkeypatch):
    """A proxy in the environment, which nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")
        yield
        assert not select.select([proxy], [], [], 0)[0]


@pytest.mark.long
def test_a_tasks_tools_share_its_state_use_no_proxy_and_leave_nothing_running(tmp_path, unused_proxy):
    before = set(psutil.Process().children(recursive=True))
    name = taskset(tmp_path, TOOLS.format(owner="Guess", config="ToolsetConfig", options=""))
    episode, score = exactly_sampled(
        tmp_path, name, ['<tool_call>{ "arguments":{}, "name":"box_peek"}</tool_call>', "7"]
    )
    assert episode.calls[1].messages[-1]["content"] == "7" and score == rl.Score(2, parts={"right": 1, "peeks": 1})
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.long
def test_a_tasksets_tools_start_once_and_keep_episodes_apart(tmp_path):
    env, task = first(taskset(tmp_path, TOOLS.format(owner="Guesses", config="SharedToolsetConfig", options="")))
    before = set(psutil.Process().children())

    async def group():
        policies = [ScriptedPolicy([*[tool_call("box_peek")] * count, "7"]) for count in range(3)]
        rollouts = await asyncio.gather(*(play(env, task, policy, 60) for policy in policies))
        servers = set(psutil.Process().children()) - before
        connections = [found for process in (psutil.Process(), *servers) for found in process.net_connections()]
        return rollouts, servers, {found.laddr.ip for found in connections if found.status == "LISTEN"}

    rollouts, servers, addresses = asyncio.run(group())
    assert addresses == {"127.0.0.1"}
    assert [tasksets.score()(rollout.episode).parts["peeks"] for rollout in rollouts] == [0, 1, 2]
    assert len(servers) == 1 and not servers.pop().is_running()


def test_only_a_task_that_needs_the_library_is_played_by_it(tmp_path):
    name = taskset(tmp_path)
    plain, task = first(name)
    assert plain.is_one_call(task) and not plain.is_one_call(first(name, play={})[1])
    assert played(name, "7")[1] == played(name, "7", play={})[1] == rl.Score(2, parts={"right": 1, "peeks": 0})


def test_an_own_env_opens_the_conversation_and_max_turns_ends_it(tmp_path):
    name = taskset(tmp_path, GAME, prompt="None")
    episode, score = exactly_sampled(tmp_path, name, ["hello", "world", "7"])
    assert [message["content"] for message in episode.messages[::2]] == ["Guess", "Again", "Again"]
    assert (score.value, episode.completion, episode.info["turns"]) == (2, "7", 3)
    episode, score = played(name, "no", play={"player": {"max_turns": 4}})
    assert (score.value, len(episode.calls), episode.info["ended"]) == (0, 4, "max_turns")


def test_an_own_harness_and_a_reward_share_a_sandbox(tmp_path):
    episode, score = exactly_sampled(tmp_path, taskset(tmp_path, HARNESS, FILE_REWARD), ["hello", "7"])
    assert episode.calls[0].messages == [{"role": "user", "content": "Guess 7's twin False"}]
    assert (score.value, score.parts["written"]) == (3, 1)


def test_an_installed_taskset_brings_its_harness(tmp_path, monkeypatch):
    taskset(tmp_path, HARNESS + '\n    __all__ = ["Guesses", "Twice"]', FILE_REWARD)
    (tmp_path / "Guess-Game.py").rename(tmp_path / "guess_twice.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert played("guess-twice", ["hello", "7"])[1].value == 3


@pytest.mark.long
def test_the_librarys_bash_harness_runs_in_the_sandbox(tmp_path):
    script = [tool_call("bash", command=f"printf 7 > answer.txt; ls {tmp_path}"), "7"]
    episode, score = played(taskset(tmp_path, task=FILE_REWARD), script, play={"agent": {"harness": {"id": "bash"}}})
    assert score.value == 3 and "No such file" in episode.calls[1].messages[-1]["content"]


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_simulated_user_is_never_trained(tmp_path, monkeypatch, is_frozen):
    def either(messages):
        if "role-playing" not in messages[0]["content"]:
            return "7" if len(messages) > 1 else "Which?"
        return "###DONE###" if messages[-1]["content"] == "7" else "Help."

    monkeypatch.setattr(frozen, "_declared", {"customer": ScriptedPolicy(either)})
    settings = {"id": "user-sim", "user": {"model": "customer"} if is_frozen else {}}
    episode, score = played(taskset(tmp_path), either, play=settings)
    assert [call.text for call in episode.calls if call.train] == ["Which?", "7"]
    assert (len(episode.calls), score.value, score.parts["user_turns"]) == (2 if is_frozen else 5, 2, 3)


def test_of_two_agents_the_one_that_is_named_is_trained_on_its_own_reward(tmp_path):
    name = taskset(tmp_path, DUEL)
    with pytest.raises(rl.UserError, match=r"play\.trains"):
        played(name, "7")
    episode, score = played(name, ["7", "8"], play={"trains": "first"})
    assert ([call.train for call in episode.calls], score.value) == ([True, False], 2)


def test_a_hook_on_responses_stops_the_episode(tmp_path):
    episode, _ = played(taskset(tmp_path, GAME, STOP, "None"), ["1", "no", "7"])
    assert (len(episode.calls), episode.info["ended"]) == (2, "rude")


@pytest.mark.parametrize(("error", "is_ours"), [("KeyError('reply')", False), ("ConnectionRefusedError()", True)])
def test_a_failure_is_charged_to_the_policy_only_if_it_can_have_caused_it(tmp_path, error, is_ours):
    name = taskset(tmp_path, task=f"\n    @vf.reward\n    async def broken(self):\n        raise {error}")
    rollout = asyncio.run(play(*first(name, play={}), ScriptedPolicy("7"), 60))
    assert error.partition("(")[0] in rollout.error and rollout.infrastructure_failed == is_ours


def test_a_full_context_is_scored_and_a_lost_engine_is_not(tmp_path):
    def failing(error):
        def script(messages):
            if len(messages) > 1:
                raise error
            return "1"

        return script

    name = taskset(tmp_path, GAME, prompt="None")
    episode, score = played(name, failing(rl.ContextOverflow("full")))
    assert (len(episode.calls), score.parts["right"]) == (1, 0)
    with pytest.raises(EngineLost):
        played(name, failing(EngineLost("gone")))


@pytest.mark.parametrize(
    ("rest", "settings", "message"),
    [
        (TOOLS.format(owner="Guess", config="ToolsetConfig", options="colocated=True"), None, "Box installed in"),
        ("", {"agent": {"harness": {"id": "codex"}}}, "codex downloads"),
        ("", {"agent": {"runtime": {"type": "modal"}}}, "asks for modal"),
        ("", {"agent": {"client": {"type": "eval"}}}, "no endpoint"),
        ("", {"agent": {"model": "wise"}}, "no model named wise"),
        ("", {"agnet": {}}, "agnet"),
        ("", {"id": "no-such-env"}, "no-such-env"),
        ("", {"trains": "solver"}, "Choose from: agent"),
    ],
)
def test_what_cannot_be_played_here_is_refused_before_a_run(tmp_path, monkeypatch, rest, settings, message):
    monkeypatch.setattr(frozen, "_declared", {})
    with pytest.raises(rl.UserError, match=message):
        first(taskset(tmp_path, rest), play=settings)


@pytest.mark.long
@pytest.mark.parametrize("runtime", ["local", "ray"])
def test_a_run_trains_on_every_turn(project, tiny, capsys, runtime):
    env = {"use": "verifiers", "taskset": taskset(project, GAME, prompt="None"), "play": {"player": {"max_turns": 2}}}
    recipe = {
        "model": str(tiny),
        "run_dir": "run",
        "runtime": runtime,
        "steps": 2,
        "envs": {"game": env | {"graders": {"own": {"use": "verifiers"}}}},
        "algorithm": {"group_size": 4, "groups_per_step": 2},
        "rollout": {"backend": "transformers", "max_new_tokens": 6},
    }
    write(project / "recipe.yaml", json.dumps(recipe))
    assert main(["preview", "recipe.yaml", "--rows", "1"]) == 0 and "Guess" in capsys.readouterr().out
    runs.train(project)
    records = [record for path in (project / "run/episodes").iterdir() for record in read_lines(path)]
    assert {len(record["calls"]) for record in records} == {2} and len({record["reward"] for record in records}) > 1
    assert all(record["reward"] == record["info"]["verifiers"]["reward"] for record in records)
    assert runs.rows(project / "run", "metrics")[0]["logprob_gap"] < 1e-3
