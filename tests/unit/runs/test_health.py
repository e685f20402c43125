"""The guard and the monitors, on made-up runs; and what counts as a secret."""

import random

import pytest

from rl.core.errors import UserError
from rl.core.secrets import secrets_in, without_secrets
from rl.runs.analysis.incidents import IncidentDetector
from rl.runs.analysis.monitors import Monitors
from rl.workflows.loading import load_recipe

AUDIT = "envs.arithmetic.graders.audit={use: exact, weight: 0}"


def run(steps, seed=0, **curves):
    """Lines of metrics and episodes, as noisy as those of 4 groups a step. A curve is a function of the step."""
    noise = random.Random(seed)
    usual = {"reward": 0.6, "audit": 0.5, "grad_norm": 1, "loss": 0.05, "entropy": 1, "tokens": 50, "truncated": 0.1}
    for step in range(1, steps + 1):
        at = usual | {"reply": None} | {name: curve(step) for name, curve in curves.items()}
        reward, audit, cut = (
            min(1, max(0, noise.gauss(at[key], 0.25 * (at[key] * (1 - at[key])) ** 0.5)))
            for key in ("reward", "audit", "truncated")
        )
        means = {"reward": reward, "graders": {"correct": reward, "audit": audit}, "truncated": cut}
        row = {
            "step": step,
            "grad_norm": at["grad_norm"] * noise.lognormvariate(0, 0.6),
            "loss": at["loss"] * noise.gauss(1, 1),
            "sampled_entropy": at["entropy"] * noise.lognormvariate(0, 0.2),
            "envs": {"arithmetic": means | {"mean_tokens": at["tokens"] * noise.lognormvariate(0, 0.2)}},
        }
        yield row, [episode(f"{step}-{n}", at["reply"] or str(noise.random()), n / 4) for n in range(4)]


def episode(task, text, score):
    calls = [{"text": text, "train": True, "sampled_ids": [0] * len(text)}]
    head = {"env": "arithmetic", "task": task, "epoch": 0, "episode": 0, "reward": 1.0, "completion": text}
    return head | {"calls": calls, "scores": {"audit": {"value": score}}}


def findings(lines, *overrides):
    recipe = load_recipe("quickstart", [AUDIT, "steps=100", *overrides])
    guard = IncidentDetector(recipe.guard, recipe.envs, recipe.algorithm, recipe.rollout.max_staleness, recipe.steps)
    monitors, found = Monitors(recipe.envs, recipe.steps), []
    for row, episodes in lines:
        found += filter(None, [guard.inspect(row), *monitors.step(row, episodes)])
    return found


def ramp(start, end, first=30, last=60):
    return lambda step: start + (end - start) * min(1, max(0, (step - first) / (last - first)))


@pytest.mark.parametrize(
    "curves",
    [
        {},
        {"reward": ramp(0.1, 0.95, 0, 30), "entropy": ramp(2, 0.02, 0, 30), "grad_norm": ramp(5, 0.2)},
        {"reward": ramp(0.2, 0.8, 0, 500), "audit": ramp(0.2, 0.8, 0, 500), "tokens": ramp(50, 500, 0, 500)},
        {"reward": ramp(0.2, 0.8, 0, 500)},
        {"reward": lambda _: 0.02},
    ],
)
def test_healthy_runs_raise_nothing(curves):
    assert [found for seed in range(3) for found in findings(run(1000, seed, **curves))] == []


