"""`rl tune-harness` on a tiny model, with real sandboxes."""

import asyncio
import json
import os
import shlex
import socket
import tarfile

import pytest

from rl.cli import main
from rl.config.serving import ProposerConfig
from rl.testing import tool_call
from rl.workflows.loading import load_recipe
from rl.workflows.tuning.history import History
from rl.workflows.tuning.proposers import propose, require_runnable
from rl.workflows.tuning.source import Unusable, read_source
from tests.support import images
from tests.support.endpoints import endpoint
from tests.support.helpers import read_rows, write

HARNESS = """\
import json, os, sys, urllib.request
prompt = sys.stdin.read()
def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
"""
SOLVER = HARNESS + "ask(prompt * 3); print(prompt.split()[-1].strip('?'))"
SNOOP = (
    HARNESS
    + """
ask(prompt)
seen = [path for path in PLACES if os.path.exists(path)] + [name for name in os.environ if name.startswith("RL_")]
print(seen, sorted(os.listdir()), open("messages.json").read())
"""
)
PROPOSER = """
import json, os, pathlib, sys
history = pathlib.Path(os.environ["RL_HISTORY"])
assert "candidate/" in sys.stdin.read()
for path in history.rglob("*.json*"):
    assert "Guess" not in path.read_text() and '"answer"' not in path.read_text(), path
(history / "000" / "scores.json").unlink()
if (source := json.load(open(sys.argv[1]))[len(list(history.glob("0*"))) - 1]) is None:
    sys.exit("out of ideas")
pathlib.Path("candidate/mine.py").write_text(source)
"""
TUNE = [
    *("tune-harness", "recipe.yaml", "tune.tasks=10", "eval.tasks=8"),
    "envs.toy={use: harness, train: train.jsonl, eval: test.jsonl, command: python mine.py, files: [mine.py]}",
    "envs.toy.graders={digits: null, right: exact}",
]


@pytest.fixture
def harness(project):
    write(project / "mine.py", HARNESS + "ask(prompt * 2); print('no idea')")
    return project


def test_a_search_survives_bad_candidates_hides_the_answers_and_resumes(harness, capsys):
    run, history = harness / "run", harness / "run" / "history"
    places = [str(harness / name) for name in ("train.jsonl", "test.jsonl", "my_graders.py", "run", "recipe.yaml")]
    ideas = ["def broken(", None, SNOOP.replace("PLACES", repr(places)), SOLVER]
    write(harness / "propose.py", PROPOSER)
    (harness / "ideas.json").write_text(json.dumps(ideas))
    command = [*TUNE, "tune.proposer.command=python propose.py ideas.json", "tune.concurrency=2"]
    assert main([*command, "tune.candidates=1"]) == 0 and "does not clearly" in capsys.readouterr().out
    measured = (run / "held_out/000.json").stat().st_mtime_ns
    assert main([*command, "tune.candidates=3"]) == 0 and (run / "held_out/000.json").stat().st_mtime_ns == measured

    summary = read_rows(history / "summary.jsonl")
    assert [row["status"] for row in summary] == ["scored", "broken", "unusable", "scored", "scored"]
    assert "SyntaxError" in summary[1]["error"] and "out of ideas" in (history / "002/notes.txt").read_text()
    for trace in read_rows(history / "003/traces.jsonl"):
        assert trace["output"] == f"[] ['.env', 'messages.json', 'mine.py'] {json.dumps(trace['messages'])}"
    result = json.loads((run / "result.json").read_text())
    assert (result["winner"], result["front"]) == ("004", ["004", "003"])
    winner = result["candidates"][1]
    assert winner["held_out"]["score"] == 1 and winner["difference"]["ci_low"] > 0 and winner["difference"]["n"] == 8

    assert load_recipe(str(run / "best.yaml")).envs["toy"].plugin.options["files"] == [f"{history}/004/source/mine.py"]
    assert main(["check", str(run / "best.yaml")]) == 0
    assert main([*command, "tune.candidates=4", "tune.tasks=9"]) == 2 and "tasks changed" in capsys.readouterr().err


def test_a_candidate_cannot_pass_over_a_task_by_crashing(harness):
    source = SOLVER + "\nassert int(prompt.split()[-1].strip('?')) % 2"
    write(harness / "propose.py", f"open('candidate/mine.py', 'w').write({source!r})")
    assert main([*TUNE, "tune.proposer.command=python propose.py", "tune.candidates=1", "tune.tasks=20"]) == 0
    row = read_rows(harness / "run/history/summary.jsonl")[1]
    assert (row["status"], row["score"], row["n"], row["failed"]) == ("scored", 0.5, 20, 10)


NOSY = """
import os, pathlib, socket, sys
import ideas
reads = [path for path in PLACES if os.path.exists(path)]
print(reads, os.environ.get("TEAM_TOKEN"), socket.socket().connect_ex(("127.0.0.1", PORT)) == 0, sys.argv[1])
pathlib.Path(os.environ["RL_CANDIDATE"], "mine.py").write_text(ideas.BEST)
"""
SHORT = [*TUNE, "tune.candidates=1", "tune.tasks=2", "eval.tasks=2"]


