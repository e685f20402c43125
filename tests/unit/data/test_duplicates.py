"""Which tasks count as repeats of each other, and which training tasks evaluation rules out."""

import pytest

import rl
from rl.data.duplicates import remove_duplicates, remove_overlap
from rl.data.tasks import TaskSet
from rl.workflows.loading import load_recipe
from rl.workflows.stage import prepare_stage
from rl_envs.arithmetic import Arithmetic
from rl_envs.dataset import Dataset
from tests.support.helpers import public_data, write, write_rows

STORY = (
    "Mira walks to the harbour each morning and buys 12 fish from the old boats, then carries them up the hill to "
    "her shop, where she sells three to the baker. How many fish are left in her basket at noon?"
)
RULES = (
    "You are a careful assistant who sorts the messages that customers send to a small bank in the north. Read the "
    "whole message, think about what its writer wants, and reply with the name of the topic and nothing else at all. "
)


def task_set(tasks):
    found = TaskSet()
    for task in tasks:
        found.add(task)
    return found


def from_rows(tmp_path, rows, **options):
    return task_set(Dataset(train=str(write_rows(tmp_path / "rows.jsonl", rows)), **options).tasks("train"))


@pytest.mark.parametrize("prompt", [None, RULES + "{question}"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, "exact duplicates"),
        ({"answer": "9"}, "exact duplicates"),
        ({"id": 2}, "exact duplicates"),
        ({"question": STORY.upper().replace(" ", "  ").replace(",", "")}, "near duplicates"),
        ({"question": STORY.replace("old", "wooden")}, "near duplicates"),
        ({"question": STORY.replace("12", "13")}, None),
        ({"question": STORY.replace("three", "four")}, None),
        ({"question": STORY.replace("are left", "are not left")}, None),
        ({"answer": 8}, None),
        ({"tests": ["x"]}, None),
    ],
)
def test_only_the_same_problem_is_a_duplicate(tmp_path, prompt, change, reason):
    row = {"id": 1, "question": STORY, "answer": 9}
    tasks = from_rows(tmp_path, [row, row | change], prompt=prompt)
    remove_duplicates(tasks, "near")
    assert (len(tasks), dict(tasks.removed)) == ((1, {reason: 1}) if reason else (2, {}))
    assert next(iter(tasks)).data == row


def test_numbers_and_operators_tell_tasks_apart_even_with_one_answer(tmp_path):
    sums = ["2 + 2", "2 * 2", "2 ^ 2", "22", "2.2", "2, 2", ".2", "2", "2!", "-2", "2²", "f(x)", "f'(x)"]
    tasks = from_rows(tmp_path, [{"question": f"{RULES}Is {text} even?", "answer": "yes"} for text in sums])
    remove_duplicates(tasks, "near")
    assert len(tasks) == len(sums)


@pytest.mark.parametrize("baked", [False, True])
def test_a_long_shared_instruction_makes_no_duplicates(tmp_path, baked):
    topics = {"lost card": "card", "stolen card": "card", "new pin": "pin", "old pin": "pin"}
    rows = [{"text": RULES * baked + text, "answer": topic} for text, topic in topics.items()]
    options = {} if baked else {"prompt": RULES + "{text}"}
    train, held_out = from_rows(tmp_path, rows[:3], **options), from_rows(tmp_path, rows[3:], **options)
    remove_duplicates(train, "near")
    assert not remove_overlap(train, {"bank": held_out}, "near") and len(train) == 3


@pytest.mark.parametrize("data", [lambda n: {"secret": n}, lambda n: {"index": n}, lambda n: {}])
@pytest.mark.parametrize("messages", [STORY, []])
def test_tasks_that_share_one_prompt_all_stay(data, messages):
    train, held_out = (task_set(rl.Task(n, messages, data(n)) for n in ns) for ns in (range(9), range(9, 10)))
    remove_duplicates(train, "near")
    assert not remove_overlap(train, {"game": held_out}, "near") and len(train) == 9


def test_arithmetic_loses_nothing():
    train, held_out = (task_set(Arithmetic().tasks(split)) for split in ("train", "eval"))
    for tasks in (train, held_out):
        remove_duplicates(tasks, "near")
    assert not remove_overlap(train, {"sums": held_out}, "near") and len(train) + len(held_out) == 30 * 12 * 3


def test_gsm8k_loses_only_the_test_questions_planted_in_it(tmp_path):
    rows = [row for _, row in rl.read_rows(public_data("gsm8k/train.jsonl"))]
    tests = [row for _, row in rl.read_rows(public_data("gsm8k/test.jsonl"))]
    planted = [{"question": row["question"].lower(), "answer": row["answer"].split("#### ")[1]} for row in tests[:50]]
    train = from_rows(tmp_path, rows + planted, prompt="Solve in 3 steps: {question}")
    remove_duplicates(train, "near")
    remove_overlap(train, {"gsm8k": from_rows(tmp_path, tests)}, "near")
    assert [task.data for task in train] == rows


def test_one_id_for_two_tasks_is_refused():
    with pytest.raises(rl.UserError, match="so has a different task"):
        task_set([rl.Task("a", "one"), rl.Task("a", "two")])


@pytest.mark.parametrize(
    ("level", "note"),
    [
        ("near", "1 training tasks, 12 of 12 held-out tasks; removed 1 exact duplicates from train, 1 near duplicates"),
        ("near", "1 evaluation overlaps (toy) from train, 1 evaluation overlaps (other) from train"),
        ("exact", "3 training tasks, 12 of 12 held-out tasks; removed 1 exact duplicates from train, 1 evaluation"),
        ("none", "toy: 5 training tasks, 12 of 12 held-out tasks"),
    ],
)
def test_check_counts_what_it_removes_for_any_environments_evaluation(project, level, note):
    pairs = [("Why?", 1), ("Why?", 1), ("why", 1), ("Guess 50", 50), (STORY, 9)]
    write_rows(project / "train.jsonl", [{"question": question, "answer": answer} for question, answer in pairs])
    write(project / "other.csv", f'Problem,Target\n"{STORY}",9\n')
    other = "envs.other={use: dataset, eval: other.csv, prompt: 'Solve: {problem}', graders: {right: exact}}"
    prepared = prepare_stage(load_recipe("recipe.yaml", [other, f"envs.toy.dedupe={level}"]))
    assert note in prepared.notes[0] and bool(prepared.warnings) == (level == "none")


def test_training_on_the_evaluation_data_itself_is_kept_with_a_warning(project):
    prepared = prepare_stage(load_recipe("recipe.yaml", ["envs.toy.eval=train.jsonl"]))
    assert len(prepared.train["toy"]) == 20 and "every training task is also an evaluation" in prepared.warnings[0]


def test_supervised_rows_lose_repeats_and_evaluation_questions(project):
    write(project / "chats.csv", f'Prompt,Completion\nWhy?,[1]\nWhy?,[1]\nWhy?,So\n"{STORY}",9\n')
    turns = [{"from": "human", "value": STORY}, {"from": "gpt", "value": "Nine."}]
    write_rows(project / "held.jsonl", [{"conversations": turns}])
    prepared = prepare_stage(load_recipe("recipe.yaml", ["stages.sft={use: sft, train: chats.csv, eval: held.jsonl}"]))
    assert list(prepared.examples) == ["chats.csv, line 2", "chats.csv, line 4"]
    assert "removed 1 exact duplicates from train, 1 evaluation" in "".join(prepared.notes)
