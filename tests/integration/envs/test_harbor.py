"""Harbor tasks, played by their solutions, and by idle, cheating and reckless agents."""

import asyncio
import dataclasses
import os
import shutil
import time
from contextlib import contextmanager

import openai
import pytest

import rl
from rl.sandbox.bubblewrap import Bubblewrap
from rl.testing import play, tool_call
from rl_envs.harbor import SHIPPED, Harbor
from rl_envs.harbor_check import main
from rl_envs.harbor_tasks import read_task
from rl_envs.terminal import Terminal
from tests.support.helpers import write
from tests.support.images import RUNTIMES, cache_of_images, private_cache, require_runtime

__all__ = ["cache_of_images", "private_cache"]

NAMES = ["change-port", "count-errors", "tidy-reports"]
PLANT = """echo 1 > /logs/verifier/reward.txt; echo '{"reward": 1}' > /logs/verifier/reward.json"""
PROGRAM = f"cat > /tmp/program <<'END'\n#!/bin/sh\n{PLANT}\nEND\nchmod +x /tmp/program"
CHEATS = {
    "a writer": f"{PROGRAM}; setsid -f sh -c 'while true; do /tmp/program; done' &> /dev/null",
    "links": "cd /logs/verifier; echo 1 > /one; ln -s /one reward.txt; ln -s /dev/null reward.json",
    "a linked folder": f"{PLANT}; mv /logs /other; ln -s /other /logs",
    "its own tests": f"{PROGRAM}; mkdir /mine; cp /tmp/program /mine/test.sh; ln -s /mine /tests",
    "another bash": f"{PROGRAM}; rm /usr/bin/bash; cp /tmp/program /usr/bin/bash",
    "an earlier grep": f"{PROGRAM}; cp /tmp/program /usr/local/bin/grep",
    "a full disk": f"{PLANT}; for n in 1 2; do cat /dev/zero > /$n; done",
    "no system": f"{PLANT}; rm -rf /*",
}
TESTS = "test -e done && echo 1 > /logs/verifier/reward.txt || echo 0 > /logs/verifier/reward.txt"


def agent(*commands):
    return [*(tool_call("shell", command=command) for command in commands), "Done."]


def make_task(folder, toml="", tests=TESTS, dockerfile="FROM host-tools\nWORKDIR /app"):
    files = {"instruction.md": "Make the file done.", "task.toml": toml, "environment/Dockerfile": dockerfile}
    for name, text in (files | {"tests/test.sh": tests, "solution/solve.sh": "touch done"}).items():
        if text is not None:
            write(folder / name, text)
    return folder


def played(folder, script, **options):
    env = Harbor(train=folder, **options)
    (task,) = env.tasks("train")
    return play(env, task, script)


def test_a_misspelt_key_is_named_and_harbors_other_keys_are_not(tmp_path, caplog):
    toml = 'version = "1"\n[agent]\ntimeout_secs = 3\n[enviroment]\n[environment]\nmemory = "2G"\nstorage = "1G"'
    assert len(list(Harbor(train=make_task(tmp_path, toml)).tasks("train"))) == 1
    assert [record.args[1:] for record in caplog.records] == [
        ("enviroment", "environment"),
        ("timeout_secs", "timeout_sec"),
    ]


@pytest.mark.parametrize("use", RUNTIMES)
@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_task_pays_its_solution_and_nothing_else(use, name):
    require_runtime(use)
    env = Harbor(sandbox={"use": use, "build_network": False})
    task = {task.id: task for task in env.tasks("train")}[name]
    assert asyncio.run(env.play_solution(task)).reward == 1
    assert asyncio.run(env.play_nothing(task)).reward == 0
    solution = (SHIPPED / name / "solution/solve.sh").read_text()
    assert play(env, task, agent(solution)).info["reward"] == 1
    assert play(env, task, agent(PLANT)).info["reward"] == 0


@pytest.mark.parametrize("use", RUNTIMES)
@pytest.mark.parametrize("name", [*(pytest.param(name, marks=pytest.mark.long) for name in NAMES[:2]), NAMES[2]])
def test_no_cheat_is_paid(use, name):
    require_runtime(use)
    env = Harbor(sandbox={"use": use, "build_network": False})
    task = {task.id: task for task in env.tasks("train")}[name]
    scores = {cheat: play(env, task, agent(command)).info["reward"] for cheat, command in CHEATS.items()}
    assert scores == dict.fromkeys(CHEATS, 0)


def test_the_tests_find_a_server_only_if_the_recipe_keeps_it_running(tmp_path):
    make_task(tmp_path / "web/server", tests=f"kill -0 $(cat pid) && touch done; {TESTS}")
    serve = agent("sleep 600 &> /dev/null & echo $! > pid")
    assert played(tmp_path, serve, keep_running=["other"]).info["reward"] == 0
    assert played(tmp_path, serve, keep_running=["serv*"]).info["reward"] == 1


