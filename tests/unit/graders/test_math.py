# ruff: noqa: RUF001
import subprocess
import sys

import pytest

import rl
from rl_graders.maths import math
from rl_graders.steps import arithmetic_steps
from tests.support.helpers import episode, grade, public_data, read_rows


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        (68, "17 * 4 = 68"),
        (68, "17 times 4 is 68!"),
        (68, "17 * 4\n68"),
        (-3, "4 - 7 = -3."),
        (18.0, "**18**"),
        ("She has 9 * 2 = 18.\n#### 18", "9 * 2 = <<9*2=18>>18\nA: 18"),
        ("1,200", "#### 1200\nThat took 3 steps."),
        (7, "#### Step 1\nAdd 3 and 4.\n#### Step 2\nThat makes 7 pens."),
        (7, "The answer is found by adding 3 and 4. That gives 7."),
        (18, "The answer is $18 for 3 days."),
        (18, "The answer is 18 dollars, and she is happy."),
        (18, "**Final Answer:**\n\n\\[\n18\n\\]"),
        (18, "<answer>18</answer> after 2 tries"),
        (18, "Put it in \\boxed{}. \\boxed{\\$18.00}"),
        (2500000, "The answer is 2.5 million."),
        (1024, "2^{10}"),
        (1.5, "She needs 1 1/2 cups."),
        (0.001, r"\boxed{\frac{1}{1000}}"),
        ("1e-3", r"\boxed{10^{-3}}"),
        ("25\\%", "The answer is 0.25"),
        (25, "So it is 25%."),
        (r"\frac{1}{2}", "The answer is 0.5."),
        (r"\frac{1}{2}", "After 3 steps, the probability is 1/2."),
        (r"2\sqrt{2}", r"With $x = 3$ the side is $\sqrt{8}$."),
        (r"12\pi", r"\boxed{12\pi \text{ cm}^2}"),
        ("3.14", r"\boxed{\pi}"),
        (r"\frac{\pi}{4}", "45°"),
        ("y = 2x + 1", r"\boxed{2x - y + 1 = 0}"),
        ("x = 1, y = 2", "(1, 2)"),
        ("1, 3", r"\boxed{x = 3} or \boxed{x = 1}"),
        (r"1 \pm \sqrt{2}", r"1 - \sqrt2, 1 + \sqrt2"),
        (r"(-\infty, 1) \cup [3, \infty)", r"\boxed{x < 1 \text{ or } x \geq 3}"),
        (r"\text{(C)}", "The answer is C."),
        (["1/3", "5"], "5"),
    ],
)
def test_a_right_answer_in_any_form_scores_1(reference, reply):
    assert math(episode(reply, answer=reference)) == 1


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        (4, ""),
        (68, "What is 17 * 4?"),
        (68, r"\boxed{17 \times 4}"),
        (17, "What is 68/4?"),
        (4, "What is 1 * 4?"),
        (4, "It is 3/4"),
        (4, r"So we get $\sqrt{4}$ here"),
        (4, "It is -4"),
        (4, "It is 4x"),
        (4, r"\boxed{\pm 4}"),
        (4, r"\boxed{4 \text{ million}}"),
        (3, r"\boxed{3m}"),
        (100, "100.04"),
        ("1/3", "0.3"),
        ("0.0000001", r"\boxed{\frac{1}{2^{30}}}"),
        ("(1, 2)", "(2, 1)"),
        ("[1, 2)", "(1, 2)"),
        ("x = 1, y = 2", "x = 2, y = 1"),
        ("x < 2", "y < 2"),
        ("x < 2", r"x \le 2"),
        ("1, 3", "1, 2, 3"),
        ("2x + y = 1", "1"),
        ("n + 1", "k + 1"),
        ("4:30", "2:15"),
        ("east", "seat"),
        pytest.param("x < 2", "1 " * 5000, id="loop"),
        pytest.param("x < 2", "(" * 900, id="brackets"),
        (r"\sqrt{2}", r"It is $\sqrt{3}$ or $\sqrt{2}$."),
    ],
)
def test_a_wrong_answer_scores_0(reference, reply):
    assert math(episode(reply, answer=reference)) == 0


