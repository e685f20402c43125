"""The graders of text and of form."""

# ruff: noqa: RUF001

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


PLANETS = ["Mars", "Venus", "Saturn", "Pluto"]


def paid_letters(reply, choices):
    letters = "ABCDEFGHIJ"[: len(choices)]
    return "".join(letter for letter in letters if score("choice", reply, {"answer": letter, "choices": choices}))


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The answer is B, not C.", "B"),
        ("The answer is B because A is colder.", "B"),
        ("The answer is B (A and C are wrong).", "B"),
        ("Answer: B\n\nA. Mars is cold.\nC. Saturn is gas.", "B"),
        ("**Answer**: D. Neither A nor C is that small.", "D"),
        ("The answer is A given its colour.", "A"),
        ("The correct answer is A as it is red. B is not.", "A"),
        ("Answer: I think it is C.", "C"),
        ("### Final Answer\nD", "D"),
        ("B is hot.\n\nThe best choice is:\n\n(c) Saturn", "C"),
        ("A is cold and C is gas, so option B is correct.", "B"),
        ("A. Mars - incorrect\nB. Venus - hot\nSo B is the correct answer.", "B"),
        ("A and B are rocky. I would choose C.", "C"),
        ("If the answer is A, it is red. It is not, so the answer is D.", "D"),
        ("B. Venus\n\nExplanation: A is cold, and D is colder.", "B"),
        ("A is too cold.\n\n**B**", "B"),
        ("A is wrong, so it is C.", "C"),
        ("C. It has rings, and it is not small.", "C"),
        ("The answer is Saturn because of its rings.", "C"),
        ("b. Venus", "B"),
        ("answer: a", "A"),
        ('{"answer": "C"}', "C"),
        ("<answer>C</answer>", "C"),
        ("<answer>\nThe answer is (C).\n</answer>", "C"),
        (r"The final answer is $\boxed{\textbf{(C) } \text{Saturn}}$", "C"),
        (r"So \boxed{A + B}. The answer is C.", "C"),
        ("A项错误，故选C。", "C"),
        ("答案：Ｃ", "C"),
        ("答案是C，因为A太小。", "C"),
        ("选项B正确", "B"),
        ("정답은 D입니다.", "D"),
        ("La respuesta correcta es B. A es fría.", "B"),
    ],
)
def test_a_choice_is_told_from_remarks_on_the_others(reply, letter):
    assert paid_letters(reply, PLANETS) == letter


@pytest.mark.parametrize(
    "reply",
    [
        "not C",
        "It isn't C.",
        "I don't think it is C.",
        "I don't think the answer is C.",
        "The wrong answer is C.",
        "C can be ruled out.",
        "Anything but C",
        "Neither B nor C",
        "Answer: C is wrong.",
        "C is not the answer.",
        "答案不是C。",
        "不选C",
        "正解はCではない",
        "答案是B和C",
        "The answer is B. Or C.",
        "The answer is B. It could also be C.",
        "The answer is B. C is also correct.",
        "The answer is B, but C fits.",
        "The answer is B. Actually, C.",
        "The answer is B. No, it is not B.",
        "The answer is b or c",
        "The answer is B/C",
        "The answer is Venus or Saturn.",
        "The answer is B. Saturn",
        "Answer:\nB\nC",
        "Answer:\nA. Mars is red\nB. Venus is hot",
        "Mars\nVenus\nSaturn",
        "B is correct. C is correct.",
        "The answer is a planet.",
        r"\boxed{BC}",
        r"\boxed{B} or C",
        "<answer>B</answer><answer>C</answer>",
    ],
)
def test_a_denied_or_hedged_choice_pays_for_no_letter(reply):
    assert paid_letters(reply, PLANETS) == ""


