"""The layouts of published data sets, and the keys that spare a preprocessing script."""

import json

import pytest

import rl
from rl.cli import main
from rl_envs.dataset import Dataset
from tests.support.helpers import write, write_rows

ASK, TWO = "Which is even?", ["3", "4"]
LISTED = f"{ASK}\n\nA. 3\nB. 4"
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}


def said(role, content):
    return {"role": role, "content": content}


def task_of(row, **options):
    return Dataset(**options).task(rl.Layout("rows, line 1", row))


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"question": ASK, "choices": TWO, "answer": 1}, LISTED, 1),
        ({"question": ASK, "options": ["A) 3", "B) 4"], "correct": "B"}, LISTED, "B"),
        ({"question": ASK, "options": {"A": "3", "B": "4"}, "answer": "4"}, LISTED, "4"),
        ({"question": ASK, "choices": {"text": TWO, "label": ["1", "2"]}, "answerKey": "2"}, LISTED, "2"),
        ({"Question": ASK, "A": 3, "B": 4, "C": 5, "D": "", "Answer": "B"}, f"{LISTED}\nC. 5", "B"),
        ({"question": "Pick: (A) 3 (B) 4", "choices": TWO, "answer": "B"}, "Pick: (A) 3 (B) 4", "B"),
        ({"question": "Who?", "passage": "Bo ran.", "answer": "Bo"}, "Bo ran.\n\nWho?", "Bo"),
        ({"question": "Bo ran. Who?", "context": "Bo ran.", "answer": "Bo"}, "Bo ran. Who?", "Bo"),
        (
            {"question": "Who?", "context": {"title": ["Bo"], "sentences": [["He", " ran."]]}},
            "Bo: He ran.\n\nWho?",
            None,
        ),
        ({"question": ASK, "choices": [{"text": "3"}, {"text": "4"}], "answer": "B"}, LISTED, "B"),
        ({"problem": ASK, "options": "a ) 3 , b ) 4", "correct": "b"}, LISTED, "b"),
        ({"question": "Solve it.", "a": 1, "b": -3, "c": 2, "answer": "1, 2"}, "Solve it.", "1, 2"),
        ({"prompt": "Human: Hi\n\nAssistant: The", "answer": "end"}, "Human: Hi\n\nAssistant: The", "end"),
        ({"question": ASK, "tools": [{"type": "web_search"}]}, ASK, None),
        ({"problem": ASK, "answer": " ", "solution": "4"}, ASK, None),
        ({"question": ASK, "history": "None known.", "tools": "a hammer"}, ASK, None),
        (
            {"query": "Sort.", "prompt": "import math", "starter_code": "def f(x):", "entry_point": "f"},
            "Sort.\n\nUse this starter code:\n```python\ndef f(x):\n```",
            None,
        ),
    ],
)
def test_a_row_becomes_a_prompt_and_a_reference(row, prompt, answer):
    task = task_of(row)
    assert (task.messages, task.data.get("answer")) == ([said("user", prompt)], answer)


def test_the_right_option_has_a_place_that_its_question_decides():
    rows = [{"Question": f"Q{n}", "Correct Answer": "yes", "Incorrect Answer 1": "no"} for n in range(20)]
    tasks = [task_of(row) for row in rows]
    assert {task.data["answer"] for task in tasks} == {"A", "B"} and tasks == [task_of(row) for row in rows]
    assert all(f"{task.data['answer']}. yes" in task.messages[0]["content"] for task in tasks)


def test_system_history_and_tools_reach_the_policy():
    row = {
        "instruction": "And now?",
        "system_prompt": "Be brief.",
        "history": [["1?", "1"]],
        "tools": json.dumps([ADD]),
    }
    (call,) = rl.testing.play(Dataset(), task_of(row), "2").calls
    assert call.messages == [
        said("system", "Be brief."),
        said("user", "1?"),
        said("assistant", "1"),
        said("user", "And now?"),
    ]
    assert task_of(row).tools == [ADD] and task_of(row, system="Mine.").messages[:2] == [
        said("system", "Mine."),
        said("user", "1?"),
    ]