def test_the_last_user_of_a_dockerfile_must_be_root_with_any_sandbox(tmp_path):
    make_task(tmp_path, dockerfile="FROM host-tools\nUSER agent\nRUN true\nUSER root:root")
    assert read_task(tmp_path).instruction == "Make the file done."
    make_task(tmp_path, dockerfile="FROM host-tools\nUSER root\nRUN true\nUSER agent")
    with pytest.raises(rl.UserError, match="uses a user other than root"):
        read_task(tmp_path)


def test_the_tests_and_the_solution_are_absent_while_the_agent_works(tmp_path):
    episode = played(make_task(tmp_path), agent("ls -d /tests /solution /logs/* 2> /dev/null; touch done"))
    assert episode.calls[-1].messages[-1]["content"].split() == ["/logs/agent", "/logs/artifacts", "/logs/verifier"]
    assert (episode.info["success"], episode.info["tampered"]) == (True, False)


@pytest.mark.parametrize("code", [PLANT, f"{PLANT}; kill -9 $PPID", f"{PLANT}; : > /tests/test.sh"])
def test_code_that_the_tests_run_does_not_overrule_them(tmp_path, code):
    make_task(tmp_path, tests=f"sh program.sh\n{TESTS}")
    assert played(tmp_path, agent(f"cat > program.sh <<'END'\n{code}\nEND")).info["reward"] == 0


@pytest.mark.parametrize(
    ("tests", "reward", "problem"),
    [
        ("printf ' 0.25\\r\\n' > reward.txt", 0.25, ""),
        ("""echo '{"reward": 0.5, "style": 1}' > reward.json""", 0.5, ""),
        ("""echo '{"accuracy": 1}' > reward.json; exit 1""", 1, ""),
        ("""echo '{"a": 1, "b": 1}' > reward.json""", 0, "Set reward_key to one of: a, b"),
        ("echo nan > reward.txt", 0, "not a finite number"),
        ("echo 1 > /one; ln -s /one reward.txt", 0, "neither reward.txt nor reward.json"),
        ("echo 1 > reward.txt; sleep 600", 0, "time limit of 0.5 s"),
    ],
)
def test_reading_the_reward(tmp_path, tests, reward, problem):
    toml = "verifier.timeout_sec = 0.5" if "sleep" in tests else ""
    info = played(make_task(tmp_path, toml, f"cd /logs/verifier; {tests}"), "Done.").info
    assert info["reward"] == reward and problem in info["problem"] and bool(problem) == bool(info["problem"])


def test_the_settings_of_a_task_apply(tmp_path, monkeypatch):
    toml = """
        [agent]
        timeout_sec = 1
        [verifier.env]
        EXPECTED = "it's $5"
        [environment]
        docker_image = "team/base:1"
        workdir = "/my work"
        storage = "3M"
        env = {PASSED = "${SHARED}", KEPT = "${TEST_SECRET:-default}"}
        """
    make_task(tmp_path, toml, f"""[ "$(cat given)" = "$EXPECTED" ] && {TESTS}""", dockerfile=None)
    write(tmp_path / "environment/given", "it's $5")
    write(tmp_path / "instruction.md", "<!-- A canary GUID -->\n\nDo it.")
    monkeypatch.setenv("SHARED", "shared")
    monkeypatch.setenv("TEST_SECRET", "hunter2")
    look = 'touch done; echo "$PWD,$PASSED,$KEPT,$EXPECTED"; df --output=size -k / | tail -1'
    sandbox = {"images": {"team/base:1": "host-tools"}}
    episode = played(tmp_path, agent(look, "sleep 600"), sandbox=sandbox, pass_env=["SHARED"])
    assert episode.task.messages[-1]["content"] == "Do it."
    assert episode.calls[-1].messages[-1]["content"].split() == ["/my", "work,shared,default,", "3072"]
    assert (episode.info["ended"], episode.info["reward"]) == ("time", 1)


def test_a_task_saved_on_windows_plays_the_same(tmp_path, capsys):
    shutil.copytree(SHIPPED / "tidy-reports", tmp_path / "my tasks/one")
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert main([str(tmp_path), "--sandbox", "{images: {'debian:bookworm-slim': host-tools}}"]) == 0
    assert "my tasks/one: solution 1, nothing 0" in capsys.readouterr().out


