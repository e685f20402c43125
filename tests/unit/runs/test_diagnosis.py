"""Each finding appears for its cause and not without it, and names keys that exist."""

import re

import pytest

from rl.config.stored import with_defaults
from rl.core.groups import ending
from rl.runs.analysis.diagnosis import diagnose
from rl.runs.folder import RunFolder
from tests.support.pages import STORED

RECIPE = with_defaults(RunFolder(STORED).recipe())
SOUND = RunFolder(STORED).rows("metrics")[-1] | {
    "envs": {"toy": {"truncated": 0.1}},
    "tied_groups": 1,
    "grader_errors": 0,
}
SOUND |= {"step_s": 10.0, "wait_s": 1.0, "train_s": 8.0, "engine_idle_s": 1.0, "groups_running": 4}


@pytest.fixture
def findings(tmp_path_factory):
    def of(changes, since=11, until=20, evals=(), between_s=0, spans=(), recipe=RECIPE, device="cuda"):
        run = RunFolder(tmp_path_factory.mktemp("run"))
        run.update_info(device=device)
        run.write_recipe(recipe)
        run.append("evals", [row | {"elapsed_s": 0} for row in evals])
        text = "The grader exact of toy failed: KeyError. The episode is left out."
        run.append("events", [{"step": 0, "kind": "failure", "text": text}])
        run.append("timeline", [{"step": 2, "spans": spans}])
        metrics = [SOUND | {"step": step, "elapsed_s": (10.0 + between_s) * step} for step in range(1, 21)]
        found = diagnose(run, [row | changes if since <= row["step"] <= until else row for row in metrics])
        for section, key in re.findall(r"(?<![\w.])(?!envs)([a-z]+)\.(\w+)", " ".join(own.remedy for own in found)):
            assert key in RECIPE[section]
        return {finding.kind: f"{finding.text} {finding.remedy}" for finding in found}

    return of


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"tied_groups": 2, "reward": 0.0}, "tied", "In steps 11 to 20, all groups were tied.*easier tasks"),
        ({"tied_share": {"a": 0.1, "b": 0.9}}, "tied", "90% of the groups of b were tied"),
        ({"tied_groups": 2, "reward": 1.0}, "tied", "harder ones"),
        ({"envs": {"toy": {"truncated": 0.6}}}, "cut off", "60% of the episodes of toy.*rollout.max_new_tokens"),
        ({"envs": {"toy": {"endings": {"context": 0.5}}}}, "cut off", "rollout.max_seq_len"),
        ({"envs": {"toy": {"endings": {"turns": 0.5}}}}, "cut off", "envs.toy.max_turns"),
        ({"sampled_entropy": 0.5}, "entropy", "from 6 to 0.5 nats.*learner.lr"),
        ({"tool_calls": 10, "tool_errors": 9}, "tools", "90% of the tool calls"),
    ],
)
def test_a_problem_is_found_while_it_lasts(findings, changes, kind, words):
    found = findings(changes)
    assert list(found) == [kind, "time"] and re.search(words, found[kind])
    assert list(findings(changes, since=4, until=10)) == ["time"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"grader_errors": 4}, "a grader failed on 25% of the episodes. The grader exact of toy failed: KeyError. Try"),
        ({"grader_errors": 4, "played_episodes": 40}, "failed on 10%"),
        ({"grader_errors": 4, "dropped_groups": 3}, "failed on 10%"),
        ({"env_errors": 16, "failed_episodes": 16}, "the environment failed in 50% of the episodes. To stop"),
    ],
)
def test_failures_are_a_share_of_all_that_was_played_and_are_found_after_they_end(findings, changes, words):
    found, _ = findings(changes, since=1, until=10).values()
    assert found.startswith("In steps 1 to 10") and words in found


def test_a_smaller_fall_of_entropy_counts_only_once_most_groups_tie(findings):
    assert "entropy" not in findings({"sampled_entropy": 1.0})
    assert "entropy" in findings({"sampled_entropy": 1.0, "tied_share": {"toy": 0.6}})


def test_a_harness_that_runs_out_of_calls_met_the_limit_on_turns():
    assert [ending(None, False, False, {"ended": word}) for word in ("calls", "answer")] == ["turns", "stop"]


def test_ties_are_no_problem_for_a_critic_or_a_stage_that_only_samples(findings):
    with_critic = RECIPE | {"algorithm": RECIPE["algorithm"] | {"critic": {"clip": 0.2}}}
    sampling = RECIPE | {"stages": {"data": {"use": "rejection_sampling"}}}
    assert not any("tied" in findings({"tied_groups": 2}, recipe=recipe) for recipe in (with_critic, sampling))


def test_a_spike_and_a_clear_fall_of_the_held_out_score_are_found(findings):
    assert "At step 7 the gradient norm was 100" in findings({"grad_norm": 100}, since=7, until=7)["spike"]
    assert "spike" not in findings({"grad_norm": 1e-3, "tied_groups": 2}, since=2)
    for last, has_fallen in ((0.3, True), (0.5, False)):
        scores = enumerate((0.2, 0.6, last))
        evals = [{"env": "a", "step": n, "score": s, "ci_low": s - 0.1, "ci_high": s + 0.1} for n, s in scores]
        assert ("fell from 0.6 at step 1" in findings({}, evals=evals).get("held-out", "")) == has_fallen


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({}, {}, "^Time: 80% training, 10% waiting for batches, 10% publishing.*in balance"),
        ({"wait_s": 7.0, "train_s": 2.0}, {}, "70% waiting for batches.*add rollout.engines"),
        ({"wait_s": 7.0, "train_s": 2.0}, {"device": "cpu"}, "GPUs of their own"),
        ({"wait_s": 7.0}, {"spans": [["sampling", "", 0, 1], ["grading", "", 1, 10]]}, "90%.*grading.processes"),
        ({"engine_idle_s": 7.0}, {}, "add learner.ranks"),
        ({"train_s": 3.0}, {}, "60% publishing weights and writing episodes.*episodes.format"),
        ({}, {"between_s": 10}, "between steps.*checkpoint.every"),
        ({}, {"spans": [["evaluating", "", 20, 100], ["saving", "", 0, 9]]}, "ran during 40% of it.*eval.tasks"),
    ],
)
def test_the_time_is_accounted_for_with_the_key_to_change(findings, changes, options, words):
    assert re.search(words, findings(changes, since=1, **options)["time"])