def test_an_id_is_the_one_that_the_release_gave():
    assert task_of({"Question": "What is 3 + 4?", "answer": 7}).id == "45966d31311ce01a"


PLAIN = ["envs.toy.eval=null", "envs.toy.prompt=null", "envs.toy.graders=null", "envs.toy.graders.right=exact"]


@pytest.fixture
def command(project, capsys):
    def command(name, rows, *arguments, status=0):
        write_rows(project / "train.jsonl", rows)
        code, (out, err) = main([name, "recipe.yaml", *PLAIN, *arguments]), capsys.readouterr()
        assert code == status, err
        return list(map(json.loads, out.splitlines())) if "--json" in arguments and not status else out + err

    return command


def stage(use, options=""):
    return ["envs=null", f"stages.s={{use: {use}, train: train.jsonl, {options}}}", "--json"]


def turn(speaker, value):
    return {"from": speaker, "value": value}


CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
CALLED = json.dumps({"name": "add", "arguments": {"a": 1}})


@pytest.mark.parametrize(
    ("row", "trained", "shown"),
    [
        ({"problem": "Q", "solution": "So 4.", "answer": "4"}, ["So 4."], []),
        ({"query": "Q", "response": "R", "system": "Be brief."}, ["R"], ["Be brief."]),
        ({"question": "Q", "response": "R", "Complex_CoT": "Hm."}, ["<think>Hm.</think>R"], []),
        ({"input": [said("user", "Q")], "output": "R", "reasoning": "on"}, ["R"], []),
        ({"instruction": "Q", "output": "R", "history": '[["Before?", "Yes."]]'}, ["R"], ["Before?", "Yes."]),
        ({"question": ASK, "choices": TWO, "answer": 1}, ["B"], ["B. 4"]),
        ({"question": ASK, "choices": {"text": TWO, "label": ["1", "2"]}, "answerKey": "2"}, ["B"], []),
        ({"question": ASK, "choices": ["1", "0"], "answer": "0"}, ["0"], []),
        ({"instruction": "Do it.", "output": "R", "prompt": "All of it, with R"}, ["R"], ["user\nDo it.<|end|>"]),
        ({"prompt": "Write.", "completion": "Once", "story": "Once"}, ["Once"], ["user\nWrite."]),
        ({"question": "Who?", "answer": {"value": "Bo", "aliases": ["Bob"]}}, ["Bo"], []),
        ({"question": "Who?", "answers": [{"text": "Bo", "answer_start": 1}]}, ["Bo"], []),
        ({"query": "Q", "tools": json.dumps([ADD]), "answers": f"[{CALLED}]"}, [CALL], ["Adds."]),
        ({"text": "\n\nHuman: Q\n\nAssistant: R"}, ["R"], []),
        (
            {
                "conversations": [
                    turn("human", "Q"),
                    turn("gpt", "No.") | {"weight": "0"},
                    turn("human", "Again"),
                    turn("gpt", "R"),
                ]
            },
            ["R"],
            ["No."],
        ),
        (
            {
                "conversations": [
                    turn("human", "Q"),
                    turn("function_call", CALLED),
                    turn("observation", "77"),
                    turn("gpt", "R"),
                ],
                "tools": json.dumps([ADD]),
            },
            [CALL, "R"],
            ["Adds.", "77"],
        ),
        ({"messages": [said("user", "Q"), {"role": "assistant", "function_call": json.loads(CALLED)}]}, [CALL], []),
    ],
)
def test_a_demonstration_trains_its_replies(command, row, trained, shown):
    (line,) = command("preview", [row], *stage("sft"))
    assert line["trained"] == "".join(f"{text}<|end|>" for text in trained)
    assert all(text in line["context"] for text in shown)


def test_a_blank_reply_is_not_imitated(command):
    rows = [
        {"question": "1?", "answer": " "},
        {"question": "2?", "answers": {"text": []}},
        {"question": "3?", "answer": 3},
    ]
    assert [line["trained"] for line in command("preview", rows, *stage("sft"))] == ["3<|end|>"]


