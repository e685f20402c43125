"""The examples of docs/research.md, each in a whole run that is interrupted and resumed."""

import json
import re
import shutil

import pytest

import rl
from rl.core.plugins import registered
from rl.methods.common.hook_checks import try_algorithm
from rl.runs.storage.episodes import read_episodes
from rl.workflows.loading import load_recipe
from tests.support.helpers import ROOT, write
from tests.support.runs import episodes_of, events, rows, train_here

EXACT = ("deterministic=true", "steps=6", "checkpoint={every: 3, keep: 9}", "eval.tasks=0")
TIMES = re.compile(r".*_s|version|weight_bytes")


@pytest.fixture
def examples(project):
    page = (ROOT / "docs/research.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", page, re.DOTALL):
        write(project / name, text)
    return project


def as_in_the_docs(file):
    """The overrides of the page's command for this file."""
    (line,) = re.findall(rf"rl train quickstart (.*{file}.*)", (ROOT / "docs/research.md").read_text())
    return line.replace("envs.arithmetic", "envs.toy").split()


def killed_after(project, step):
    """Leaves the finished run as a kill would have, some time after this step's checkpoint."""
    run = project / "run"
    shutil.rmtree(run / "model")
    for checkpoint in (run / "checkpoints").glob("step-*"):
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)
    write(run / "run.json", json.dumps(json.loads((run / "run.json").read_text()) | {"status": "running"}))


def whole_and_resumed(project, *overrides):
    """The metrics of a run, after checking that resuming it from its middle gives the very same."""

    def figures():
        metrics = [{k: v for k, v in row.items() if not TIMES.fullmatch(k)} for row in rows(project / "run", "metrics")]
        return metrics, rows(project / "run", "ledger")

    train_here(*EXACT, *overrides)
    whole = figures()
    killed_after(project, 3)
    output = train_here(*EXACT, *overrides)
    assert "Resuming from step 3" in output and "changed" not in output
    assert figures() == whole
    return whole[0]


def test_a_loss_reads_entropy_and_the_reference_and_logs_metrics(examples):
    metrics = whole_and_resumed(examples, *as_in_the_docs("forks.py"))
    assert all(row["loss_metrics"]["forks"] == 1 for row in metrics)  # A random model is unsure everywhere.
    distances = [row["loss_metrics"]["distance"] for row in metrics]
    assert distances[0] < 1e-9 and min(distances[1:]) > 1e-4


def test_an_advantage_credits_each_token_and_hands_a_field_to_the_loss(examples):
    metrics = whole_and_resumed(examples, *as_in_the_docs("by_grader.py"), "algorithm.groups_per_step=1")
    for row in (row for row in metrics if row["updates"]):
        played = episodes_of(examples / "run", row["step"])
        lengths = [len(episode["calls"][0]["sampled_ids"]) for episode in played]
        weights = [0.5 if episode["calls"][0]["finish_reason"] == "length" else 1 for episode in played]
        expected = sum(n * weight for n, weight in zip(lengths, weights, strict=True)) / sum(lengths)
        assert row["loss_metrics"]["weight"] == pytest.approx(expected)
    assert any(row["updates"] for row in metrics)


def test_a_curriculum_picks_by_past_rewards_and_keeps_them_across_a_resume(examples):
    whole_and_resumed(examples, *as_in_the_docs("halfway.py"), "envs.toy.curriculum.candidates=200")
    ledger = rows(examples / "run", "ledger")
    # Rewards are far below a half, so it prefers what it has not heard of. A step's two picks are made together.
    first_steps = {line["task"]: line["step"] for line in reversed(ledger)}
    assert all(line["step"] == first_steps[line["task"]] for line in ledger)
    assert len({(line["task"], line["epoch"]) for line in ledger}) == 12