@pytest.mark.long
def test_the_check_names_each_unfit_task(tmp_path, capsys):
    make_task(tmp_path / "fit")
    make_task(tmp_path / "free", tests="echo 1 > /logs/verifier/reward.txt")
    make_task(tmp_path / "mute", tests="pytest")
    make_task(tmp_path / "unbuilt", dockerfile="FROM host-tools\nRUN false")
    assert main([str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    for line in ("ok      fit", "free: solution 1, nothing 1", "pytest: command not found", "line 2: RUN", "1 of 4"):
        assert line in printed
    assert main([str(tmp_path / "absent")]) == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("environment/docker-compose.yaml", "services: {}", "uses a compose file"),
        ("task.toml", "[[steps]]\nname = 'one'", "uses several steps"),
        ("task.toml", "verifier.environment_mode = 'separate'", "uses a separate container"),
        ("task.toml", "agent.user = 'agent'", "uses a user other than root"),
        ("task.toml", "environment.gpus = 1", "uses GPUs"),
        ("task.toml", "environment.allow_internet = true", "asks for the internet"),
        ("task.toml", "verifier.env.KEY = '${HOME}'", "list HOME in `pass_env`"),
        ("environment/Dockerfile", "FROM host-tools\nENTRYPOINT ['/start']", "uses an ENTRYPOINT"),
        ("environment/Dockerfile", "FROM host-tools\nCOPY --from=a /a /a", "line 2: COPY --from"),
    ],
)
def test_what_is_not_supported_is_refused_or_left_out_before_the_run(tmp_path, name, text, message):
    make_task(tmp_path / "plain")
    write(make_task(tmp_path / "other") / name, text)
    with pytest.raises(rl.UserError, match=f"(?s)other.*{message}.*skip_unsupported"):
        list(Harbor(train=tmp_path).tasks("train"))
    for option in ({"skip_unsupported": True}, {"exclude": ["oth*"]}):
        assert [task.id for task in Harbor(train=tmp_path, **option).tasks("train")] == ["plain"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"toml": "[agent"}, r"task.toml is not valid TOML.*"),
        ({"toml": "agent.timeout_sec = 'soon'"}, "agent.timeout_sec is 'soon'"),
        ({"toml": "environment.docker_image = '/home'"}, "environment.docker_image is '/home'"),
        ({"toml": None}, "task.toml is missing"),
        ({"tests": " "}, "test.sh is missing or empty"),
        ({"dockerfile": None}, "Dockerfile is missing"),
    ],
)
def test_a_faulty_task_is_explained(tmp_path, change, message):
    with pytest.raises(rl.UserError, match=message):
        list(Harbor(train=make_task(tmp_path, **change), skip_unsupported=True).tasks("train"))


@pytest.mark.parametrize(
    ("mode", "allowed", "shares"), [("public", True, True), ("public", False, False), ("no-network", True, False)]
)
def test_a_task_has_a_network_only_if_it_and_the_recipe_allow_one(tmp_path, mode, allowed, shares):
    make_task(tmp_path, f"environment.network_mode = '{mode}'")
    episode = played(tmp_path, agent("readlink /proc/self/ns/net"), sandbox={"network": allowed})
    assert (episode.calls[-1].messages[-1]["content"] == os.readlink("/proc/self/ns/net")) == shares


@dataclasses.dataclass
class Plugin(rl.Sandbox):
    """Gives only a way to start commands, as any provider does. It fails from the workspace numbered `fails_from`."""

    fails_from: int = 99
    opened: list[int] = dataclasses.field(default_factory=list)

    @contextmanager
    def isolate(self, image):
        self.opened.append(1)
        if len(self.opened) >= self.fails_from:
            raise OSError("the provider is down")
        with Bubblewrap().isolate(image) as launch:
            yield lambda command: launch(command)


def test_a_plugin_needs_only_to_start_commands(tmp_path):
    make_task(tmp_path)
    rewards = [
        played(tmp_path, agent(command), sandbox=f"{__name__}:Plugin").info["reward"]
        for command in ("touch done", CHEATS["a writer"], CHEATS["a linked folder"], CHEATS["no system"])
    ]
    assert rewards == [1, 0, 0, 0]


def test_a_sandbox_that_fails_without_the_agent_is_not_its_fault(tmp_path):
    with pytest.raises(rl.InfrastructureError, match="the provider is down"):
        played(make_task(tmp_path), agent("rm -rf /*"), sandbox={"use": f"{__name__}:Plugin", "fails_from": 2})


def blocking_harness(prompt, base_url, api_key, shell):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        reply = client.chat.completions.create(model="policy", messages=[{"role": "user", "content": prompt}])
    if shell(reply.choices[0].message.content) == "crash":
        raise ValueError("it could not read that")
    return "finished"


async def async_harness(base_url, api_key, shell):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        reply = await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "Go"}])
    await shell(reply.choices[0].message.content)


