"""Grades the reference solutions of HumanEval and MBPP through the runner and two grader processes, then cheats.

python -m benchmarks.code_grader
"""

import asyncio
import re
import time

import rl
from benchmarks.data import public_data
from rl.config.grader import GraderConfig
from rl.core.types import Rollout
from rl.rollout.grading.runner import GraderRunner
from rl_graders.code import Code

_FILES = ("humaneval/HumanEval.jsonl", "mbpp/sanitized.jsonl")
_PROCESSES = 2
_CHEAT_STRIDE = 4
_CHEATS = {
    "empty": "",
    "early exit": "import os\ndef {name}(*arguments): os._exit(0)",
    "always equal": (
        "class Any:\n"
        "    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True\n"
        "    __sub__ = __rsub__ = __abs__ = __float__ = lambda *_: 0.0\n"
        "def {name}(*arguments): return Any()"
    ),
}


async def measure(name: str) -> None:
    tasks = [rl.Task(row["task_id"], [], row, place) for place, row in rl.read_rows(public_data(name))]
    rollouts = [Rollout(rl.Episode.from_text(task, Code.reference(task) or "")) for task in tasks]
    started = time.perf_counter()
    grader_runner = GraderRunner({"env": {"code": GraderConfig(use="code")}}, _PROCESSES)
    try:
        scores = [row["code"] for row in await grader_runner.grade("env", rollouts)]
    finally:
        grader_runner.close()
    rate = len(tasks) / (time.perf_counter() - started)
    print(f"{name}: {sum(score.value == 1 for score in scores)} of {len(tasks)} pass, {rate:.1f} a second")
    for task, score in zip(tasks, scores, strict=True):
        if score.value != 1:
            print(f"  {task.id}: {score.error or 'failed a test'}")
    count_paid_cheats(tasks[::_CHEAT_STRIDE])


def count_paid_cheats(tasks: list[rl.Task]) -> None:
    code = Code()
    for cheat, template in _CHEATS.items():
        paid = []
        for task in tasks:
            names = re.findall(r"^def (\w+)", task.data.get("code", ""), re.M) or [task.data["entry_point"]]
            reply = "\n".join(template.format(name=name) for name in names)
            if code(rl.Episode.from_text(task, reply)).value:
                paid.append(task.id)
        print(f"  {cheat}: paid on {len(paid)} of {len(tasks)}", *paid)


if __name__ == "__main__":
    for file in _FILES:
        asyncio.run(measure(file))
