"""`rl preview`, on a folder that holds nothing but a tokenizer."""

import io
import json

import pytest

from rl.cli import main
from tests.support import templates
from tests.support.helpers import write, write_rows

END = "<|im_end|>"
PROMPT = f"<|im_start|>user\nWhy?{END}\n<|im_start|>assistant\n"


@pytest.fixture
def preview(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    templates.save(tmp_path / "model", templates.source("qwen3_instruct_2507"))

    def preview(recipe, rows, *arguments, status=0):
        write_rows(tmp_path / "rows.jsonl", rows)
        write(tmp_path / "recipe.yaml", f"model: model\n{recipe}")
        code, (out, err) = main(["preview", "recipe.yaml", *arguments]), capsys.readouterr()
        assert code == status, err
        return err if status else list(map(json.loads, out.splitlines())) if "--json" in arguments else out

    return preview


def stage(use):
    return f"stages: {{learn: {{use: {use}, train: rows.jsonl}}}}"


def env(options="use: dataset"):
    return f"envs: {{toy: {{{options}, train: rows.jsonl, graders: {{right: {{use: math}}}}}}}}"


def test_each_kept_row_gives_a_line(preview):
    rows = [{"prompt": "Why?", "completion": f"Reason {n}."} for n in (0, 0, 1, 2, 3)]
    *lines, _ = preview(stage("sft"), [*rows, {"prompt": "How?", "completion": "So."}], "--json")
    assert lines == [{"context": f"{PROMPT}Reason {n}.{END}", "trained": f"Reason {n}.{END}"} for n in range(4)]
    assert preview(stage("sft"), rows, "--json", "--rows", "1") == lines[:1]


def test_trained_tokens_are_marked_with_colour_or_without(preview, monkeypatch):
    rows = [{"prompt": "Why?", "completion": "[bold]So.\x1b[2J"}]
    assert f"{PROMPT}\u27e6[bold]So.\\x1b[2J{END}\u27e7" in preview(stage("sft"), rows)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert f"{PROMPT}\x1b[30;42m[bold]So.\\x1b[2J{END}\x1b[0m" in preview(stage("sft"), rows)


def test_characters_that_the_terminal_lacks_are_shown_as_escapes(preview, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", terminal)
        preview(stage("sft"), [{"prompt": "Why?", "completion": "Caf\u00e9."}])
    assert b"Caf\\xe9." in terminal.buffer.getvalue()


def test_a_pair_shows_both_sides(preview):
    (line,) = preview(stage("dpo"), [{"prompt": "Why?", "chosen": "Yes.", "rejected": "No."}], "--json")
    assert line == {"context": f"{PROMPT}Yes.{END}", "trained": f"Yes.{END}", "rejected": f"No.{END}"}


def test_a_task_shows_its_prompt_and_reference(preview):
    lines = preview(env(), [{"question": "Why?", "answer": 4}], "--json")
    assert lines == [{"context": PROMPT, "trained": "", "answer": 4}]


def test_an_agents_task_shows_its_tools(preview):
    tools = "use: tools, tools: ['tests.unit.models.test_published_templates:weather']"
    (line,) = preview(env(tools), [{"question": "Why?", "answer": 4}], "--json")
    assert "Tells the weather" in line["context"] and line["context"].endswith(PROMPT)


def said(content):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "4"}]}


@pytest.mark.parametrize("recipe", [stage("sft"), env()])
@pytest.mark.parametrize(
    ("row", "name"),
    [
        (said([{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "What?"}]), "image_url"),
        (said("<image>What?") | {"images": [{"path": "a.png", "bytes": None}]}, "the column images"),
        (said("What?") | {"Image URL": "https://example.com/a.JPG?size=2"}, "the column Image URL"),
    ],
)
def test_a_row_with_an_image_is_refused_by_name(preview, recipe, row, name):
    text_only = said("Why?") | {"image": "python:3.12", "images": [], "num_images": 0}
    error = preview(recipe, [text_only, row], status=2)
    assert "rows.jsonl, line 2" in error and name in error and "text only" in error