@pytest.mark.parametrize("prompt", [{"prompt": "Q"}, {}])
def test_a_chat_beside_a_pair_does_not_give_away_the_chosen_reply(command, prompt):
    row = prompt | {"chosen": "Good", "rejected": "Bad", "messages": [said("user", "Q"), said("assistant", "Good")]}
    (line,) = command("preview", [row], *stage("dpo"))
    assert line["context"].count("Good") == 1 and line["trained"] == "Good<|end|>"


@pytest.mark.parametrize(
    ("row", "option", "warning"),
    [
        ({"choices": TWO}, "steps=1", "no grader is `choice`"),
        ({"option1": "Bo", "option2": "Al"}, "steps=1", "the column option1 looks as if"),
        ({}, "envs.toy.eval_share=0.0001", "holds out no task"),
    ],
)
def test_check_warns_of_a_likely_mistake(command, row, option, warning):
    assert warning in command("check", [{"question": ASK, "answer": 1} | row], option)


def test_a_speaker_that_is_not_known_is_refused(command):
    row = {"conversations": [turn("human.", "Q"), turn("gpt", "R")]}
    assert "a turn is from 'human.'" in command("preview", [row], *stage("sft"), status=2)


def test_a_row_labelled_false_is_not_imitated(command):
    rows = [
        {"prompt": "Q", "completion": text, "label": label}
        for text, label in (("a", False), ("b", True), ("c", "FALSE"))
    ]
    assert [line["trained"] for line in command("preview", rows, *stage("sft"))] == ["b<|end|>"]


@pytest.mark.parametrize(
    "row",
    [
        {side: f"\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Q\n\nAssistant: {side}" for side in ("chosen", "rejected")},
        {
            "prompt": "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Q\n\nAssistant:",
            "chosen": "chosen",
            "rejected": "rejected",
        },
        {"conversations": [turn("human", "Hi"), turn("gpt", "Yes?"), turn("human", "Q")]}
        | {side: turn("gpt", side) for side in ("chosen", "rejected")},
    ],
)
def test_only_the_last_reply_of_a_pair_trains(command, row):
    (line,) = command("preview", [row], *stage("dpo"))
    assert (line["trained"], line["rejected"]) == ("chosen<|end|>", "rejected<|end|>")
    assert "<|start|>assistant\nYes?<|end|>\n<|start|>user\nQ<|end|>" in line["context"]


ROWS = [{"ask": f"Q{n}", "question": "Not this.", "info": {"gold": n}, "level": n % 2} for n in range(40)]
MAPPED = "columns={prompt: ask, answer: info.gold}"


def answers(lines):
    return [line["answer"] for line in lines]


def test_columns_are_mapped_and_rows_filtered_and_transformed(command, project):
    write(
        project / "mine.py",
        "def small(row): return row['info']['gold'] < 2\ndef double(row): return row | {'ask': row['ask'] * 2}",
    )
    assert answers(command("preview", ROWS, f"envs.toy.{MAPPED}", "envs.toy.filter={level: 1}", "--json")) == list(
        range(1, 40, 2)
    )
    options = [f"envs.toy.{option}" for option in (MAPPED, "filter=mine.py:small", "transform=mine.py:double")]
    lines = command("preview", ROWS, *options, "--json")
    assert answers(lines) == [0, 1] and "Q1Q1" in lines[1]["context"] and "Not this" not in lines[1]["context"]
    lines = command(
        "preview", ROWS, *stage("sft", "columns: {prompt: ask, completion: info.gold}, filter: 'mine.py:small'")
    )
    assert [line["trained"] for line in lines] == ["0<|end|>", "1<|end|>"]


@pytest.mark.parametrize(
    ("option", "fault"),
    [
        ("columns={prompt: asc}", "envs.toy.columns names the column asc, but train.jsonl, line 1 has: ask"),
        ("columns={anwser: ask}", "Did you mean answer?"),
        ("filter={levle: 1}", "envs.toy.filter names the column levle"),
        ("filter={question: nothing}", "no rows that are kept"),
        ("transform=json:dumps", "envs.toy.transform gave"),
        ("filter=math:sqrt", "envs.toy.filter failed on train.jsonl, line 1: TypeError"),
        ("train=nowhere/*.jsonl", "No file matches"),
    ],
)
def test_a_mistake_in_those_keys_is_named(command, option, fault):
    assert fault in command("check", ROWS, f"envs.toy.{option}", status=2)


