"""How long reports take in Chromium: a served run of a million episodes, one file, and long agent episodes.

python -m benchmarks.report [FOLDER]     # The made-up runs take minutes to write. A folder keeps them for next time.
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import rounds, spread
from rl.core.types import Call, Episode, Rollout, Task
from rl.models.files import ModelFiles
from rl.runs.folder import RunFolder
from rl.runs.storage.episodes import write_episodes
from tests.support.pages import chart, chromium, go, is_drawn, made_run, opened, served, settle, written

STEPS, GROUPS, SPIKE = 5000, 25, 3217
AGENT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT_EPISODES, AGENT_TURNS, TURN_TOKENS = 64, 32, 1000


@contextmanager
def timed(what: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    print(f"  {what}: {time.monotonic() - began:.1f} s")


def large_run(path: Path) -> None:
    run = made_run(path, STEPS, GROUPS, words=50, figures=lambda step: {"grad_norm": 100 if step == SPIKE else 1})
    for step in range(1, STEPS + 1):
        spans = [["sampling", "a", 10.0 * step - 9 + n / 20, 10.0 * step - 4 + n / 20] for n in range(64)]
        run.append("timeline", [{"step": step, "spans": spans}])


def agent_run(path: Path) -> None:
    """One step, in which each episode alternates replies and tool results up to 64,000 tokens."""
    run, tokenizer, chance = made_run(path, 1, 0), ModelFiles(AGENT_MODEL).tokenizer(), random.Random(0)
    run.write_recipe(run.recipe() | {"model": AGENT_MODEL})

    def episode(number: int) -> tuple[dict[str, Any], Rollout]:
        messages, context, calls = [{"role": "user", "content": "Begin"}], [1], []
        for _ in range(AGENT_TURNS):
            reply, result = (chance.choices(range(300, 30_000), k=TURN_TOKENS) for _ in range(2))
            figures: dict[str, Any] = {"logprobs": [-chance.random() for _ in reply], "versions": [0] * TURN_TOKENS}
            text = tokenizer.decode(reply, clean_up_tokenization_spaces=False)
            calls.append(Call(text, messages=messages, context_ids=context, sampled_ids=reply, **figures))
            messages = [*messages, calls[-1].message, {"role": "tool", "content": tokenizer.decode(result)}]
            context = [*context, *reply, *result]
        head = {"env": "a", "task": str(number // 8), "epoch": 0, "episode": number % 8, "reward": 1.0, "scores": {}}
        return head, Rollout(Episode(Task("", []), calls))

    run.episodes_path(1).parent.mkdir(exist_ok=True)
    with run.episodes_path(1).open("wb") as file:
        write_episodes(file, map(episode, range(AGENT_EPISODES)), compact=True)


def time_served(browser: Any, path: Path) -> None:
    print(f"Served, {STEPS:,} steps and {STEPS * GROUPS * 8:,} episodes")
    starting, opening = [], []
    for _ in rounds():
        began = time.monotonic()
        with served(path) as address:
            listening = time.monotonic()
            with opened(browser, address, "view=curves") as page:
                starting.append(listening - began)
                opening.append(time.monotonic() - listening)
                assert is_drawn(chart(page, "Gradient norm"), SPIKE, 99), "The spike is not drawn"
    print(f"  the command starts in {spread(starting)} s, and all its curves then open in {spread(opening)} s")
    with served(path) as address, opened(browser, address) as page:
        page.set_default_timeout(600_000)
        states = {
            "the newest episodes": "view=episodes",
            "those of the spike": f"view=episodes&stepFrom={SPIKE}&stepTo={SPIKE}",
            "the timeline": "view=time",
            "a search through every step that finds nothing": "view=episodes&text=xyzzy",
            "every episode, by score": "view=episodes&order=lowest",
        }
        for what, state in states.items():
            with timed(what):
                go(page, state)


def time_file(browser: Any, path: Path) -> None:
    print("One file, of 100,000 episodes of 200 words")
    with timed("written"):
        address = written(path)
    times = []
    for _ in rounds():
        began = time.monotonic()
        with opened(browser, address):
            times.append(time.monotonic() - began)
    print(f"  opens in {spread(times)} s")


def time_agents(browser: Any, path: Path) -> None:
    print(f"A step of {AGENT_EPISODES} agent episodes of {2 * AGENT_TURNS * TURN_TOKENS:,} tokens")
    with served(path) as address, opened(browser, address) as page:
        page.set_default_timeout(600_000)
        with timed("served: the list and a group, with loading the tokenizer"):
            go(page, "view=episodes")
        with timed("another group"):
            page.locator("#matches tbody tr").last.click()
            settle(page)
        with timed("shaded by token"):
            page.select_option("#shade", "surprise")
            settle(page)
    with timed("as a file of at most 5 MB"):
        written(path, "--max-mb", 5)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
        folder.mkdir(exist_ok=True)
        cases = {
            "large": (large_run, time_served),
            "medium": (lambda path: made_run(path, steps=500, groups=25, words=200), time_file),
            "agents": (agent_run, time_agents),
        }
        for name, (make, measure) in cases.items():
            if not RunFolder(folder / name).info():
                make(folder / name)
            measure(browser, folder / name)


if __name__ == "__main__":
    main()
