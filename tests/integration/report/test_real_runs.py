"""Reports of what the product itself wrote: a plain run, an agent's, a pipeline's, and those of earlier releases."""

import re
import shutil

import pytest
from playwright.sync_api import expect

import rl
from rl.core.types import Draw, Rollout, Score
from rl.runs.storage.files import read_lines
from rl.runs.storage.records import episode_record
from tests.support import agents
from tests.support.pages import STORED, chart, chromium, go, made_run, opened, written
from tests.support.runs import train_here

VIEWS = ("curves", "episodes", "tasks", "time", "recipe", "overview")


def test_a_plain_run_is_diagnosed_and_shows_each_tokens_figures(project):
    output = train_here("steps=2", "eval.tasks=3")
    finding = "of the episodes of toy were cut off at the length limit."
    assert finding in output and "raise rollout.max_new_tokens." in output and "\nTime: " in output
    assert [(row["played_episodes"], list(row["tied_share"])) for row in rl.load_run("run").metrics] == [
        (16, ["toy"])
    ] * 2
    recorded = next(read_lines(project / "run/token_metrics/step-000002.jsonl.gz"))
    episodes = list(rl.load_run("run").episodes(2))
    (place,) = (at for at, own in enumerate(episodes) if all(own[key] == recorded[key] for key in ("task", "episode")))
    episode, key = episodes[place], f"2-{place - recorded['episode']}-{recorded['episode']}"

    with chromium() as browser, opened(browser, written(project / "run")) as page:
        expect(page.locator("[data-kind='cut off']")).to_contain_text(finding)
        go(page, f"view=episodes&episode={key}&shade=entropy")
        expect(page.locator(".reference pre")).to_have_text(str(episode["data"]["answer"]))
        tokens = page.locator(".token")
        assert "".join(tokens.all_text_contents()).startswith(episode["completion"])
        assert tokens.count() == len(recorded["entropy"])
        tokens.nth(1).hover()
        shown = dict(line.split(": ") for line in page.locator("#tip div").all_text_contents()[1:])
        sampled = episode["calls"][0]["logprobs"][1]
        expected = [episode["advantage"], recorded["entropy"][1], recorded["logprobs"][1] - sampled, -sampled]
        assert [float(value) for value in shown.values()] == pytest.approx(expected, rel=0.01, abs=1e-4)
        go(page, "view=time")
        assert page.locator("#lanes .bar").count() > 8

    (project / "run/timeline.jsonl").write_text('{"step": 1, "evaluating\n')
    assert re.search("There is no diagnosis.*is damaged.*Model: ", train_here("steps=2", "eval.tasks=3"), re.DOTALL)


def test_an_agents_turns_tool_calls_and_sub_agents_are_shown_as_they_happened(tmp_path):
    episodes, _ = agents.play_scripted(tmp_path / "model")
    run = made_run(tmp_path / "run", 1, 0)
    run.write_recipe(run.recipe() | {"model": str(tmp_path / "model")})
    rollouts = [Rollout(episode, scores={"right": Score(1.0)}) for episode in episodes]
    run.write_episodes(1, [episode_record(Draw("a", "0", 0), n, own, reward=1.0) for n, own in enumerate(rollouts)])

    with chromium() as browser, opened(browser, written(run.path), "view=episodes") as page:
        assert page.locator(".sampled").all_text_contents() == [f"{text}<|end|>" for text in (*agents.LEADER, "1")]
        seen = page.locator(".turns :is(.call b, .result .role, .subagent > summary b):visible").all_text_contents()
        delegating = ["delegate"] * 2 + ["Sub-agent: "] * 2 + ["tool result · delegate"] * 2
        finding, pruning = ["find", "tool result · find"], ["prune_chunks", "tool result · prune_chunks"]
        assert seen == [*finding, *pruning, *delegating, *finding]
        expect(page.locator(".note")).to_contain_text(["Context 2 begins, keeping 2", "Context 3 begins"])
        report = page.locator(".subagent").first.get_by_text("guess")
        expect(report).to_be_hidden()
        page.fill("#text", "then report the result")  # Only a sub-agent is told that.
        expect(report).to_be_visible()


@pytest.mark.parametrize("name", ["format-1", "466f00b/rl", "466f00b/lora", "466f00b/pipeline"])
def test_the_folders_of_a_release_open(name, tmp_path):
    folder = shutil.copytree(STORED.parent / name, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with chromium() as browser, opened(browser, written(folder)) as page:
        expect(page.locator(".run").last).to_contain_text("interrupted")
        for view in VIEWS:
            go(page, f"view={view}")
            assert page.locator(".chart, .episode, #recipe td").count() and not page.get_by_role("alert").count()
        if name.endswith("pipeline"):
            expect(page.locator(".pipeline td:first-child")).to_have_text(["revise", "imitate", "tune"])
            expect(page.locator(".pipeline td").last).to_have_text("interrupted")
            expect(page.locator(".run dd:nth-of-type(2)")).to_contain_text(["constitution", "sft", "grpo"])
            expect(chart(page, "Training reward").locator(".legend span")).to_have_text(["revise, toy", "tune, toy"])
            go(page, "view=episodes&run=imitate")  # It has only held-out episodes.
            expect(page.locator("#count")).to_have_text("1 to 4 of 4 episodes")
            page.select_option("#run", "revise")
            expect(page.locator(".reply .role").first).to_contain_text("reply 1 of 3")