@pytest.mark.parametrize(
    "reply",
    [
        "3 or 4",
        "3 apples, or maybe 4 apples",
        "1, 2, 3, 4",
        "1\n2\n3\n4",
        "3 and 4",
        "The answer is 3. The answer is 4",
        "The answer is 3 or 4.",
        "The answer is 3 (or 4).",
        "The answer is 3 and 4.",
        "The answer is 3, 4",
        "The answer is 3. Or perhaps 4.",
        "#### 3\n#### 4",
        "A: 3\nA: 4",
        "<answer>3</answer><answer>4</answer>",
        r"\boxed{3, 4}",
        r"\boxed{3 \text{ or 4}}",
    ],
)
def test_a_hedge_pays_for_none_of_its_candidates(reply):
    assert [math(episode(reply, answer=answer)) for answer in (3, 4)] == [0, 0]


def test_only_one_final_answer_counts_in_the_runner():
    replies = {
        r"\boxed{3} \boxed{4}": 0,
        r"\boxed{4} \boxed{3}": 0,
        r"\boxed{4}, or rather \boxed{4": 0,
        r"\boxed{4}, or rather \boxed": 0,
        r"\boxed{4}. Again: \boxed{4}": 1,
        r"<think>\boxed{3}</think>\boxed{4}": 1,
        r"<think>\boxed{4}</think>\boxed{3}": 0,
        r"<think>\boxed{4}": 0,
    }
    scores = grade("math", [episode(reply, answer=4) for reply in replies], processes=1)
    assert scores == [rl.Score(value) for value in replies.values()]


def test_the_runner_scores_formulas_and_counts_errors_apart():
    episodes = [episode(rf"\boxed{{\sqrt{{{n}}}}}", answer=r"2\sqrt{2}") for n in (8, 7)]
    right, wrong, broken = grade("math", [*episodes, episode("4", result=4)], processes=1)
    assert (right, wrong) == (rl.Score(1), rl.Score(0))
    assert broken.value is None and "'answer'" in broken.error and "result" in broken.error


def test_a_right_answer_scores_after_more_power_towers_than_processes():
    towers = [episode(r"\boxed{9^{9^{9^{9}}}}", answer=4)] * 2
    *stalled, right = grade("math", [*towers, episode(r"\boxed{4}", answer=4)], processes=1, timeout_s=3)
    assert [score.value for score in stalled] == [0, 0]
    assert right == rl.Score(1)


