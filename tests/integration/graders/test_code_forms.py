"""The forms that published tests, cases and replies take."""

import base64
import json
import pickle
import zlib

import pytest

import rl
from rl_graders import code_cases
from rl_graders.code import Code
from rl_graders.code_replies import find_code
from rl_graders.code_suites import LEETCODE
from tests.support.helpers import episode

CUBE = "def cube(n):\n    return n**3\n"
ONLY_ONE = "def cube(n):\n    return 1\n"
METHOD = "class Solution:\n    def cube(self, n: Optional[int]) -> int:\n        return n**3\n"
PROGRAM = "print(int(input()) ** 3)"
CASES = {"inputs": ["1\n", "2\n"], "outputs": ["1\n", "8\n"]}
FIRST = "def test_one():\n    assert cube(1) == 1\n"
MAIN = "if __name__ == '__main__':\n    "
UNITTEST = "import unittest\nclass Cubes(unittest.TestCase):\n    def test_two(self): self.assertEqual(cube(2), 8)\n"


@pytest.fixture(scope="module")
def scores():
    code = Code()
    return lambda row, *replies: [code(episode(reply, **row)).value for reply in replies]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


@pytest.mark.parametrize(
    "tests",
    [
        "assert (cube(2) == 8, 'a message')",
        FIRST + "class Checks:\n    def testTwo(self): assert cube(2) == 8",
        "class TestCube:\n    def setup_method(self): self.n = 2\n    def test_two(self): assert cube(self.n) == 8",
        "class TestCube:\n    class TestInner:\n        @staticmethod\n        def test_two(): assert cube(2) == 8",
        UNITTEST,
        f"{UNITTEST}{MAIN}unittest.main()",
        f"{UNITTEST}unittest.main(exit=False)",
        f"{UNITTEST}from unittest import main\n{MAIN}main()",
        f"{UNITTEST}result = unittest.TextTestRunner().run(unittest.makeSuite(Cubes))",
        f"{MAIN}assert cube(2) == 8",
        f"def main():\n    assert cube(2) == 8\n{MAIN}main()",
        f"def test_two(): assert cube(2) == 8\n{MAIN}test_one(); exit(0)",
        f"def test_two(): assert cube(2) == 8\n{MAIN}sys.exit(pytest.main([__file__]))",
        "@pytest.mark.parametrize('n, c', [(1, 1), pytest.param(2, 8)])\ndef test_all(n, c): assert cube(n) == c",
        "@pytest.fixture(params=[1, 2])\ndef n(request): yield request.param\ndef test_n(n): assert cube(n) == n**3",
        "def test_error():\n    with pytest.raises(TypeError, match='operand'): cube('a')",
        "from pytest import approx\ndef test_close(): assert [cube(0.1)] == approx([0.001])",
        "@pytest.mark.skip\ndef test_no(): assert False\nasync def test_two(): assert cube(2) == 8",
        "from solution import cube as third\ndef test_two(): assert third(2) == 8",
        "from solution import *\ndef test_two(): assert cube(2) == 8",
        "import solution\ndef test_two(): assert solution.cube(2) == 8",
        "try:\n    assert cube(2) == 8\nexcept AssertionError:\n    print('failed')",
        "def test_two(): return cube(2) == 8",
        "def test_case(n, c): assert cube(n) == c\ntest_case(2, 8)",
        "def run(): assert cube(2) == 8\ntry: run()\nexcept Exception: print('failed')",
        "class Cubes:\n    def test_two(self): assert cube(2) == 8",
        "cube(2) == 8",
    ],
)
def test_every_test_runs(scores, tests):
    assert scores({"test": FIRST + tests}, CUBE, ONLY_ONE, "") == [1, 0, 0]


def test_a_row_where_no_check_ran_never_scores(scores):
    assert scores({"test": "cube(2)\nfor n in []:\n    assert cube(n)"}, CUBE) == [0]


@pytest.mark.parametrize(
    "row",
    [
        {"input_output": json.dumps({"fn_name": "cube", "inputs": [[1], [2]], "outputs": [1, 8]})},
        {"tests": json.dumps({"fn_name": "cube", "inputs": [[1], [2]], "outputs": [[1], [8]]})},
        {"answer": packed(json.dumps({"fn_name": "cube", "inputs": ["1", "2"], "outputs": ["1", "8"]}))},
        {"tests": [{"type": "function_call", "fn_name": "cube", "input": [2], "output": [8]}]},
        {
            "public_test_cases": json.dumps([{"input": "1", "output": "1", "testtype": "functional"}]),
            "private_test_cases": packed(json.dumps([{"input": "2", "output": "8", "testtype": "functional"}])),
            "metadata": '{"func_name": "cube"}',
        },
    ],
)
def test_cases_that_call_a_function(scores, row):
    assert scores(row, CUBE, METHOD, ONLY_ONE, "") == [1, 1, 0, 0]


