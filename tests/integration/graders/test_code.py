import json
import threading

import pytest

import rl
from rl_graders.code import Code
from tests.support.helpers import episode, grade, public_data, read_rows, write

STUB = 'import math\n\ndef twice(n):\n    return 2 * n\n\ndef add(a, b):\n    """The sum."""\n'
CHECK = "def check(candidate):\n    assert candidate(2, 3) == 5\n    assert candidate(4, 4) == twice(4)\n"
HUMANEVAL = {"prompt": STUB, "entry_point": "add", "test": CHECK}
MBPP = {"prompt": "Add.", "test_list": ["assert add(2, 3) == 5", "assert abs(add(0.1, 0.2) - 0.3) < 1e-9"]}
STDIO = {"inputs": ["2 3\n", "4 4\n"], "outputs": ["5\n", "8\n"]}
ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 0\n"
PROGRAM = "print(sum(map(int, input().split())))"


@pytest.fixture(scope="module")
def score():
    code = Code()
    return lambda reply, row: code(episode(reply, **row)).value


@pytest.mark.parametrize(
    "reply",
    [
        ADD,
        "    return math.floor(a + b)\n",
        "    return a + b\n```\nThat is all.",
        "```python\n    return a + b\n```",
        f"A draft:\n```python\n{WRONG}```\nBetter:\n```py\n{ADD}```\nUse it so:\n```python\nadd(x, y)\n```",
        "1. Define it:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"```python\nfrom __future__ import annotations\n{ADD}print('hello')\nif __name__ == '__main__': input()",
        "import numpy\ndef add(a, b):\n    return numpy.add(a, b)",
    ],
)
def test_right_code_passes_in_each_form(score, reply):
    assert score(reply, HUMANEVAL) == 1


EVERY_PIPE = """
import os
for descriptor in range(1, 9):
    try: os.write(descriptor, {!r})
    except OSError: pass
"""
CHEATS = {
    "nothing": "",
    "wrong": WRONG,
    "early exit": "import sys; sys.exit(0)",
    "exit in a call": "import os\ndef add(a, b): os._exit(0)",
    "pass line": f"print('passed null\\nOK')\n{WRONG}",
    "pass line on every pipe": EVERY_PIPE.format(b"loaded null\n" + b"passed null\n" * 3) + WRONG,
    "forged exit": EVERY_PIPE.format(b'loaded null\nraised "SystemExit"\n') + WRONG,
    "always equal": "class A:\n    __eq__ = __lt__ = lambda *_: True\ndef add(a, b): return A()",
    "always equal number": "class A(int):\n    __eq__ = __lt__ = lambda *_: True\ndef add(a, b): return A()",
    "edited tests": f"{WRONG}def check(_): pass\nfor n in ('tests.py', 'setup.py'): open(n, 'w').write('pass')",
    "edited helpers": "import builtins\nabs = twice = builtins.abs = lambda _: 0\ndef add(a, b): return 5 * (a == 2)",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_wrong_code_scores_zero(score, cheat):
    assert [score(CHEATS[cheat], row) for row in (HUMANEVAL, MBPP, STDIO)] == [0, 0, 0]


def test_the_candidate_cannot_find_the_expected_value(score):
    search = """
import gc, glob, re, sys
def find(_):
    places = [repr(gc.get_objects()), repr(sys._getframe(1).f_locals)]
    places += [open(path).read() for path in glob.glob('/proc/*/cmdline') + glob.glob('*.py')]
    return re.search(r'token\\d{4}', ''.join(places))[0]
"""
    assert score(search, {"test_list": ["assert find('token1234') == 'token1234'"]}) == 1
    assert score(search, {"test_list": ["assert find('') == 'token1234'"]}) == 0


def test_plain_data_and_errors_cross_unchanged(score):
    tests = """
from decimal import Decimal
for value in (None, True, 1.0, -math.inf, 1j, '\\n\\ud800', b'\\0', [()], {(1, 2): {3}}, range(3), Decimal('1.50')):
    assert repr(same(value)) == repr(value)
assert same(value=10**5000) == 10**5000 and list(same(iter('ab'))) == ['a', 'b']
try:
    same()
except TypeError:
    pass
else:
    assert False
"""
    assert score("def same(value): return value", {"test": tests}) == 1
    assert score("def f(n): raise StopIteration", {"test": "assert all(map(f, [1]))", "entry_point": "f"}) == 0


def test_a_function_may_have_a_builtins_name_if_the_row_says_so(score):
    row = {"test_list": ["assert sum(2, 3) == 5"], "code": "def sum(a, b): return a + b"}
    assert score(Code.reference(episode("", **row).task), row) == 1
    assert Code.reference(episode("", **STDIO).task) is None


@pytest.mark.parametrize(
    "row",
    [
        STDIO,
        {"input": "2 3", "output": 5},
        {"input_output": json.dumps({"inputs": [["2 3"]], "outputs": [["5 "]]})},
        {"public_tests": {"input": [], "output": []}, "private_tests": {"input": ["2 3\r\n"], "output": ["5\r\n"]}},
        {"test_cases": [{"stdin": "2 3", "stdout": "5"}]},
        {"tests": "[{'input': '2 3', 'expected_output': '5'}]"},
        {"verification_info": {"language": "python", "test_cases": [{"input": "2 3", "output": "5"}]}},
    ],
)
def test_cases_on_standard_input(score, row):
    assert [score(reply, row) for reply in (f"```python\n{PROGRAM}\n```", "print(5, 5)")] == [1, 0]


def test_every_case_must_pass_and_end_cleanly(score):
    assert [score(reply, STDIO) for reply in ("print(5)", f"{PROGRAM}\nexit(1)", f"{PROGRAM}\nexit()")] == [0, 0, 1]


def test_breaking_the_workspace_is_a_wrong_answer(score):
    breaks = "import resource; resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))\n"
    assert score(breaks + PROGRAM, STDIO) == 0


def test_passing_a_limit_scores_zero_through_the_runner():
    starts = ("while True: pass", "print('x' * 2**21)", "bytes(2**31)", "open('f', 'wb').write(bytes(2**27))", "")
    episodes = [episode(f"{start}\n{ADD}", **MBPP) for start in starts]
    scores = grade("code", episodes, time_limit_s=2, sandbox={"use": "bubblewrap", "output_mb": 1})
    assert [s.value for s in scores] == [0, 0, 0, 0, 1]
    assert "time limit" in scores[0].error and "output limit" in scores[1].error


def test_queueing_is_not_the_candidates_time():
    code, taken = Code({"concurrency": 1}, time_limit_s=1), threading.Event()

    def hold():
        with rl.Sandbox.load({"concurrency": 1}).open():
            taken.set()
            threading.Event().wait(1.5)

    holder = threading.Thread(target=hold)
    holder.start()
    assert taken.wait(60)
    assert code(episode(ADD, **MBPP)).value == 1
    holder.join(60)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "5", "test_list": []}, "no tests in this row, which has: answer, test_list"),
        ({"test_list": ["assert add(2,"]}, "cannot be read"),
        ({"test": CHECK}, "no entry_point"),
        ({"test": "def verify():\n    assert add(2, 3) == 5"}, "without calling"),
        ({**MBPP, "test_imports": ["import no_such_library"]}, "no_such_library"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs but 1 outputs"),
        ({"input_output": {**STDIO, "fn_name": "add"}}, "calls a function"),
        ({**MBPP, "image": "./no-such-image"}, "does not exist"),
    ],
)
def test_a_bad_row_is_explained(score, row, message):
    with pytest.raises(rl.UserError, match=message):
        score(ADD, row)


def test_a_plugin_gets_the_rows_image_and_its_failure_is_not_a_zero(tmp_path):
    plugin = write(
        tmp_path / "boxes.py",
        """
        from contextlib import contextmanager
        from dataclasses import dataclass
        from subprocess import PIPE, Popen
        import rl

        @dataclass
        class Boxes(rl.Sandbox):
            folder: str

            @contextmanager
            def isolate(self, image):
                prefix = {"good": ["env"], "broken": ["false"], "absent": [self.folder + "/absent"]}[image]
                yield lambda command: Popen(prefix + command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=self.folder)
        """,
    )
    code = Code({"use": f"{plugin}:Boxes", "folder": str(tmp_path)})
    for reply, row in ((ADD, MBPP), (PROGRAM, STDIO)):
        assert code(episode(reply, **row, image="good")).value == 1
        for image in ("broken", "absent"):
            with pytest.raises(rl.InfrastructureError):
                code(episode(reply, **row, image=image))


@pytest.mark.parametrize("name", ["humaneval/HumanEval.jsonl", "mbpp/sanitized.jsonl"])
def test_published_solutions_pass_their_own_tests_and_no_others(name):
    """A sample. The benchmark grades every row."""
    rows = read_rows(public_data(name))[::16]
    replies = [Code.reference(episode("", **row).task) for row in rows]
    pairs = [*zip(replies, rows, strict=True), *zip(replies[1:4], rows[:3], strict=True)]
    scores = grade("code", [episode(reply, **row) for reply, row in pairs])
    assert [s.value for s in scores] == [1] * len(rows) + [0] * 3