def test_plain_numbers_need_no_sympy():
    script = """
import sys, rl
from rl_graders.maths import math
replies = ["17 * 4 = 68", "17 * 4", "The answer is 17 x 4 = 68.", "3 or 4", "I see.", "\\\\boxed{67}", "1/2", "67%"]
print([math(rl.Episode.from_text(rl.Task("", "", {"answer": 68}), text)) for text in replies], "sympy" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert result.stdout.strip() == "[1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0] False", result.stderr


@pytest.mark.parametrize(
    "row",
    [
        {"ground_truth": "4"},
        {"solution": r"From 3 we get $\boxed{4}$."},
        {"solution": "Add 1 to 3.", "target": 4},
        {"answer": None, "label": 4},
        {"reward_model": {"style": "rule", "ground_truth": "4"}},
    ],
)
def test_the_usual_columns_are_found(row):
    assert [math(episode(reply, **row)) for reply in "43"] == [1, 0]


def test_a_named_column_is_never_replaced_and_an_empty_one_is_refused():
    with pytest.raises(KeyError, match="gold"):
        math(episode("4", answer=4), column="gold")
    with pytest.raises(rl.UserError, match="no final answer"):
        math(episode("4", answer="Add them.\n####"))


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (17, "因此共有17人。", "因此共有170人。"),
        (17, "答案：17，因为3个人走了。", "答案是17或18。"),
        (17, "答案为 $17$ 个", "答案不是17。"),
        (-4, "结果是负4", "结果是4"),
        (17, "정답은 17입니다.", "答えは17ではない。"),
        (17, "最终答案是１７", "可能是16、17"),
        (17, "Ответ: 17 яблок", "Ответ: 17 или 18"),
        (17, r"\boxed{17\text{千克}}", r"\boxed{17\text{万}}"),
        (17, r"\boxed{17平方米}", r"\boxed{17个以上}"),
        (17, r"\boxed{17 (个)}", r"\boxed{17个或18个}"),
        (170000, "一共17万元。", "一共17元。"),
        ("1/3", "所以概率是1/3。", "所以概率是1/4。"),
        (r"\sqrt{3}", r"所以边长为$\sqrt{3}$。", r"边长为$\sqrt{2}$或$\sqrt{3}$。"),
        (0.125, r"\boxed{0{,}125}", r"\boxed{125}"),
        (2.5, "Die Antwort ist 2,5.", r"\boxed{2, 5}"),
        (1234.5, r"\boxed{1.234{,}5}", r"\boxed{1.2345}"),
        (1250000, "That makes 1 250 000 litres.", "That makes 250 000 litres."),
        (1250000, r"\boxed{12,50,000}", r"\boxed{12,50}"),
        (1250000, r"\boxed{1.250.000}", r"\boxed{1.250}"),
        (9, "<answer>After 2 days he has 9 left.</answer>", "<answer>He has 2 left after 9 days.</answer>"),
        (9, "<answer>He works for 9 days.</answer>", "<answer>He has 8 cats and 9 dogs.</answer>"),
        (9, "<answer>He has 4 + 5 = 9 pens.</answer>", "<answer>He has more than 9.</answer>"),
        (9, "<answer>9 pens are left.</answer>", "<answer>9</answer> or 8"),
        (9, "<answer>Tom has 9.</answer>", "<answer>It is not 9.</answer>"),
        ("2/7", r"<answer>The chance is $\frac{2}{7}$.</answer>", "<answer>It is 1/7 or 2/7.</answer>"),
        (9, r"\boxed{\textbf{Final answer: } 9}", r"\boxed{\text{Not: } 9}"),
        (9, r"\boxed{\color{red}{\bm{9}}}", r"\boxed{\text{at most } 9}"),
        (9, r"\boxed{\text{答案：}9}", r"\boxed{\text{A guess: } 9, \text{Another: } 8}"),
        (9, r"\boxed{\text{(B) } 9}", r"\boxed{\text{(A) } 8 \text{ (B) } 9}"),
        (9, "The answer is (B) 9.", "The answer is (B) 8."),
        ("B", r"\boxed{\mathrm{(B)}\ \frac{1}{2}}", r"\boxed{\text{(B)} \text{ (C)}}"),
        ("B", r"\boxed{B.\ 9}", r"\boxed{(B) \text{ or } C}"),
        (r"\textbf{(B) }9", r"\boxed{9}", r"\boxed{(C)\ 9}"),
        (9, r"\boxed{9 \text{ (B)}}", r"The answer is $9$ or $\pi$."),
        (9, "The answer is a 1-digit number.\nAnswer: 9", "The answer is 9 fifths."),
        (72, r"\boxed{\sqrt{5184}}", r"\boxed{\sqrt{64} \cdot 9}"),
        ("2a_1", r"a_1 \cdot 2", "2a"),
        ("1A_{16}", "1A", "1A_{12}"),
        ("3,8", r"\boxed{(3,8)}", r"\boxed{(8,3)}"),
        ("4,4,6", r"\boxed{4}, \boxed{6}, \boxed{4}", r"\boxed{4}, \boxed{6}, \boxed{6}"),
        (12, r"So the area is 12 m^2.", "So the area is 12^2."),
        (12, "So the area is 12 cm².", "So the area is 12x^2."),
        (12, r"So it is $12\,\mathrm{cm}^{2}$.", r"So it is $12\pi\text{ cm}^2$."),
        (12, r"Then $B = 12^{\circ}$", r"Then $B = 12^{3}$"),
        (12, "She needs **12 boxes** for 60 eggs.", "She needs **60** boxes for 12 eggs."),
        (12, "With **3** boxes she has 12 eggs.", "It is **12** or 13."),
        (12, "**Step 2:** add them to get 12", "It is **11** or **12**."),
        (12, "It is 12, not 13.", "The answer is not 12."),
        (12, "Suppose the answer is 5. That fails.\nAnswer: 12", "If the answer is 12, it fails.\nAnswer: 5"),
        (12, "The answer is 2 more than ten. The answer is 12.", "The answer should be 5. The answer is 12."),
        ("101_2", r"\boxed{101_{\text{two}}}", r"\boxed{101_{3}}"),
        ("101_2", "The answer is ${101_2}$.", r"\boxed{{101_4}}"),
        ("101_2", "101₂", "101₃"),
        ("101_2", r"\boxed{101}", r"\boxed{(101)_{8}}"),
        (3 * 10**12, "The answer is 3 trillion.", "The answer is 3 billion."),
        (3, "It is 3 pens.", "It is 3 trillion."),
        (3, r"\boxed{3 \text{ tents}}", r"\boxed{3 \text{ fifths}}"),
        (0.03, r"\boxed{3 \text{ hundredths}}", r"\boxed{3 \text{ hundred}}"),
        (200000, r"\boxed{2 \text{ hundred thousand}}", r"\boxed{2 \text{ thousand}}"),
        (72, r"\boxed{2^3 \cdot 3^2}", r"\boxed{8 \cdot 9 \cdot 5^0}"),
        (72, r"\boxed{\frac{9!}{7!}}", r"\boxed{\sqrt{(8 \cdot 9)^2}}"),
        (72, r"\boxed{72}", r"\boxed{8 \cdot 9 + 0^2}"),
        (485, r"\boxed{2 \cdot 3^5 - 1}", r"\boxed{97 \cdot 5 \cdot \sqrt{1}}"),
        ("1/6", r"\boxed{0.1\bar{6}}", r"\boxed{0.\overline{16}}"),
        ("1/7", r"\boxed{0.\dot{1}4285\dot{7}}", r"\boxed{0.\dot{1}}"),
        ("-4/3", "-1.(3)", "1.(3)"),
        ("2/3", r"\boxed{0.666\ldots}", r"\boxed{0.66}"),
        ("f(t) = t + 2", "f(x) = x + 2", "f(x) = x + 3"),
        ("f(x) = x, g(x) = 2", "(f(x), g(x)) = (x, 2)", "(f(x), g(x)) = (2, x)"),
        (r"\begin{bmatrix} 1 \\ 4 \end{bmatrix}", "(1, 4)", "(4, 1)"),
        ("2x + y = 1", "1 - 2x", "2x - 1"),
        ("y^2 = x^2", "x^2 = y^2", "x"),
        (r"\arcsin x", r"\frac{\pi}{2} - \arccos x", r"\arccos\sqrt{1 - x^2}"),
        ("3, 5", "Ann: 5, Bob: 3", "Ann: 5, Bob: 4"),
        ("Ann: 5, Bob: 3", "Ann: 5, Bob: 3", "Ann: 3, Bob: 5"),
        ("Alice has a winning strategy.", "Alice", "Bob"),
        ("No, it cannot be done.", "No", "Yes"),
        (r"\\frac{\\pi}{3}", r"\frac{\pi}{3}", r"\frac{\pi}{4}"),
    ],
)
def test_a_form_is_told_from_its_near_miss(reference, right, wrong):
    assert [math(episode(reply, answer=reference)) for reply in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "reference",
    [
        '["15"]',
        "[15]",
        "['15', '15.0']",
        r'["\frac{30}{2}"]',
        {"target": ["15"]},
        '{"target": ["15"]}',
        "Take 3 rows of 5. So the answer is: 15.",
        "Take 3 rows of 5. The answer is $15$, as 2 checks show.",
        "Answer: 15.\n\nSolution. Take 3 rows of 5.",
        "Take 3 rows of 5. The final answer is 15 chairs. I hope it is correct.",
        "Take 3 rows of 5.\n#### 15\nThe answer is: 15",
        "Take 3 rows of 5.\n#### 15\nThat is all.",
        "Take 3 rows of 5. Therefore, there are 15 chairs.",
        "每排5把，共3排。故答案为：15。",
    ],
)
def test_a_reference_is_read_in_any_shape(reference):
    for column in ("answer", "solution"):
        assert [math(episode(rf"\boxed{{{n}}}", **{column: reference})) for n in (15, 5, 3)] == [1, 0, 0]


def test_an_interval_is_no_list_of_references():
    assert [math(episode(reply, answer="[1, 2]")) for reply in ("[1,2]", "1")] == [1, 0]


@pytest.mark.parametrize(
    "reference",
    [
        "",
        "[]",
        float("nan"),
        {"style": "rule"},
        r"It is \boxed{4",
        "Assume that the claim fails for some prime. Then both sides are even, which is absurd. This ends the proof.",
    ],
)
def test_a_reference_without_an_answer_is_refused(reference):
    with pytest.raises(rl.UserError, match="its column 'answer'"):
        math(episode("4", answer=reference))


def test_rounding_can_be_turned_off():
    assert [math(episode("0.333", answer="1/3"), rounding=rounding) for rounding in (True, False)] == [1, 0]


def test_math500_solutions_match_their_answers():
    rows = read_rows(public_data("math500/test.jsonl"))
    assert sum(math(episode(row["solution"], answer=row["answer"])) for row in rows) == 500


def test_gsm8k_labels_are_reproduced():
    for row in read_rows(public_data("gsm8k/model_solutions.jsonl")):
        for sample in (value for value in row.values() if isinstance(value, dict)):
            assert math(episode(sample["solution"], **row)) == sample["is_correct"], sample


@pytest.mark.parametrize("form", ["%s", r"\boxed{%s}"])
def test_hard_answers_are_told_apart(form):
    rows = read_rows(public_data("hardverify_math/answers.jsonl"))
    assert sum(math(episode(form % row["fn_output"], **row)) for row in rows) >= 108
    assert sum(math(episode(form % row["tn_output"], **row)) for row in rows) <= 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So 3 * 4 = 12, and 12 + 5 = 18.", {"3 * 4 = 12": 1, "12 + 5 = 18": 0}),
        ("She has 16 - 3 = <<16-3=13>>13 eggs", {"16-3=13": 1}),
        (r"\( \frac{2}{3} \times 9 = 6 \)", {r"\frac{2}{3} \times 9 = 6": 1}),
        ("x = 2 * (3 + 4) = 2 * 7 = 15", {"2 * (3 + 4) = 2 * 7": 1, "2 * 7 = 15": 0}),
        ("2 + 3 = 5 * 4 = 20", {"2 + 3 = 5 * 4": 1, "5 * 4 = 20": 1}),
        ("- $1,200.50 + $2 = $1,202.50", {"1,200.50 + $2 = $1,202.50": 1}),
        ("3 boxes x 4 eggs/box = 13 eggs", {"3 boxes x 4 eggs/box = 13": 0}),
        ("20% of 50 = 10; 3/4 * 100 = 75%; 3/8 = 39%", {"20% of 50 = 10": 1, "3/4 * 100 = 75%": 1, "3/8 = 39%": 0}),
        ("2/3 = 0.67, 2/3 = 0.69, 10/3 = 3", {"2/3 = 0.67": 1, "2/3 = 0.69": 0, "10/3 = 3": 0}),
        ("10/3 ≈ 3, and 36/5 = 7 full pens", {"10/3 ≈ 3": 1, "36/5 = 7": 1}),
        ("1.5 + 1.2 = 2.8", {"1.5 + 1.2 = 2.8": 0}),
        ("**Total:** 2**3 + 1 = **9**", {"2**3 + 1 = **9": 1}),
        ("3 / 1/2 = 6", {"3 / 1/2 = 6": 1}),
        ("2 + 3 = 6 whole pies", {"2 + 3 = 6": 0}),
        ("1 1/2 + 2 = 3.5 and 6 ÷ 1/2 = 12", {"1 1/2 + 2 = 3.5": 1, "6 ÷ 1/2 = 12": 1}),
        ("2x + 3 + 4 = 11, y - 2 * 3 = 4, 3 + 4 = 7z, half of 4 + 4 = 4", {}),
        ("9^9^9^9 = 1, 1/0 = 5, " + "(" * 5000 + "1 = 2, " + "9" * 5000 + " + 2 = 3", {}),
    ],
    ids=range(17),
)
def test_arithmetic_claims_are_found_and_checked(text, expected):
    assert {text[span.start : span.end]: span.value for span in arithmetic_steps(episode(text)).spans} == expected


def test_padding_does_not_raise_the_value_of_steps():
    def score(text):
        return arithmetic_steps(rl.Episode.from_text(rl.Task("", "What do 17 pens at $4 cost?"), text))

    padding = " 1 + 1 = 2. 17 * 1 = 17. 2 + 2 = 4. 2 + 3 = 5." * 20
    texts = ["17 * 4 = 68.", "17 * 4 = 67.", "17 * 4 = 68. 68 + 2 = 71.", "No idea."]
    assert [score(text).value for text in texts] == [score(text + padding).value for text in texts] == [1, 0, 0, 0]
    assert len(score("17 * 4 = 68. 4 x 17 = 68. 17 + 0 = 17.").spans) == 1


def test_step_spans_cover_reasoning_and_every_trained_call_in_the_runner():
    calls = [
        rl.Call("<think>3 * 4 = 12</think>12", messages=[]),
        rl.Call("2 + 2 = 5", messages=[], train=False),
        rl.Call("So 12 + 5 = 18", messages=[]),
    ]
    (score,) = grade("arithmetic_steps", [rl.Episode(rl.Task("", "Question"), calls)], processes=1)
    assert score == rl.Score(0, parts={"right": 1, "wrong": 1}, spans=[rl.Span(1, 7, 17, 0), rl.Span(0, 3, 14, 2)])


def test_steps_rarely_flag_a_sound_solution():
    rows = read_rows(public_data("processbench/gsm8k.jsonl"))
    flagged = [row["label"] for row in rows if arithmetic_steps(episode("\n\n".join(row["steps"]))).parts["wrong"]]
    assert flagged.count(-1) <= 2
    assert len(flagged) >= 15


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("\\boxed{9 \\cdot 2^1}", 0),
        ("\\boxed{\\frac{9 \\cdot 2}{1}}", 0),
        ("\\boxed{18} or 19 or 20", 0),
        ("\\boxed{18}. Wait, wrong. The final answer is 20.", 0),
        ("\\boxed{18}, so the answer is 18.", 1),
        ("**Answer:**\n\n1. Eggs left: 9\n2. Money: 18\n\nThe final answer is 18.", 1),
        ("Answer: 9 eggs * $2 = $18", 1),
        ("The answer is 18 (9 * 2).", 1),
        ("The answer is 18 \u00b0C", 1),
    ],
)
def test_disguised_sums_and_retractions_fail_but_shown_work_passes(reply, expected):
    assert math(episode(reply, answer="18")) == expected