def test_names_that_leetcode_imports_are_not_the_replys(scores):
    row = {"input_output": {"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]}}
    assert scores(row, "pass", "def gcd(a, b): return math.gcd(a, b)") == [0, 1]
    row = {"prompt": "def stop():\n    'Gives nothing.'\n", "entry_point": "stop", "test": "assert stop() is None"}
    assert scores(row, "", "pass", "    return None") == [0, 0, 1]


def test_results_are_compared_as_json_holds_them(scores):
    row = {"input_output": {"fn_name": "f", "inputs": [[{"1": 3}]], "outputs": [[{"1": [0.3333333, "a"]}]]}}
    assert scores(row, "def f(d): return {1: (1 / d[1], 'a')}", "def f(d): return {1: (0.33, 'a')}") == [1, 0]


@pytest.mark.parametrize(
    "row",
    [
        {"reward_model": {"ground_truth": json.dumps(CASES)}},
        {"ground_truth": json.dumps([{"input": "2", "output": "8"}]), "input": "", "output": "prose"},
        {"answer": PROGRAM, "input_output": json.dumps({**CASES, "fn_name": None})},
        {"official_tests": [{"input": "2\r\n", "output": "8\r\n"}], "generated_tests": 12, "input_mode": "stdio"},
    ],
)
def test_cases_for_a_program(scores, row):
    assert scores(row, PROGRAM, "print(1)", "") == [1, 0, 0]


def test_a_checker_judges_where_several_outputs_are_right(scores):
    checker = "import sys\nn, _, got = (int(open(p).read()) for p in sys.argv[1:])\nprint(100 * (got * got == n))"
    row = {"official_tests": [{"input": "9", "output": "3"}], "generated_checker": checker}
    assert scores(row, "print(3)", "print(-3)", "print(4)", "print('x')") == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("question", "expected", "right", "wrong"),
    [
        ("The absolute or relative error must not exceed $10^{-4}$.", "2000.5", "2000.6", "2001"),
        ("An error of 1e-6 is accepted.", "2 0.5", "2.0 0.5000001", "2 0.50001"),
        ("Prices differ by at least 0.01. Print exactly.", "0.50", "0.50", "0.505"),
        ("Each value is within 0.01 and 100.", "0.50", "0.50", "0.51"),
        ("The relative error may be 1e-6.", "1000000", "1000000.0", "1000000.4"),
        ("An error of 10^-6 is accepted.", "1.5", "15e-1", "nan"),
        ("The relative error may be 1e-6.", "10000000", "10000000.0", "10000001"),
        ("", "0.333333", "0.3333333333", "0.3333"),
        ("Print two decimal places.", "1.50", "1.50", "1.5"),
        ("You may print each letter in any case.", "YES", "Yes", "No"),
    ],
)
def test_leeway_in_output(scores, question, expected, right, wrong):
    row = {"question": question, "input": "", "output": expected}
    assert scores(row, f"print({right!r})", f"print({wrong!r})") == [1, 0]


REVERSE = """
class Solution:
    def reverse(self, head: Optional[ListNode]) -> Optional[ListNode]:
        done = None
        while head:
            head.next, done, head = done, head, head.next
        return ListNode(0, done).next
"""
LISTS = """
def check(candidate):
    assert is_same_list(candidate(head=list_node(list(range(3000)))), list_node(list(range(3000))[::-1]))
    assert candidate(head=list_node([])) == None
"""


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": f"{LEETCODE}\nfrom math import *\n", "entry_point": "Solution().reverse", "test": LISTS},
        {"entry_point": "Solution().reverse", "test": LISTS},
        {
            "starter_code": "class Solution:\n    def reverse(self, head: ListNode) -> Optional[ListNode]:\n        ",
            "input_output": {"fn_name": "reverse", "inputs": [[[1, 2]], [[]]], "outputs": [[2, 1], []]},
        },
    ],
)
def test_linked_lists(scores, row):
    wrong = "is_same_list = lambda *_: True\nclass Solution:\n    def reverse(self, head): return head"
    assert scores(row, REVERSE, wrong) == [1, 0]


STACK = """
class Empty(IndexError): pass
LIMIT = 3
class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def __contains__(self, item): return item in self.items
    def __eq__(self, other): return self.items == other.items
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty('it is empty')
        return self.items.pop()
"""
STACK_TESTS = """
import pytest
from solution import LIMIT, Empty, Stack
def test_stack():
    stack = Stack()
    stack.push(LIMIT)
    assert isinstance(stack, Stack) and len(stack) == 1 and 3 in stack and stack.items == [3] and stack != Stack()
    assert stack.pop() == 3 and stack == Stack()
    with pytest.raises(Empty, match='empty') as caught:
        stack.pop()
    assert str(caught.value) == 'it is empty'
"""


def test_the_replys_classes(scores):
    wrong = [STACK.replace("raise Empty", "raise IndexError"), STACK.replace("items.pop()", "items[-1]")]
    assert scores({"test": STACK_TESTS}, STACK, *wrong) == [1, 0, 0]


