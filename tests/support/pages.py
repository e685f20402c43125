"""Made-up run folders, and a browser to look at their reports with."""

import random
import re
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from rl.cli import main
from rl.core.types import Call, Draw, Episode, Rollout, Score, Task
from rl.runs.folder import RunFolder
from rl.runs.storage.records import episode_record
from tests.support.runs import BIN, Started

STORED = Path(__file__).parents[1] / "compat" / "stored" / "format-1"


def record(env, task, index, text, reward, versions=(0,), ids=(5,), prompt="Question", error=None, **outcome):
    messages = [{"role": "user", "content": prompt}]
    call = Call(text, messages=messages, sampled_ids=list(ids), logprobs=[-1.0] * len(ids), versions=list(versions))
    rollout = Rollout(
        Episode(Task(task, messages, {"answer": f"Answer to {prompt}"}), [call]), scores={"right": Score(reward, error)}
    )
    return episode_record(Draw(env, task, 0), index, rollout, reward=reward, **outcome)


def made_run(path, steps, groups, words=5, seed=0, figures=lambda step: {}):
    """The stored run's recipe, with its figures and those of `figures`. Each step has `groups` groups of 8 replies."""
    source, run, chance = RunFolder(STORED), RunFolder(path), random.Random(seed)
    path.mkdir()
    run.update_info(**source.info())
    run.write_recipe(source.recipe() | {"steps": steps, "seed": seed})
    vocabulary = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(3000)]
    (like,) = source.rows("metrics")[-1:]
    for step in range(1, steps + 1):
        run.append(
            "metrics", [like | {"step": step, "elapsed_s": 10.0 * step, "loss": chance.random()} | figures(step)]
        )
        records = [
            record(
                "ab"[task % 2], f"{step}-{task}", n, " ".join(chance.choices(vocabulary, k=words)), n / 8, [step - 1]
            )
            for task in range(groups)
            for n in range(8)
        ]
        if records:
            run.write_episodes(step, records)
    return run


def add_evaluation(run, step, scores, tokens=8.0):
    """`scores` has each environment's list of task scores."""
    for env, values in scores.items():
        mean = sum(values) / len(values)
        row = {"step": step, "env": env, "score": mean, "n": len(values), "ci_low": mean - 0.1, "ci_high": mean + 0.1}
        run.append("evals", [row | {"samples": 1, "failed": 0, "mean_tokens": tokens, "elapsed_s": 10.0 * step}])
    records = [
        record(env, str(task), 0, f"At step {step}", value, prompt=f"Question {task}")
        for env in scores
        for task, value in enumerate(scores[env])
    ]
    run.write_episodes(step, records, "eval_episodes")


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@contextmanager
def served(*folders):
    """`rl report --serve` in a process of its own. Gives its address, and checks that Ctrl-C ends it quietly."""
    with tempfile.TemporaryDirectory() as home, Started([BIN / "rl", "report", *folders, "--serve"], home) as server:
        yield server.until(lambda: re.search(r"http://127\.0\.0\.1:\d+/", server.output))[0]
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0 and "Traceback" not in server.output, server.output


def written(*arguments):
    """`rl report`, for the first folder's file. Gives its address."""
    path = Path(arguments[0]).resolve() / "report.html"
    assert main(["report", *map(str, arguments), "--to", str(path)]) == 0
    return path.as_uri()


@contextmanager
def opened(browser, address, state="", width=1400, **options):
    """Fails if the page raises an error, opens a dialog or asks for anything but itself and its server."""
    with browser.new_page(viewport={"width": width, "height": 850}, **options) as page:
        faults = []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: _is_fault(message) and faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith((address, "blob:")) or faults.append(request))
        page.goto(f"{address}#{state}")
        assert not faults
        settle(page)
        yield page
        assert not faults


def _is_fault(message):
    return message.type == "error" and "status of 400" not in message.text  # The page shows such a refusal.


def settle(page):
    """Waits until all that the state asks for has been drawn."""
    page.wait_for_function("() => document.body.dataset.ready && !document.querySelector('[aria-busy]')")


def go(page, state):
    """As a link within the page would."""
    script = "state => new Promise(done => { addEventListener('hashchange', done); location.hash = state; })"
    page.evaluate(script, state)
    settle(page)


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("img", name=title, exact=True))


def point_of(chart, x, y):
    """Where these values lie in the window."""
    chart.scroll_into_view_if_needed()
    script = """(holder, [x, y]) => {
        const { plot } = holder, corner = plot.over.getBoundingClientRect();
        return [corner.left + plot.valToPos(x, "x"), corner.top + plot.valToPos(y, "y")];
    }"""
    return chart.locator(".plot").evaluate(script, [x, y])


def is_drawn(chart, x, y):
    """Whether the canvas has a coloured pixel at these values, or next to them. The grid is grey."""
    script = """(holder, [x, y]) => {
        const { plot } = holder, [left, top] = [plot.valToPos(x, "x", true), plot.valToPos(y, "y", true)];
        const { data } = plot.ctx.getImageData(left - 2, top - 2, 5, 5);
        return data.some((red, at) => at % 4 === 0 && data[at + 3] > 60 && Math.abs(red - data[at + 2]) > 60);
    }"""
    return chart.locator(".plot").evaluate(script, [x, y])
