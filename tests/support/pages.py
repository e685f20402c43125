"""Made-up run folders, and a browser to look at their reports with."""

import random
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from rl.core.types import Call, Draw, Episode, Rollout, Score, Task
from rl.runs.folder import RunFolder
from rl.runs.storage.records import episode_record

STORED = Path(__file__).parents[1] / "compat" / "stored" / "format-1"


def record(env, task, index, text, reward, versions=(0,), ids=(5,), prompt="Question", error=None, **outcome):
    messages = [{"role": "user", "content": prompt}]
    call = Call(text, messages=messages, sampled_ids=list(ids), logprobs=[-1.0] * len(ids), versions=list(versions))
    rollout = Rollout(Episode(Task(task, messages, {"asked": prompt}), [call]), scores={"right": Score(reward, error)})
    return episode_record(Draw(env, task, 0), index, rollout, reward=reward, **outcome)


def made_run(path, steps, groups, words=5, seed=0):
    """The stored run's recipe and figures, with `groups` groups of 8 replies of random words in each step."""
    source, run, chance = RunFolder(STORED), RunFolder(path), random.Random(seed)
    path.mkdir()
    run.update_info(**source.info())
    run.write_recipe(source.recipe() | {"steps": steps, "seed": seed})
    vocabulary = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(3000)]
    (like,) = source.rows("metrics")[-1:]
    for step in range(1, steps + 1):
        run.append("metrics", [like | {"step": step, "elapsed_s": 10.0 * step, "loss": chance.random()}])
        records = [
            record(
                "ab"[task % 2], f"{step}-{task}", n, " ".join(chance.choices(vocabulary, k=words)), n / 8, [step - 1]
            )
            for task in range(groups)
            for n in range(8)
        ]
        run.write_episodes(step, records)
    return run


def add_evaluation(run, step, scores, tokens=8.0):
    """`scores` has each environment's list of task scores."""
    for env, values in scores.items():
        mean = sum(values) / len(values)
        row = {"step": step, "env": env, "score": mean, "n": len(values), "ci_low": mean - 0.1, "ci_high": mean + 0.1}
        run.append("evals", [row | {"samples": 1, "failed": 0, "mean_tokens": tokens, "elapsed_s": 10.0 * step}])
    records = [record(env, str(task), 0, "", value) for env in scores for task, value in enumerate(scores[env])]
    run.write_episodes(step, records, "eval_episodes")


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@contextmanager
def opened(browser, path, **options):
    """Fails if the page raises an error, opens a dialog or asks for anything but itself."""
    with browser.new_page(**options) as page:
        faults = []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith((path.as_uri(), "blob:")) or faults.append(request))
        page.goto(path.as_uri())
        assert not faults
        page.wait_for_selector("body[data-ready]")
        yield page
        assert not faults