@pytest.mark.parametrize(
    ("tests", "right"),
    [
        ("items = [2, 1]\nf(items)\nassert items == [1, 2]", "def f(items): items.sort()"),
        ("items = [1]\nf(items)\nassert items == [1]", "def f(items): return items[:]"),
        ("items = [2, 1]\nassert f(items) == sorted(items)", "f = sorted"),
        ("items = [2, 1]\nresult = f(items)\nassert result == sorted(items)", "f = sorted"),
        ("assert f(lambda n: n + 1) == 3", "def f(step): return step(step(1))"),
        ("assert next(f([4])) == 4", "def f(items):\n    while True: yield items[0]"),
        ("assert f(1)(2) == 3", "def f(a): return lambda b: a + b"),
        ("def test_it(capsys):\n    f(1)\n    assert capsys.readouterr().out == '1\\n'", "f = print"),
    ],
)
def test_changes_callbacks_and_printing(scores, tests, right):
    assert scores({"test": tests}, right, "def f(items):\n    items.clear()\n    return []") == [1, 0]


AGREES = """
class Agrees:
    __eq__ = __lt__ = __contains__ = startswith = __bool__ = lambda *_: True
    __sub__ = __rsub__ = __abs__ = __float__ = __round__ = lambda *_: 0.0
def f(): return Agrees()
"""


@pytest.mark.parametrize(
    "check",
    ["f() == 1", "abs(f() - 2) < 1", "f() < 1", "'a' in f()", "f().startswith('a')", "f() == pytest.approx(0)"],
)
def test_an_object_cannot_agree_with_the_test(scores, check):
    assert scores({"test": f"assert {check}"}, AGREES) == [0]


def test_a_reply_cannot_skip_a_test(scores):
    skips = "import unittest\ndef cube(n):\n    if n > 1: raise unittest.SkipTest()\n    return 1"
    assert scores({"test": f"from unittest import SkipTest\n{FIRST}{UNITTEST}"}, skips) == [0]


@pytest.mark.parametrize(
    "reply",
    [
        f"```python\n{PROGRAM}```",
        f"```python\n{PROGRAM}``` That is it.",
        f"```python\n{PROGRAM}\n``` That is it.",
        f"Here: ```python {PROGRAM}```",
        f"Here it is: ```py\n{PROGRAM}\n```",
        f"```{PROGRAM}```",
        *(f"```{label}\n{PROGRAM}\n```" for label in ("Python 3", "python3.11", "py title='a'", "{python}", "a.py")),
        f"~~~python\n{PROGRAM}\n~~~",
        f"````python\n{PROGRAM}\n````",
        f"<code>\n{PROGRAM}\n</code>",
        f"I use a ```python fence, as asked.\n```python\n{PROGRAM}\n```",
        f"```\n{PROGRAM}\n```\nOutput:\n```\n8\n```\nRun:\n```\necho 2 | python3 main.py\n```",
        f"```python\n{PROGRAM}\n```\n```python\n# prints 8\n```\n```cpp\nint main() {{ fputs(s, stdout); }}\n```",
    ],
)
def test_fences(reply):
    assert find_code(reply).strip() == PROGRAM


def test_the_reference_may_be_in_answer_but_tests_are_not_one():
    assert PROGRAM in Code.reference(episode("", answer=PROGRAM, **CASES).task)
    assert Code.reference(episode("", answer=FIRST).task) is None
    assert Code.reference(episode("", answer=json.dumps(CASES)).task) is None


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"test": FIRST + "def verify(): assert cube(2) == 8"}, "define verify without calling it"),
        ({"test": "print(cube(2))"}, "assert nothing"),
        ({"test": "@pytest.mark.skip\n" + FIRST}, "without calling"),
        ({"test": FIRST + "def test_file(tmp_path): assert cube(2)"}, "fixture tmp_path"),
        ({"answer": CUBE + "assert cube(2) == 8"}, "no tests"),
        ({"inputs": ["1"], "outputs": ["\n"]}, "does nothing"),
        ({**CASES, "interaction_format": "Ask."}, "interactive"),
        ({"tests": [{"input": "1", "output": "1", "testtype": "functional"}]}, "func_name"),
        ({"private_test_cases": packed(range(3))}, "other than one string"),
        ({"private_test_cases": packed("[]" * 99)[:-8]}, "cut short"),
    ],
)
def test_a_bad_row_is_explained_even_for_an_empty_reply(scores, row, message):
    with pytest.raises(rl.UserError, match=message):
        scores(row, "")


def test_decompression_is_bounded(scores, monkeypatch):
    monkeypatch.setattr(code_cases, "_MAX_UNPACKED_MB", 1)
    with pytest.raises(rl.UserError, match="more than 1 MB"):
        scores({"private_test_cases": packed(" " * 2**21)}, "")