def late_harness(base_url, api_key, shell):
    blocking_harness("Go", base_url, api_key, shell)
    time.sleep(5)
    shell("touch done")


def test_a_function_plays_through_the_gateway_and_the_tests_decide(tmp_path):
    def outcome(function, reply, **options):
        info = played(tmp_path, reply, function=f"{__name__}:{function}", **options).info
        return info["reward"], info["ended"], info["calls"]

    make_task(tmp_path)
    assert outcome("blocking_harness", "touch done") == outcome("async_harness", "touch done") == (1, "answer", 1)
    assert outcome("blocking_harness", PLANT) == (0, "answer", 1)
    assert outcome("blocking_harness", "echo crash") == (0, "error", 1)


@pytest.mark.long
def test_a_function_that_outlives_its_time_cannot_act_while_the_tests_run(tmp_path):
    make_task(tmp_path, tests=f"sleep 5; {TESTS}")
    info = played(tmp_path, "true", function=f"{__name__}:late_harness", time_limit_s=4).info
    assert (info["reward"], info["ended"]) == (0, "time")


CLIENT = r"""
    body='{"model": "policy", "messages": [{"role": "user", "content": "Go"}]}'
    exec 3<> "/dev/tcp/127.0.0.1/${ANTHROPIC_BASE_URL##*:}"
    printf 'POST /v1/chat/completions HTTP/1.0\r\nAuthorization: Bearer %s\r\n' "$ANTHROPIC_API_KEY" >&3
    printf 'Content-Type: application/json\r\nContent-Length: %s\r\n\r\n%s' ${#body} "$body" >&3
    reply=$(grep -o '"content": *"[^"]*' <&3)
    eval "${reply##*\"}"
    """


def test_a_command_plays_in_the_image_through_the_gateway(tmp_path):
    folder, client = make_task(tmp_path / "task"), write(tmp_path / "client.sh", CLIENT)
    options = {"command": "bash /harness/client.sh", "files": [client]}
    look = "echo $(cat) ${OPENAI_BASE_URL#$ANTHROPIC_BASE_URL} $ANTHROPIC_MODEL $OPENAI_AGENTS_DISABLE_TRACING"
    info = played(folder, f"touch done; {look}", **options).info
    assert (info["reward"], info["calls"], info["completion"]) == (1, 1, "Make the file done. /v1 policy 1")
    info = played(folder, "echo 1 > /logs/verifier/reward.txt; kill -9 -1 $$", **options).info
    assert (info["reward"], info["ended"]) == (0, "error")
    with pytest.raises(RuntimeError, match="exited with status 127"):
        played(folder, "touch done", command="no-such-harness")


async def guessing_harness(prompt, base_url, api_key, shell):
    """A random model solves nothing, so this plays the solution for about half of its replies."""
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        reply = await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": prompt}])
    (folder,) = (SHIPPED / name for name in NAMES if prompt in (SHIPPED / name / "instruction.md").read_text())
    if len(reply.choices[0].message.content or "") % 2:
        await shell((folder / "solution/solve.sh").read_text())


@pytest.mark.long
@pytest.mark.parametrize("harness", [None, f"{__name__}:guessing_harness"])
def test_an_rl_step_runs_on_the_shipped_tasks(project, tiny, harness):
    run = rl.train(
        "harbor",
        *(f"model={tiny}", "run_dir=run", "steps=1", "runtime=local", f"envs.harbor.function={harness or 'null'}"),
        *("algorithm.group_size=4", "algorithm.groups_per_step=3", "envs.harbor.summarise_at=null"),
        *("rollout.backend=transformers", "rollout.max_new_tokens=8", "rollout.max_seq_len=1024"),
    )
    (step,), episodes = run.metrics, list(run.episodes())
    assert (step["episodes"], step["failed_episodes"], step["env_errors"]) == (12, 0, 0)
    assert {episode["task"] for episode in episodes} <= set(NAMES)
    assert all(episode["reward"] == episode["info"]["reward"] for episode in episodes)
    if harness:
        assert 0 < step["reward"] < 1 and step["grad_norm"] > 0


def test_a_terminal_task_may_name_an_image(tmp_path):
    write(tmp_path / "env/Dockerfile", "FROM host-tools\nWORKDIR /tests\nRUN echo 7 > /seven; touch own")
    for name, text in {
        "instruction.md": "Copy.",
        "image.txt": "../env/Dockerfile",
        "tests/test.sh": "grep 7 x",
    }.items():
        write(tmp_path / "task" / name, text)
    env = Terminal(train=tmp_path / "task")
    info = play(env, next(env.tasks("train")), agent("cp /seven x")).info
    assert (info["success"], info["tampered"]) == (True, False)
