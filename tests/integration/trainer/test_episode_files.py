"""Which episodes a run writes, in which format, and what its checkpoints keep of those that have not trained yet."""

import pytest

import rl
from rl.orchestrator import episode_store
from rl.runs.folder import RunFolder
from tests.support.helpers import write
from tests.support.runs import assert_accounted, episodes_of, rows, train_here

TALKER = """
import rl

class Talker(rl.Env):
    def tasks(self, split):
        return [rl.Task(str(n), f"What is {n}?", {"n": n}) for n in range(20)] if split == "train" else []

    async def run(self, task, policy):
        messages = list(task.messages)
        for _ in range(3):
            messages += [(await policy.chat(messages, max_new_tokens=3)).message, {"role": "user", "content": "More"}]

def uneven(episode):
    return sum(episode.calls[-1].sampled_ids) / 1000 * (episode.task.data["n"] % 3 > 0)
"""
TALKS = "envs={toy: null, talk: {use: 'talker.py:Talker', graders: {uneven: 'talker.py:uneven'}}}"


def test_a_compact_run_keeps_only_the_groups_that_it_is_asked_to(project):
    write(project / "talker.py", TALKER)
    settings = "episodes={format: compact, keep: trained, max_groups: 2}"
    train_here(TALKS, settings, "steps=2", "algorithm={use: dapo, group_size: 2, groups_per_step: 3}")
    run = rl.load_run("run")
    trained = [(line["step"], line["task"]) for line in rows(run.path, "ledger") if line["outcome"] == "trained"]
    assert [(e["step"], e["task"]) for e in run.episodes()][::2] == trained[:2] + trained[3:5]
    assert sum(row["dropped_groups"] for row in run.metrics) and not (run.path / ".scratch").exists()

    stored, (first, second, _) = episodes_of(run.path, 1)[0]["calls"], next(run.episodes())["calls"]
    assert "context_ids" not in stored[1] and len(stored[1]["new_messages"]) == 2
    earlier = first["context_ids"] + first["sampled_ids"]
    assert second["context_ids"][: len(earlier)] == earlier and len(second["context_ids"]) == second["context_tokens"]


@pytest.mark.long
def test_groups_that_wait_at_a_checkpoint_are_trained_or_written_after_it_without_being_played_again(
    project, monkeypatch
):
    write(project / "talker.py", TALKER)
    settings = TALKS, "algorithm={use: dapo, group_size: 2}", "steps=6", "checkpoint={every: 1, keep: 9}"
    monkeypatch.setattr(episode_store, "_HINT_TOKENS", 0)
    monkeypatch.setattr(episode_store, "_HINT_RATIO", 2)
    assert train_here(*settings, "rollout.max_staleness=3").count("episodes.format=compact") == 1
    run, folder = rl.load_run("run"), RunFolder(project / "run")
    before = {(e["task"], e["epoch"], e["episode"]): e for e in run.episodes()}
    checkpoint = max(folder.checkpoints.all(), key=lambda saved: len(saved.state()["source"]["groups"]))
    waiting = {tuple(group["draw"][1:]) for group in checkpoint.state()["source"]["groups"]}
    assert waiting
    for later in (saved for saved in folder.checkpoints.all() if saved.step > checkpoint.step):
        folder.checkpoints.remove(later)
    folder.update_info(status="running")

    assert f"Resuming from step {checkpoint.step}" in train_here(*settings, "rollout.max_staleness=3")
    assert_accounted(run.path, 6)
    after = {(e["task"], e["epoch"], e["episode"]): e for e in run.episodes()}
    for key in ((*draw, index) for draw in waiting for index in range(2)):
        assert (after[key]["calls"], after[key]["scores"]) == (before[key]["calls"], before[key]["scores"])
    assert any(episode["dropped"] and episode["calls"] for episode in after.values())
