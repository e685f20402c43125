"""Validates Harbor tasks without a model: the reference solution must score 1, and doing nothing 0.

python -m rl_envs.harbor_check tasks/ --sandbox '{use: docker, network: true}'
"""

import argparse
import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

import rl

from .harbor import Harbor


async def check_task(env: Harbor, task: rl.Task) -> tuple[bool, str]:
    """Whether it is fit to train on, and what to print of it."""
    try:
        solved, idle = await env.play_solution(task), await env.play_nothing(task)
    except (rl.UserError, rl.InfrastructureError) as error:
        return False, _report(f"{task.id}: it cannot be played", str(error))
    scores = f"{task.id}: solution {'absent' if solved is None else f'{solved.reward:g}'}, nothing {idle.reward:g}"
    if solved and solved.reward < 1:
        return False, _report(scores, solved.problem, solved.test_output)
    if idle.reward > 0:
        return False, _report(scores, "Its tests give a reward for doing nothing.")
    if idle.problem and not solved:  # Nothing shows that these tests ever give a reward.
        return False, _report(scores, idle.problem, idle.test_output)
    return True, f"ok      {scores}"


def _report(heading: str, *details: str) -> str:
    return "\n        ".join([f"FAILED  {heading}", *(line for text in details for line in text.splitlines())])


async def _check_all(env: Harbor, jobs: int) -> bool:
    tasks, turns = list(env.tasks("train")), asyncio.Semaphore(jobs)
    if not tasks:
        raise rl.UserError("Every task was left out.\nChange --exclude, or correct what is reported above.")

    async def check(task: rl.Task) -> tuple[bool, str]:
        async with turns:
            return await check_task(env, task)

    passed = 0
    for checking in [asyncio.create_task(check(task)) for task in tasks]:
        is_fit, report = await checking
        passed += is_fit
        print(report, flush=True)
    print(f"{passed} of {len(tasks)} tasks passed.")
    return passed == len(tasks)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m rl_envs.harbor_check", description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("train", metavar="FOLDER", nargs="?", type=Path, help="one task or many; else the shipped ones")
    parser.add_argument("--sandbox", default="bubblewrap", help="a name, or a mapping in YAML")
    for flag, metavar, meaning in (
        ("--exclude", "PATTERN", "tasks to leave out"),
        ("--keep-running", "PATTERN", "tasks whose processes last until the tests end"),
        ("--pass-env", "NAME", "a variable that task.toml may read"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{meaning}; may be repeated")
    parser.add_argument("--skip-unsupported", action="store_true", help="leave out tasks that cannot be played here")
    parser.add_argument("--reward-key", default="reward", help="the name in reward.json that counts")
    parser.add_argument("--timeout-multiplier", type=float, default=1.0, help="scales each task's timeouts")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="tasks at once")
    options = vars(parser.parse_args(arguments))
    jobs = options.pop("jobs")
    if jobs < 1 or not options["timeout_multiplier"] > 0:
        parser.error("--jobs and --timeout-multiplier must be above 0")
    try:
        sandbox = yaml.safe_load(options.pop("sandbox"))
    except yaml.YAMLError:
        sandbox = None
    if not isinstance(sandbox, str | dict):
        parser.error("--sandbox takes a name, or a mapping such as '{use: docker, network: true}'")
    try:
        return 0 if asyncio.run(_check_all(Harbor(sandbox=sandbox, **options), jobs)) else 1
    except rl.UserError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    sys.exit(main())