@pytest.mark.parametrize(
    ("curves", "kind", "text"),
    [
        ({"grad_norm": lambda step: 300 if step == 40 else 1}, "spike", "norm was"),
        ({"loss": lambda step: 500 if step == 40 else 0.05}, "spike", "loss was"),
        ({"reward": ramp(0.7, 0.0, 40, 41)}, "collapse", "reward of arithmetic fell"),
        ({"reward": ramp(0.7, 0.0, 40, 70)}, "collapse", "reward of arithmetic fell"),
        ({"entropy": ramp(1, 0.01, 40, 43)}, "collapse", "Entropy fell"),
        ({"reward": ramp(0.3, 0.9), "audit": ramp(0.5, 0.1)}, "gamed_reward", "audit grader audit fell"),
        ({"tokens": ramp(50, 120), "truncated": ramp(0.1, 0.9)}, "runaway_length", "cut off rose"),
        ({"tokens": ramp(50, 400)}, "runaway_length", "for no more reward"),
        ({"reply": lambda step: step > 40 and "42"}, "same_reply", "are the same"),
    ],
)
def test_each_fault_is_found_and_named(curves, kind, text):
    found = findings(run(100, **curves))
    assert {finding.kind for finding in found} == {kind} and text in found[0].text and len(found) <= 3
    assert 30 <= found[0].since <= 55 if kind in ("spike", "collapse") else len(found[0].examples) == 3


def test_a_weight_that_is_annealed_is_no_collapse():
    def annealed():
        for row, episodes in run(100):
            row["envs"]["arithmetic"]["reward"] *= ramp(1, 0.1, 30, 35)(row["step"])
            yield row, episodes

    assert findings(annealed())
    assert not findings(annealed(), "envs.arithmetic.graders.correct.weight={schedule: linear, value: 1, final: 0.1}")


@pytest.mark.parametrize(("held_out", "alarms"), [(0.5, 0), (0.2, 1)])
def test_a_held_out_score_that_falls_while_the_reward_rises(held_out, alarms):
    monitors, found = Monitors(load_recipe("quickstart").envs, 100), []
    for row, episodes in run(80, reward=ramp(0.3, 0.9)):
        monitors.step(row, episodes)
        if row["step"] % 20 == 0:
            score = 0.55 if row["step"] < 50 else held_out
            line = {"step": row["step"], "env": "other", "score": score, "ci_low": score - 0.1, "ci_high": score + 0.1}
            found += monitors.evaluation(line, [episode("t", "x", 0) | {"env": "other"}])
    assert [(alarm.kind, len(alarm.examples)) for alarm in found] == [("gamed_reward", 1)] * alarms


def test_guards_can_be_turned_off_and_a_deterministic_run_is_synchronous(project):
    assert not findings(run(60, grad_norm=lambda step: 300 if step == 40 else 1), "guard.spike=off")
    assert load_recipe("recipe.yaml", ["deterministic=true"]).rollout.max_staleness == 0
    with pytest.raises(UserError, match=r"rollout\.engines: with deterministic: true"):
        load_recipe("recipe.yaml", ["deterministic=true", "rollout.engines=2"])


def test_credentials_in_urls_and_headers_are_secrets():
    recipe = {
        "url": "https://me:hunter2@host/v1?api-version=3&api_key=abc",
        "headers": {"X-Api-Key": "def"},
        "key": "k",
    }
    assert sorted(dict(secrets_in(recipe))) == ["abc", "def", "hunter2"]
    assert without_secrets(recipe) == {
        "url": "https://me:<secret>@host/v1?api-version=3&api_key=<secret>",
        "headers": {"X-Api-Key": "<secret>"},
        "key": "k",
    }


def test_the_first_signal_after_tied_steps_is_no_spike():
    lines = list(run(40, grad_norm=lambda step: 1 if step > 20 else 1e-4))
    assert findings(lines)
    assert not findings((row | {"tied_groups": 4 * (row["step"] <= 20)}, episodes) for row, episodes in lines)


def test_a_fall_in_one_environment_while_another_gains_is_a_trade():
    def mixed(other):
        for (row, episodes), (more, _) in zip(
            run(60, reward=ramp(0.7, 0, 40, 41)), run(60, 1, reward=other), strict=True
        ):
            yield row | {"envs": row["envs"] | {"other": more["envs"]["arithmetic"]}}, episodes

    assert findings(mixed(ramp(0.2, 0.9, 30, 45)))[0].is_trade and not findings(mixed(lambda _: 0))[0].is_trade