def test_a_curriculum_may_pick_one_task_again_and_again_and_be_removed_at_a_resume(project):
    write(project / "one.py", "import rl\nclass One(rl.Curriculum):\n    def pick(self, tasks, *_): return tasks[-1]")
    train_here("envs.toy.curriculum=one.py:One", "eval.tasks=0", "checkpoint={every: 2, keep: 9}")
    ledger = rows(project / "run", "ledger")
    assert len({line["task"] for line in ledger}) == 1 and sorted(line["epoch"] for line in ledger) == list(range(8))
    killed_after(project, 2)
    train_here("eval.tasks=0", "steps=8")
    assert len({line["task"] for line in rows(project / "run", "ledger")}) > 4


def test_schedules_reach_the_loss_and_both_sides_of_the_temperature(examples):
    write(examples / "recipe.yaml", "extends: annealed.yaml\n" + (examples / "recipe.yaml").read_text())
    metrics = whole_and_resumed(examples)
    assert [row["temperature"] for row in metrics] == pytest.approx([1.2 - 0.4 * step / 6 for step in range(6)])
    assert [row["loss_options"]["clip_high"] for row in metrics] == pytest.approx(
        [0.4 - step / 30 for step in range(6)]
    )
    assert max(row["logprob_gap"] for row in metrics) < 1e-5


def test_a_callback_stops_the_run_and_remembers_evaluations_across_a_resume(examples):
    flat = (*as_in_the_docs("patience.py"), *EXACT, "steps=20", "learner.lr=0", "eval={tasks: 2, every: 2}")
    output, run = train_here(*flat), examples / "run"
    assert "The callback patience ended the run: no gain in 2 evaluations" in output
    assert f"Step 3 is in {run / 'checkpoints/step-000003'}" in output and "Step 4 is in" in output
    killed_after(examples, 3)
    train_here(*flat)
    assert [row["step"] for row in rows(run, "evals")] == [0, 2, 4] and len(rows(run, "metrics")) == 4
    assert (run / "model/model.safetensors").exists()
    assert "A callback ended this run at step 4" in train_here(*flat)
    train_here(*flat, "callbacks.patience.evaluations=3")
    assert len(rows(run, "metrics")) == 6


@pytest.mark.parametrize("stage", [{}, {"stages": {"sft": {"use": "sft", "train": "chats.jsonl"}}}], ids=["rl", "sft"])
def test_a_stop_between_evaluations_evaluates_and_saves_the_last_step(project, stage):
    class AtThree(rl.Callback):
        def step(self, row):
            if row["step"] == 3:
                raise rl.StopTraining

    write(project / "chats.jsonl", "".join(f'{{"prompt": "Say {n}", "completion": "{n}"}}\n' for n in range(40)))
    run = rl.train(
        "recipe.yaml", "runtime=local", "steps=50", "eval.tasks=2", stage, {"callbacks": {"x": {"use": AtThree}}}
    )
    assert [row["step"] for row in run.evals if row["env"] == "toy"] == [0, 3] and len(run.metrics) == 3
    (folder,) = (path.parent.parent for path in run.path.rglob("checkpoints/step-000003"))
    step_of = {row["version"]: row["step"] for row in rows(folder, "versions")}
    (episode, *_) = read_episodes(folder / "eval_episodes/step-000003.jsonl.gz")
    assert step_of[episode["calls"][0]["versions"][0]] == 3


@pytest.mark.parametrize(
    ("body", "message"), [("1 / 0", "step failed: ZeroDivisionError"), ("time.sleep(2)", "did not return within 0.2 s")]
)
def test_a_failing_callback_ends_the_run_with_a_checkpoint(project, body, message):
    write(project / "bad.py", f"import time, rl\nclass Bad(rl.Callback):\n    def step(self, row): {body}")
    output = train_here("callbacks.bad={use: 'bad.py:Bad', timeout_s: 0.2}", "eval.tasks=0", status=2)
    assert message in output and (project / "run/checkpoints/step-000001").is_dir()


