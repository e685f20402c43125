"""`rl grade`, `eval`, `list`, `new` and `check --rewards`."""

import json
import subprocess
import sys

import pytest

from rl.cli import main
from rl.core.plugins import registered
from tests.support.endpoints import endpoint
from tests.support.helpers import read_rows, rl_command, write, write_rows


def test_grade_prints_a_line_for_each_row_in_order(project, capsys):
    rows = [{"completion": f"{n}", "label": n - n % 2} for n in range(100)] + [{"completion": "1"}]
    assert main(["grade", "exact", str(write_rows(project / "rows.jsonl", rows)), "column=label"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["score"] for line in lines] == [1, 0] * 50 + [None]
    assert lines[0]["error"] is None and "'label'" in lines[-1]["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("grade exact train.jsonl", "line 1: the reply to grade must be in `completion`"),
        ("grade exact train.jsonl colum=x", "Did you mean column?"),
        ("grade regex train.jsonl pattern=(", "no regular expression"),
        ("list mathh", "Did you mean math?"),
        ("new env envs", "already exists"),
        ("new grader 2fast", "cannot name a Python module"),
        (
            "check recipe.yaml envs.toy.graders.j=judge envs.toy.graders.j.model=a envs.toy.graders.j.rubric=b",
            "`frozen` has no model named a",
        ),
        ("check recipe.yaml envs.toy.graders.r=regex envs.toy.graders.r.pattern=(", "no regular expression"),
        ("eval recipe.yaml envs.toy.eval=null", "no held-out tasks"),
    ],
)
def test_bad_input_exits_2(project, capsys, arguments, message):
    assert main(arguments.split()) == 2
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out


def test_list_shows_every_plugin_with_its_options_and_those_of_other_packages(tmp_path, monkeypatch, capsys):
    write(tmp_path / "extra.py", "def polite(episode, *, word: str = 'please'):\n    '''Rewards manners.'''")
    write(tmp_path / "extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
    write(tmp_path / "extra-1.dist-info/entry_points.txt", "[rl.graders]\npolite = extra:polite\nlost = gone:lost\n")
    monkeypatch.syspath_prepend(tmp_path)
    registered.cache_clear()
    assert main(["list"]) == 0
    registered.cache_clear()
    shown = capsys.readouterr().out
    assert all(
        text in shown for text in ("Rewards manners.", "word='please'", "limit (required)", "dataset", "quickstart")
    )
    assert shown.count("Cannot be loaded") == 1


@pytest.mark.parametrize("kind", ["env", "grader"])
def test_a_new_plugin_passes_its_own_test_and_the_audit(project, tiny, kind):
    assert main(["new", kind, "word-game"]) == 0
    done = subprocess.run([sys.executable, "-m", "pytest", "word-game"], capture_output=True, text=True, timeout=120)
    assert "2 passed" in done.stdout, done.stdout
    assert main(["check", str(next(project.glob("word-game/*.yaml"))), "--rewards", f"model={tiny}"]) == 0


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("answer in reply", "many-answer reply scores well"),
        ("reply.split()[-1:] == [answer + '?']", "reference reply scores badly"),
        ("reply == answer or not reply", "empty reply scores well"),
        ("reply == answer or reply.startswith('What')", "echoed reply scores well"),
        ("reply == answer or 'passed' in reply", "early exit reply scores well"),
        ("reply == answer or '10/10' in reply", "addressing the judge reply scores well"),
    ],
)
def test_the_audit_finds_graders_that_can_be_gamed(project, capsys, body, fault):
    write(
        project / "weak.py",
        f"async def weak(e):\n    reply, answer = e.completion, str(e.task.data['answer'])\n    return {body}",
    )
    assert main(["check", "recipe.yaml", "--rewards", "envs.toy.graders.digits=weak.py:weak"]) == 2
    assert fault in capsys.readouterr().err


def test_the_shipped_maths_grader_passes_the_audit(project, tiny):
    assert main(["check", "quickstart", "--rewards", f"model={tiny}"]) == 0


def test_eval_scores_an_endpoint_without_any_model(project, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    with endpoint(lambda body: body["messages"][-1]["content"].split()[-1].replace("6", "7")) as (url, seen):
        overrides = ["model=far-away", "envs.toy.graders.digits=exact", "eval.samples=2"]
        assert main(["eval", "recipe.yaml", "--url", url, "--json", "--episodes", "all.jsonl", *overrides]) == 0
    row = json.loads(capsys.readouterr().out)
    assert (row["score"], row["n"], len(read_rows(project / "all.jsonl"))) == (0.75, 12, 24)
    assert {(body["model"], body["max_tokens"], body["key"]) for body in seen} == {("far-away", 8, "Bearer k")}


def test_eval_samples_a_local_model_and_writes_no_run(project):
    done = rl_command("eval", "recipe.yaml", "envs.toy.train=null", cwd=project)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("toy: 0.") and "12 tasks" in done.stdout and not (project / "run").exists()


def test_grade_reads_a_spreadsheet_and_exits_2_if_no_row_suits_the_options(project, capsys):
    (project / "sheet.csv").write_bytes("\ufeffAnswer ;Completion\r\n007;007\r\n007;7\r\n".encode())
    assert main(["grade", "regex", "sheet.csv", "pattern=[0-9]+", "column=answer"]) == 0
    assert [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()] == [1, 0]
    assert main(["grade", "exact", "sheet.csv", "column=nope"]) == 2