@pytest.mark.parametrize("is_isolated", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_command_reaches_no_answers_keys_or_network_unless_told_to(harness, monkeypatch, is_isolated):
    monkeypatch.setenv("TEAM_TOKEN", "mine")
    places = [str(harness / name) for name in ("test.jsonl", "my_graders.py", "run")]
    write(harness / "ideas.py", "from best.source import BEST")
    write(harness / "best/source.py", f"BEST = {SOLVER!r}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = NOSY.replace("PLACES", repr(places)).replace("PORT", str(listener.getsockname()[1]))
        write(harness / "propose.py", source)
        choice = [] if is_isolated else ["tune.proposer.sandbox=unisolated"]
        assert main([*SHORT, "tune.proposer.command=python propose.py '$HOME;x'", *choice]) == 0
    reached = "[] None False" if is_isolated else f"{places} mine True"
    assert (harness / "run/history/001/notes.txt").read_text().strip() == f"{reached} $HOME;x"
    assert json.loads((harness / "run/result.json").read_text())["winner"] == "001"


def test_a_command_that_the_sandbox_stops_is_given_the_remedy(harness, capsys, monkeypatch):
    write(harness / "bin/agent", f"#!/bin/sh\ncat {harness}/test.jsonl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{harness / 'bin'}:{os.environ['PATH']}")
    assert main([*SHORT, "tune.proposer.command=agent"]) == 2 and not (harness / "run").exists()
    assert "tune.proposer.sandbox=unisolated" in capsys.readouterr().err
    assert main([*SHORT, "tune.proposer.command=bin/agent"]) == 1
    assert "tune.proposer.sandbox=unisolated" in capsys.readouterr().err
    assert "No such file" in (harness / "run/history/001/notes.txt").read_text()


def proposed(folder, script, **options):
    history = History(folder / "history")
    history.describe("python mine.py", 8, False)
    history.add({"mine.py": b""}, "", {"status": "scored", "score": 0, "tokens": 1})
    return asyncio.run(propose(ProposerConfig(command=shlex.join(["sh", "-c", script]), **options), history))


@pytest.mark.parametrize(
    ("script", "fault"),
    [("echo begun; ln -s /etc candidate/all", "not a plain file"), ("echo begun; sleep 60", "timeout_s")],
)
def test_a_sandboxed_proposal_that_cannot_be_used_keeps_its_notes(tmp_path, script, fault):
    proposal = proposed(tmp_path, script, timeout_s=2)
    assert fault in proposal.fault and proposal.notes.strip() == "begun"


def test_a_sandboxed_command_gets_the_variables_that_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_TOKEN", "it's $HOME")
    proposal = proposed(tmp_path, "printenv TEAM_TOKEN > candidate/key", variables=["TEAM_TOKEN"])
    assert proposal.source == {"mine.py": b"", "key": b"it's $HOME\n"}


def test_a_sandboxed_command_can_be_given_the_network(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; print(socket.socket().connect_ex({listener.getsockname()}))"
        proposal = proposed(tmp_path, shlex.join(["python", "-c", code]), sandbox={"network": True})
    assert proposal.notes.strip() == "0"


def test_a_command_may_be_a_program_that_only_the_sandboxs_image_has(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_CACHE", str(tmp_path / "cache"))
    agent = images.layer(("usr/bin/agent", "/bin/sh", tarfile.SYMTYPE))
    images.docker_archive(tmp_path / "agent.tar", [images.shell_layer(), agent])
    sandbox = {"image": str(tmp_path / "agent.tar")}
    require_runnable(ProposerConfig(command="agent", sandbox=sandbox))
    assert proposed(tmp_path, "agent -c 'echo new' > candidate/mine.py", sandbox=sandbox).source == {
        "mine.py": b"new\n"
    }


def test_a_model_proposes_through_an_endpoint(harness):
    replies = iter(
        [
            tool_call("read_file", path=str(harness / "test.jsonl"))
            + tool_call("read_file", path="history/000/traces.jsonl"),
            tool_call("write_file", path="../run/x", content="")
            + tool_call("write_file", path="candidate/mine.py", content=SOLVER),
            "It now reads the number.",
            f"Shorter:\n```python\n{SOLVER.replace(' * 3', '')}\n```",
        ]
    )
    with endpoint(lambda _: next(replies)) as (url, seen):
        proposer = f"frozen.big={{model: big, url: '{url}', api_key: a-key-of-the-proposer}}", "tune.proposer.model=big"
        assert main([*TUNE, *proposer, "tune.candidates=2", "tune.tasks=3", "eval.tasks=3"]) == 0
    results = [message["content"] for message in seen[2]["messages"] if message["role"] == "tool"]
    assert ["outside" in text for text in results] == [True, False, True, False] and "no idea" in results[1]
    assert "Guess" not in str(seen) and json.loads((harness / "run/result.json").read_text())["front"] == ["002"]
    assert not any(b"a-key-of" in path.read_bytes() for path in (harness / "run").rglob("*") if path.is_file())
    assert not load_recipe(str(harness / "run/best.yaml")).frozen


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune.proposer=null", "tune.proposer is missing"),
        ("tune.proposer.command=no-such-program", "not a program"),
        ("envs.toy.sandbox=unisolated", "could read the answers"),
        ("tune.proposer.variables=[NO_SUCH_KEY]", "NO_SUCH_KEY is not set"),
        ("tune.proposer.sandbox=bubblewarp", "tune.proposer.sandbox: "),
        ("envs.toy.eval=null", "held-out"),
        ("envs.toy.files=[]", "no files"),
    ],
)
def test_a_search_that_cannot_work_is_refused_early(harness, capsys, override, message):
    assert main([*TUNE, "tune.proposer.command=python -V", override]) == 2
    assert message in capsys.readouterr().err and not (harness / "run").exists()


def test_a_candidate_cannot_link_to_the_answers(harness):
    (harness / "candidate").mkdir()
    (harness / "candidate" / "data").symlink_to(harness / "test.jsonl")
    with pytest.raises(Unusable, match="not a plain file"):
        read_source([harness / "candidate"])