BROKEN = """
import rl
def unasked(tokens): return tokens.entropy * tokens.logprobs
def scalar_metric(tokens): return tokens.logprobs, {"mean": tokens.logprobs.mean()}
def no_field(tokens): return tokens.fields["x"] * tokens.logprobs
class Plain: pass
class ById(rl.Curriculum):
    def pick(self, tasks, step, rng): return 3
class NoJson(rl.Curriculum):
    def pick(self, tasks, step, rng): return tasks[0]
    def state(self): return {1, 2}
    def restore(self, state): pass
class Forgets(rl.Curriculum):
    def state(self): return 1
class Deaf(rl.Callback):
    def on_step_end(self, row): pass
def unmarked(group): return group.rewards
def mixes(tokens): return (tokens.advantages - tokens.advantages.mean()) * tokens.logprobs
@rl.loss(zero_without_advantage=True, needs="entropy")
def promises(tokens): return tokens.advantages * tokens.logprobs - tokens.entropy
"""


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.loss=own.py:unasked", r"@rl.loss\(needs="),
        ("algorithm.loss=own.py:scalar_metric", "its metric mean must be a tensor of shape"),
        ("algorithm.loss=own.py:no_field", "only what algorithm.advantage attaches"),
        ("algorithm.loss.clip_high={schedule: linear, valu: 1}", "clip_high.valu: there is no such key. Did you mean"),
        ("algorithm.correction={use: truncated, high: {schedule: linear, value: 2}}", "Its schedule reaches that"),
        ("rollout.temperature={schedule: linear, value: 1}", "0.01 or more at every step"),
        ("callbacks.x=own.py:Plain", "Name a subclass of rl.Callback"),
        ("envs.toy.curriculum=own.py:Plain", "Name a subclass of rl.Curriculum"),
        ("envs.toy.curriculum=own.py:ById", "pick returned 3"),
        ("envs.toy.curriculum=own.py:NoJson", "its state is not JSON"),
        ("envs.toy.curriculum=own.py:Forgets", "Define both"),
        ("callbacks.x=own.py:Deaf", "would never be called"),
        ("algorithm.advantage=own.py:unmarked", "add @rl.advantage"),
        ("learner.optimizer={use: muon, lr: 0.02}", "gets this from learner.lr"),
        ("learner.optimizer=torch.optim:SGD", "Name a function that builds it"),
        ("rollout.top_p={schedule: linear, value: 0.9}", "takes a number, and no schedule"),
        ("rollout.max_staleness=atuo", "a number of steps from 0 up, or auto"),
    ],
)
def test_a_broken_hook_is_found_before_weights_load(project, override, message):
    write(project / "own.py", BROKEN)
    with pytest.raises(rl.UserError, match=message):
        rl.train("recipe.yaml", "runtime=local", override)
    assert not (project / "run").exists()


def test_step_lines_show_entropy_norm_and_length_and_say_once_that_replies_are_cut_off(project):
    output = train_here("eval.tasks=2")
    assert len(re.findall(r"reward \S+  entropy 5\.\d\d  grad norm \S+  length 8 \(\d+% cut off\)", output)) >= 3
    assert output.partition("Finished step")[0].count("raise rollout.max_new_tokens") == 1
    for means in (rows(project / "run", "metrics")[0]["envs"]["toy"], rows(project / "run", "evals")[0]):
        assert means["mean_turns"] == 1 and means["endings"]["length"] == means["truncated"]
        assert means["endings"]["length"] + means["endings"]["stop"] == pytest.approx(1)


SPIKING = """
import pathlib, rl
def spiking(tokens):
    scale = 1000 if pathlib.Path("spike").exists() else 1
    return -scale * tokens.advantages * tokens.logprobs
"""


@pytest.mark.parametrize(("change", "spikes"), [((), 1), (("envs.toy.graders.digits.scale=1000",), 0)])
def test_the_spike_guard_sees_the_first_step_after_a_resume_unless_the_recipe_rescaled_it(project, change, spikes):
    write(project / "own.py", SPIKING)
    settings = ("algorithm.loss=own.py:spiking", "guard.spike=warn", "eval.tasks=0", "learner.lr=1e-4")
    train_here(*settings, "steps=12")
    (project / "spike").touch()
    train_here(*settings, "steps=13", *change)
    assert [event["step"] for event in events(project / "run", "spike")] == [13] * spikes


