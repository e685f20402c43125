"""The graders of text and of form."""

import pytest

import rl
from rl.core.plugins import Plugin
from tests.support.helpers import episode


def score(name, reply, data=None, **options):
    return rl.testing.grade(Plugin("grader", name, options).build(), episode(reply, **data or {})).value


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [("The Eiffel tower!", "eiffel tower", 1), ("red blue", ["green", "red"], 2 / 3), ("", "a", 0), ("A", "a", 1)],
)
def test_f1(reply, answer, expected):
    assert score("f1", reply, {"answer": answer}) == pytest.approx(expected)


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "b",
        "(B)",
        "**B**",
        "Option B",
        "The answer is option B.",
        "The answer is Paris.",
        "The answer is b",
        "B - Paris",
        "B. Paris",
        "paris",
        "The answer is B.",
        "Answer: (B)",
        "\\boxed{\\text{B}}",
        "A city? I think the answer is B, and I am sure.",
    ],
)
def test_a_choice_is_read_in_its_usual_forms(reply):
    for answer in ("B", 1, "1", "Paris"):
        assert score("choice", reply, {"answer": answer, "choices": ["Rome", "Paris"]}) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "A",
        "B or A",
        "The answer is B A",
        "\\boxed{B; A}",
        "B. Paris A. Rome",
        "The answer is B or maybe A",
        "B, A",
        "The answer is B or A",
        "Answer: A\nAnswer: B",
        "A. Rome\nB. Paris",
        "Because",
        "Paris, Rome",
    ],
)
def test_a_wrong_or_hedged_choice_scores_nothing(reply):
    assert score("choice", reply, {"answer": "B", "choices": ["Rome", "Paris"]}) == 0


def test_regex():
    assert [score("regex", "it is 12", pattern=r"\d+", full=full) for full in (False, True)] == [1, 0]
    replies = ["=7", "=7 =7", "=7 =8", "=07"]
    assert [score("regex", reply, {"n": 7}, pattern=r"=(\d+)", column="n") for reply in replies] == [1, 1, 0, 0]
    with pytest.raises(rl.UserError, match="no regular expression"):
        score("regex", "", pattern="(")


def test_json_schema():
    schema = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
    replies = ['{"n": 1}', '```json\n{"n": 1}\n```', '{"n": "1"}', '{"n": NaN}', 'Here: {"n": 1}', "[" * 100_000]
    assert [score("json_schema", reply, schema=schema) for reply in replies] == [1, 1, 0, 0, 0, 0]
    assert score("json_schema", "3", {"schema": '{"type": "integer"}'}) == 1
    with pytest.raises(rl.UserError, match="schema is not valid"):
        score("json_schema", "3", schema={"type": "whole"})


def test_reasoning_format():
    replies = [
        "<think>a</think>b",
        "b",
        "<think></think>b",
        "<think>a</think>",
        "<think>a",
        "<think>a</think>b</think>c",
    ]
    assert [score("reasoning_format", reply) for reply in replies] == [1, 0, 0, 0, 0, 0]
    replies = ["<think>a</think>\n<answer>b</answer>", "<think>a</think>b", "<think>a</think><answer></answer>"]
    assert [score("reasoning_format", reply, answer_tag="answer") for reply in replies] == [1, 0, 0]


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("[THINK]a[/THINK]b", 1),
        ("[THINK]a[/THINK]b[THINK]c[/THINK]d", 0),
        ("<|channel>thought\na\n<channel|>b", 1),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", 1),
        ("<|channel|>final<|message|>b", 0),
        ("<think>think</think>b", 1),
        ("<think>a<think>b</think>c", 0),
        ("x<think>a</think>b", 0),
        ("a</think>b", 0),
    ],
)
def test_reasoning_format_in_any_markers(reply, value):
    assert score("reasoning_format", reply) == value


def test_length_and_repetition_are_penalties():
    assert [score("length", "x" * n, free=10, limit=20, unit="characters") for n in (5, 15, 99)] == [0, -0.5, -1]
    assert score("repetition", "one two three four five six") == score("repetition", "") == 0
    assert score("repetition", "again and " * 50) < -0.95 and score("repetition", "好" * 50) < -0.95


def test_language_is_the_share_of_prose_in_the_wanted_one():
    english, german = (
        "First we add the two numbers together and then stop. ",
        "Zuerst addieren wir die beiden Zahlen und hören dann auf. ",
    )
    assert score("language", english * 2 + "$x + y = \\alpha$ ```print(1)```", target="en") == 1
    assert score("language", f"<think>{german}</think>{english}", target="en") == pytest.approx(0.5, abs=0.1)
    asked = rl.Episode.from_text(rl.Task("t", german), english)
    assert rl.testing.grade(Plugin("grader", "language").build(), asked).value == 0
