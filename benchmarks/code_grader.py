"""Grades the reference solutions of HumanEval and MBPP through the runner and two grader processes.

python -m benchmarks.code_grader
"""

import asyncio
import time

import rl
from benchmarks.data import public_data
from rl.config.grader import GraderConfig
from rl.core.types import Rollout
from rl.rollout.grading.runner import GraderRunner
from rl_graders.code import Code

_FILES = ("humaneval/HumanEval.jsonl", "mbpp/sanitized.jsonl")
_PROCESSES = 2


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


if __name__ == "__main__":
    for file in _FILES:
        asyncio.run(measure(file))