@pytest.mark.parametrize(("lr", "bound"), [(1e-6, 4), (2e-2, 1)])
def test_auto_staleness_rises_to_the_ceiling_only_while_the_policy_moves_little(project, lr, bound):
    auto = (
        "rollout={max_staleness: auto, staleness_ceiling: 4}",
        f"learner.lr={lr}",
        "eval.tasks=0",
        "guard.collapse=off",
    )
    train_here(*auto, "steps=12")
    train_here(*auto, "steps=14")
    metrics = rows(project / "run", "metrics")
    assert metrics[0]["staleness_bound"] == 1 and metrics[11]["staleness_bound"] in (bound, bound + 1)
    assert metrics[12]["staleness_bound"] >= bound and max(row["staleness_max"] for row in metrics) <= 4


@pytest.mark.long
def test_a_plugin_that_was_rescaled_before_a_resume_costs_one_rollback(project):
    write(project / "own.py", SPIKING)
    settings = ("algorithm.loss=own.py:spiking", "eval.tasks=0", "learner.lr=1e-4")
    train_here(*settings, "steps=12")
    (project / "spike").touch()
    train_here(*settings, "steps=14")
    assert [event["to"] for event in events(project / "run", "rollback")] == [12]


def test_a_curriculum_that_fails_later_is_not_blamed_on_the_engine(project):
    write(
        project / "c.py",
        "import rl\nclass C(rl.Curriculum):\n    def pick(self, tasks, step, _): return tasks[step * 99]",
    )
    output = train_here("envs.toy.curriculum=c.py:C", "eval.tasks=0", "steps=8", status=2)
    assert "envs.toy.curriculum: pick failed: IndexError" in output and not events(project / "run", "restart")


@pytest.mark.long
def test_a_pipeline_repeats_a_stage_only_if_the_callback_that_was_removed_had_ended_it(project):
    write(project / "stop.py", "import rl\nclass Now(rl.Callback):\n    def step(self, row): raise rl.StopTraining")
    stages, first = ("stages={a: {use: rl}, b: {use: rl}}", "steps=2", "eval.tasks=0"), project / "run/stages/a"
    train_here(*stages, "callbacks.x=stop.py:Now")
    assert len(rows(first, "metrics")) == 1
    assert rl.export(f"{first}@1", project / "exported").is_dir()
    train_here(*stages)
    whole = rows(first, "metrics")
    assert len(whole) == 2

    # Nor does the move of the shipped recipes to async_grpo repeat what an earlier release finished.
    for stored in project.glob("run/stages/?/config.yaml"):
        stored.write_text(re.sub(r" *staleness_ceiling:.*\n", "", stored.read_text()))
    train_here(*stages, "callbacks.x=stop.py:Now", "algorithm.use=async_grpo")
    assert rows(first, "metrics") == whole


@pytest.mark.parametrize(("name", "warning"), [("mixes", "mixes rows"), ("promises", "promises zero_without")])
def test_a_loss_that_breaks_a_rule_gets_a_warning_and_no_shipped_one_does(project, name, warning):
    def warnings(use):
        return try_algorithm(load_recipe("recipe.yaml", [f"algorithm.loss={use}"]).algorithm)

    write(project / "own.py", BROKEN)
    (found,) = warnings(f"own.py:{name}")
    assert warning in found and not any(map(warnings, registered("loss")))


def test_a_sweep_resumes_with_a_curriculum_and_warns_of_an_edited_plugin(examples, capsys):
    arguments = "recipe.yaml", "runtime=local", "steps=1", "eval.tasks=0", "envs.toy.curriculum=halfway.py:Halfway"
    rl.sweep(*arguments)
    write(examples / "halfway.py", (examples / "halfway.py").read_text().replace("0.5", "0.25"))
    (row,) = rl.sweep(*arguments)
    assert row["runs"][0]["status"] == "finished"
    assert "The file of envs.toy.curriculum has been edited" in capsys.readouterr().out