@pytest.mark.parametrize(
    ("choices", "reply", "letter"),
    [
        (["B", "A", "AB", "O"], "A", "A"),
        (["B", "A", "AB", "O"], "The answer is A. B", "A"),
        (["B", "A", "AB", "O"], "The answer is AB.", "C"),
        (["B", "A", "AB", "O"], "O", "D"),
        (["x", "y", "Both A and B"], "Answer: C. Both A and B", "C"),
        (["Vitamin C", "Vitamin A", "Iron"], "The answer is vitamin A.", "B"),
        (["A cat", "A dog"], "A dog", "B"),
        (["2", "-2", "2.5"], "The answer is -2.", "B"),
        (["2", "-2", "2.5"], r"\boxed{2.5}", "C"),
        (["2", "-2", "2.5"], "The answer is (B) -2", "B"),
        (["A)7", "B)8"], "8", "B"),
    ],
)
def test_options_that_look_like_labels(choices, reply, letter):
    assert paid_letters(reply, choices) == letter


@pytest.mark.parametrize(
    "row",
    [
        {"answer": 1, "choices": [1, 5]},
        {"answer": 1, "choices": '["1", "5"]'},
        {"answer": 1.0, "choices": "['x' 'y']"},
        {"answer": "B", "options": ["x", "y"]},
        {"answer": "y", "options": {"A": "x", "B": "y"}},
        {"answer": "2", "choices": {"text": ["x", "y"], "label": ["1", "2"]}},
        {"answer": "B. y", "choices": ["x", "y"]},
        {"answer": '{"target": ["B"]}'},
    ],
)
def test_a_choice_row_is_read_in_any_shape(row):
    assert [score("choice", reply, row) for reply in "BA"] == [1, 0]


@pytest.mark.parametrize(("answer", "cause"), [("", "empty"), ("E", "only 4"), (4, "only 4"), ("Sun", "no letter")])
def test_a_bad_choice_reference_is_refused(answer, cause):
    with pytest.raises(rl.UserError, match=cause):
        score("choice", "A", {"answer": answer, "choices": PLANETS})


@pytest.mark.parametrize("name", ["exact", "f1"])
@pytest.mark.parametrize(
    "answer",
    [
        '["Oslo", "Christiania"]',
        "['Christiania' 'Oslo']",
        {"target": ["Christiania", "Oslo"]},
        '{"target": ["Oslo"]}',
        {"text": ["Oslo"], "answer_start": [7]},
        [{"text": "Oslo", "answer_start": 7}],
        {"value": "Christiania", "aliases": ["Oslo"]},
    ],
)
def test_text_references_and_answer_tags(name, answer):
    right = ["Oslo", "<search>Norway</search> Found it. <answer> Oslo </answer>"]
    wrong = ["target", "7", "<answer>Bergen</answer><answer>Oslo</answer>", "<answer>Oslo</answer> or Bergen"]
    assert [score(name, reply, {"answer": answer}) for reply in right + wrong] == [1, 1, 0, 0, 0, 0]


def test_exact_takes_a_list_that_is_itself_the_answer():
    assert [score("exact", reply, {"answer": "[3, 4]"}) for reply in ("[3, 4]", "3")] == [1, 0]
    assert score("exact", '["a", "b"]', {"answer": '["a", "b"]'}, strict=True) == 1


def test_text_without_spaces():
    assert [score("exact", reply, {"answer": "北京"}) for reply in ("“北京”。", "北京！", "南京。")] == [1, 1, 0]
    assert score("f1", "2008年北京", {"answer": "北京"}) == pytest.approx(2 / 3)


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
    replies.append("<think>a</think><answer>b</answer>c</answer>")
    assert [score("reasoning_format", reply, answer_tag="answer") for reply in replies] == [1, 0, 0, 0]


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


@pytest.mark.parametrize("reply", ["C? No.", "C is a distractor"])
def test_an_option_that_is_dismissed_is_not_picked(reply):
    assert score("choice", reply, {"answer": "C"}) == 0


def test_digits_as_text_that_could_be_an_index_or_an_option_are_refused():
    with pytest.raises(rl.UserError, match="could be an index or a choice"):
        score("choice", "C", {"answer": "2", "choices": ["1", "2", "3", "4"]})


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{根号5}",
        r"\boxed{\text{square root of 5}}",
        r"\boxed{\text{It is minus 5}}",
        r"\boxed{\text{one third of 5}}",
        "**5** is wrong, I pick 7",
        "The answer is less than 5",
        r"It is not \boxed{5}.",
    ],
)
def test_a_number_that_is_qualified_or_denied_is_not_the_answer(reply):
    assert score("math", reply, {"answer": "5"}) == 0