def test_patterns_and_lists_of_files_are_read_and_a_share_is_held_out(project):
    for name, start in (("a/part", 0), ("b/part", 100), ("last", 200)):
        (project / name).parent.mkdir(exist_ok=True)
        write_rows(project / f"{name}.jsonl", [{"question": f"Q{start + n}"} for n in range(100)])
    env = Dataset(["*/part.jsonl", "last.jsonl"], eval_share=0.2)
    train, held_out = ({task.place for task in env.tasks(split)} for split in ("train", "eval"))
    assert len(train | held_out) == 300 and not train & held_out and 40 < len(held_out) < 80
    assert {"a/part.jsonl, line 1", "b/part.jsonl, line 100", "last.jsonl, line 1"} <= train | held_out


def test_unusable_rows_are_skipped_up_to_a_share_and_listed(command):
    rows = [{"question": f"Q{n}", "answer": n} for n in range(18)]
    rows += [{"question": "", "answer": "Total"}, {"question": "Q", "answer": ""}]
    assert "line 19: its `question` is blank" in (error := command("check", rows, status=2))
    assert "envs.toy.skip_unusable" in error
    output = command("check", rows, "envs.toy.skip_unusable=0.1")
    assert all(text in output for text in ("18 training tasks", "2 of 20 rows", "line 19: its", "line 20: the grader"))
    assert "more than skip_unusable allows" in command("check", rows, "envs.toy.skip_unusable=0.05", status=2)
    demonstrations = [{"prompt": "Q", "completion": "R"}, {"prompt": "Q"}]
    assert len(command("preview", demonstrations, *stage("sft", "skip_unusable: 0.5"))) == 1


def test_check_says_what_each_column_became_and_warns_of_one_that_belongs_in_the_prompt(command):
    rows = [{"Question": f"Q{n}", "context": "Bo ran.", "answer": n, "topic": "sums"} for n in range(3)]
    output = command("check", rows)
    assert "Question \u2192 the prompt; context \u2192 the context; answer \u2192 the reference" in output
    assert "reads them: topic" in output and "looks as if" not in output
    assert "the column context looks as if it belongs" in command("check", rows, "envs.toy.prompt='{question}'")
    assert "looks as if" not in command("check", rows, "envs.toy.prompt='{question}'", "envs.toy.columns.context=false")
    (line, *_) = command("preview", rows, "envs.toy.columns.context=false", "--json")
    assert "Bo ran." not in line["context"]


GRADER = """
import rl

def picky(episode, column="answer"):
    reference = episode.task.data[column]
    if reference == "unreadable":
        raise rl.UserError("that is no number")
    return float(reference == "anything" or (episode.completion == reference != "impossible"))
"""


def test_check_grades_the_reference_of_every_row(command, project):
    write(project / "mine.py", GRADER)
    rows = [{"question": f"Q{n}", "answer": str(n)} for n in range(300)]
    rows[200]["answer"], rows[250]["answer"] = "impossible", "anything"
    options = ["envs.toy.graders=null", "envs.toy.graders.mine=mine.py:picky"]
    output = command("check", rows, *options)
    assert "accepts 299 of 300 references" in output
    assert "own reference in 1 task:\n  train.jsonl, line 201" in output
    assert "empty reply in 1 task:\n  train.jsonl, line 251" in output
    assert "Time ran out" in command("check", rows, *options, "--budget", "1e-9")
    rows[299]["answer"] = "unreadable"
    assert "train.jsonl, line 300: " in command("check", rows, *options, status=2)


@pytest.mark.parametrize(
    "row", [{"query": "Q", "ground_truth": "4"}, {"text": "Q", "reward_model": {"ground_truth": "4"}}]
)
def test_grade_reads_the_same_columns(project, capsys, row):
    write(
        project / "mine.py",
        "def same(e): return float(e.task.messages[0]['content'] + e.task.data['answer'] == e.completion)",
    )
    write_rows(project / "rows.jsonl", [row | {"completion": "Q4"}])
    assert main(["grade", "mine.py:same", "rows.jsonl"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == 1
