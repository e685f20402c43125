"""What a real run writes to `token_metrics/`."""

import shutil
from statistics import fmean, pstdev

import pytest

from rl.runs.folder import RunFolder
from tests.support.helpers import write
from tests.support.runs import episodes_of, rows, token_metrics_of, train_here

SYNCHRONOUS = ("rollout.max_staleness=0", "eval.tasks=0")

# The second call is not trained, and the third does not continue the first, so an episode has two paths.
REWRITING = """
import rl

class Rewriting(rl.Env):
    def tasks(self, split):
        return [rl.Task(f"t{n}", f"What is {n}?") for n in range(20 * (split == "train"))]

    async def run(self, task, policy):
        await policy.chat(task.messages)
        await policy.chat([{"role": "user", "content": "An aside"}], train=False)
        await policy.chat([{"role": "user", "content": "Once more"}])
"""


def recorded(run, step):
    """Each line, with its episode's."""
    episodes = {(e["env"], e["task"], e["epoch"], e["episode"]): e for e in episodes_of(run, step)}
    lines = token_metrics_of(run, step)
    return [(line, episodes[line["env"], line["task"], line["epoch"], line["episode"]]) for line in lines]


def sampled_logprobs(episode):
    return [value for call in episode["calls"] if call["train"] for value in call["logprobs"]]


def every(name, pairs):
    return [value for line, _ in pairs for value in line[name]]


def test_a_synchronous_run_records_its_episodes_own_figures_and_a_resume_rewinds_them(project):
    run, settings = project / "run", (*SYNCHRONOUS, "steps=2", "checkpoint={every: 1, keep: 2}")
    train_here(*settings, "learner.micro_batch_tokens=60")
    for row in rows(run, "metrics"):
        pairs = recorded(run, row["step"])
        assert [episode for _, episode in pairs] == [e for e in episodes_of(run, row["step"]) if e["advantage"]]
        for line, episode in pairs:
            assert line["logprobs"] == pytest.approx(sampled_logprobs(episode), abs=1e-3)
            assert line["advantages"] == pytest.approx([episode["advantage"]] * len(line["logprobs"]), abs=1e-4)
        assert len(every("entropy", pairs)) == row["trained_tokens"] > 0
        assert fmean(every("entropy", pairs)) == pytest.approx(row["entropy"], abs=1e-4)

    shutil.rmtree(run / "checkpoints/step-000002")
    RunFolder(run).update_info(status="stopped")
    train_here(*settings, "episodes.token_metrics=0")
    assert RunFolder(run).episode_step_numbers("token_metrics") == [1]
    assert RunFolder(run).episode_step_numbers("episodes") == [1, 2]
    assert (run / "discarded/001/token_metrics/step-000002.jsonl.gz").exists()


def test_recording_takes_whole_episodes_until_the_limit(project):
    train_here(*SYNCHRONOUS, "steps=1", "episodes={token_metrics: 20}", "algorithm.kl=0.1")
    pairs = recorded(project / "run", 1)
    assert [episode for _, episode in pairs] == episodes_of(project / "run", 1)[: len(pairs)]
    assert len(every("logprobs", pairs[:-1])) < 20 <= len(every("logprobs", pairs))


@pytest.mark.long
def test_only_groups_that_are_written_are_recorded(project):
    train_here(*SYNCHRONOUS, "steps=1", "episodes={max_groups: 1}", "algorithm.kl=0.1")
    assert len(recorded(project / "run", 1)) == len(episodes_of(project / "run", 1)) == 8


@pytest.mark.long
def test_an_episode_is_recorded_by_its_first_update_with_the_whitened_advantages_of_a_critic(project):
    """Each episode is over the budget, so its paths are run apart."""
    write(project / "rewriting.py", REWRITING)
    train_here(
        *SYNCHRONOUS,
        "steps=1",
        "envs={toy: null, again: {use: 'rewriting.py:Rewriting', graders: {digits: {use: 'my_graders.py:digits'}}}}",
        "algorithm={use: ppo, whiten: true, minibatches: 2, epochs: 2, group_size: 4, critic: {warmup: 0}}",
        "learner={micro_batch_tokens: 16, lr: 0.05}",
    )
    pairs = recorded(project / "run", 1)
    gaps = [
        max(abs(ours - theirs) for ours, theirs in zip(line["logprobs"], sampled_logprobs(episode), strict=True))
        for line, episode in pairs
    ]
    # Only the first minibatch of the first epoch meets the weights that sampled.
    assert len(gaps) == 8 and sum(gap < 1e-3 for gap in gaps) == 4
    advantages = every("advantages", pairs)
    assert (fmean(advantages), pstdev(advantages)) == pytest.approx((0, 1), abs=0.02)
