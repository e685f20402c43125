"""Pipelines before they run, and the data that sampling stages write."""

import asyncio
import dataclasses
import re

import pytest

import rl
from rl.cli import main
from rl.config.layers import shipped_recipes
from rl.core.types import Draw, Rollout
from rl.methods.recipes import method_of
from rl.rollout.frozen import declared
from rl.rollout.grading.rewards import reward_of
from rl.rollout.grading.runner import GraderRunner
from rl.rollout.runner import play
from rl.runs.folder import RunFolder
from rl.runs.storage.records import episode_record
from rl.testing import ScriptedPolicy
from rl.workflows.loading import load_training
from rl.workflows.pipeline.gates import GateClosed, require_passed
from rl.workflows.pipeline.outdated import why_outdated
from rl.workflows.resuming import resolve
from rl.workflows.stage import prepare_stage
from tests.support import models
from tests.support.endpoints import endpoint, verdict
from tests.support.helpers import read_rows, write_rows

TASK = rl.Task("t", "Question")


def stages(text, *overrides):
    return load_training("recipe.yaml", [f"stages={{{text}}}", *overrides])


def test_each_stage_starts_from_the_last_policy_and_may_name_earlier_results(project, tiny):
    pipeline = stages(
        "a: {use: rl, learner: {lr: 0.5}}, rm: {use: reward_model, samples: 4}, "
        "b: {use: rl, frozen: {judge: {model: rm}}}, c: {use: distill, mode: traces, teacher: b, model: '${model}'}"
    )
    found, at = pipeline.stages, project / "run" / "stages"
    assert {name: (recipe.stage.use, recipe.model) for name, recipe in found.items()} == {
        "a": ("rl", str(tiny)),
        "rm-pairs": ("rejection_sampling", f"{at}/a/model"),
        "rm": ("reward_model", f"{at}/a/model"),
        "b": ("rl", f"{at}/a/model"),
        "c-traces": ("rejection_sampling", f"{at}/b/model"),
        "c": ("sft", str(tiny)),
    }
    assert found["rm"].stage.train == [f"{at}/rm-pairs/data/pairs.jsonl"] and found["rm-pairs"].stage.samples == 4
    assert found["b"].frozen["judge"].model == f"{at}/rm/model"
    assert (found["a"].learner.lr.value, found["b"].learner.lr.value) == (0.5, 3e-3)


@pytest.mark.parametrize("name", ["r1-mini", "r1", "rlhf"])
def test_shipped_pipelines_load(name):
    assert name in shipped_recipes() and len(load_training(name).stages) >= 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {use: sft, train: b}, b: {use: rejection_sampling}", "the stage b has not run by then"),
        ("a: {use: rl}, b: {use: sft, train: a}", "the stage a writes no sft.jsonl"),
        ("a: {use: rl}, b: {use: dpo, train: missing.jsonl}", "In the stage b, .*missing.jsonl"),
        ("a: {use: rejection_sampling}, b: {use: dpo, train: a, eval: typo.jsonl}", "In the stage b, .*typo.jsonl"),
        ("a: {use: rl}, toy: {use: sft, train: train.jsonl}", "share a name with envs.toy"),
        ("a: {use: rl}, b: {use: rl, envs: {toy: {graders: {x: exact}}}}, c: select", "a and b grade toy differently"),
        ("a: {use: rl}, b: {use: rll}", "Did you mean rl"),
        ("a: {use: rl}, b: {use: rl, learner: {lrr: 1}}", "In the stage b, learner.lrr"),
        ("a: {use: rl, gate: {env: tot, min_gain: 0}}, b: {use: rl}", "does not evaluate tot"),
        ("a: {use: rl}, b: {use: distill, teacher: other}", "stages.b.teacher: .* another vocabulary"),
        ("a: {use: constitution, principles: Be kind., mode: rank}, b: {use: rl}", "judge: the mode rank needs one"),
    ],
)
def test_a_fault_in_any_stage_is_found_before_the_first_runs(project, capsys, text, message):
    (tokenizer := models.tokenizer()).add_tokens(["extra"])
    tokenizer.save_pretrained(models.save(project / "other"))
    assert main(["train", "recipe.yaml", f"stages={{{text}}}"]) == 2
    assert re.search(message, capsys.readouterr().err) and not (project / "run").exists()


def stored(recipe, project, **info):
    (run := RunFolder(project / "stored")).path.mkdir()
    run.write_recipe(resolve(recipe))
    run.finish(**info)
    return run


def test_only_a_change_to_what_a_stage_makes_has_it_redone(project):
    run = stored(stages("a: {use: rl}"), project, upstream="one")

    def why(*overrides, upstream="one", data=None):
        return why_outdated(run, resolve(stages("a: {use: rl}", *overrides)), data or {}, upstream)

    assert why() is why("rollout.engines=2") is why("stages.a.gate.min_score=1") is why("steps=9") is None
    assert "learner.lr" in why("learner.lr=1") and "steps" in why("steps=1")
    assert "earlier stage" in why(upstream="two") and "data" in why(data={"envs.toy": "other"})


@pytest.mark.parametrize(
    "override",
    [
        "guard.spike=warn",
        "rollout.vllm.gpu_memory_utilization=0.5",
        "rollout.transport=collective",
        "rollout.deltas=never",
        "learner.compile=false",
        "learner.deepspeed.steps_per_print=5",
        "runtime=local",
        "strict=true",
    ],
)
def test_a_change_to_how_a_stage_is_run_keeps_it(project, override):
    run = stored(stages("a: {use: rl}"), project)
    assert why_outdated(run, resolve(stages("a: {use: rl}", override)), {}, None) is None


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_misspelt_gate_on_a_lone_stage_is_refused(project, capsys, command):
    assert main([command, "recipe.yaml", "stages.a={use: rl, gate: {env: tot, min_gain: 0}}"]) == 2
    assert "does not evaluate tot. Did you mean toy?" in capsys.readouterr().err and not (project / "run").exists()


def test_files_of_one_name_give_rows_with_ids_of_their_own(project):
    for folder, numbers in (("a/data", (1, 2)), ("b/data", (3, 4)), ("c", (5,))):
        (project / folder).mkdir(parents=True)
        write_rows(project / folder / "sft.jsonl", [{"prompt": f"Say {n}", "completion": str(n)} for n in numbers])
    prepared = prepare_stage(stages("a: {use: sft, train: [a/data/sft.jsonl, b/data/sft.jsonl], eval: c/sft.jsonl}"))
    assert list(prepared.examples) == [f"{folder}/data/sft.jsonl, line {n}" for folder in "ab" for n in (1, 2)]
    assert len(prepared.held_out_examples) == 1


def test_a_gate_looks_at_the_last_score_and_at_the_gain(project):
    run = stored(stages("a: {use: rl}"), project)
    run.append("evals", [{"env": "toy", "score": score} for score in (0.4, 0.9, 0.5)])
    require_passed("a", stages("a: {use: rl, gate: {min_score: 0.5, min_gain: 0.1}}").stage.gate, run)
    for gate, message in (("min_score: 0.6", "score on toy is 0.500"), ("min_gain: 0.2", "gain on toy is 0.100")):
        with pytest.raises(GateClosed, match=message):
            require_passed("a", stages(f"a: {{use: rl, gate: {{{gate}}}}}").stage.gate, run)


def sampled_data(project, recipe, scripts, change=lambda rollouts: None):
    """Plays and grades one group of scripted episodes, and writes the stage's data from it."""

    async def group():
        env, grader_runner = recipe.envs["toy"].plugin.build(), GraderRunner({"toy": recipe.envs["toy"].graders}, 1)
        rollouts = [await play(env, TASK, ScriptedPolicy(script), 30) for script in scripts]
        try:
            scores = await grader_runner.grade("toy", rollouts)
        finally:
            grader_runner.close()
        return [dataclasses.replace(rollout, scores=named) for rollout, named in zip(rollouts, scores, strict=True)]

    with declared(recipe.frozen):
        rollouts: list[Rollout] = asyncio.run(group())
    change(rollouts)
    run, graders = stored(recipe, project), recipe.envs["toy"].graders
    records = [
        episode_record(Draw("toy", "t", 0), n, a, reward=reward_of(a, graders), dropped=a.failure)
        for n, a in enumerate(rollouts)
    ]
    run.write_episodes(1, records)
    method_of(recipe).write_data(run, recipe.eval.pass_score)
    return read_rows(run.data / "sft.jsonl"), read_rows(run.data / "pairs.jsonl"), rollouts


def test_rejection_sampling_keeps_the_best_distinct_whole_episodes(project):
    def cut_off(rollouts):
        rollouts[0].episode.calls[0].finish_reason = "length"

    recipe = stages("a: {use: rejection_sampling, keep: 3, min_reward: 0.5}")
    sft, (pair,), _ = sampled_data(project, recipe, [["999"], ["no"], ["1x"], ["12"], ["1X"], ["12"], ["1no"]], cut_off)
    assert [row["completion"][0]["content"] for row in sft] == ["12", "1x"] and sft[0]["prompt"] == TASK.messages
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == ("12", "no")
    assert {row["labelled_by"] for row in (*sft, pair)} == {"model"}


def constitution(mode, url):
    return stages(
        f"a: {{use: constitution, principles: [Be kind.], mode: {mode}, judge: wise}}",
        "envs.toy.graders=null",
        f"frozen.wise={{model: any, url: '{url}'}}",
    )


def test_a_revision_is_learned_as_the_reply_to_the_bare_prompt(project):
    with endpoint(lambda body: "It is rude." if len(body["messages"]) == 3 else "Gladly.") as (url, seen):
        (row,), pairs, _ = sampled_data(project, constitution("revise", url), [["Go away."]])
    assert (row["prompt"], row["completion"][0]["content"], pairs) == (TASK.messages, "Gladly.", [])
    assert "Be kind." in str(seen[0]) and "Go away." in str(seen[0]) and "It is rude." in str(seen[1])


@pytest.mark.parametrize("is_fair", [True, False])
def test_a_judge_ranks_a_pair_in_both_orders_so_favouring_a_place_gives_no_pair(project, is_fair):
    def judge(body):
        instructions, material = (message["content"] for message in body["messages"])
        first = material.index("Gladly") < material.index("Go away") or not is_fair
        return re.search(r"Better \w+: ", instructions)[0] + "BA"[first]

    with endpoint(judge) as (url, _):
        sft, pairs, _ = sampled_data(project, constitution("rank", url), [["Go away."], ["Gladly."]])
    assert not sft and [pair["chosen"][0]["content"] for pair in pairs] == ["Gladly."] * is_fair


def test_deliberation_shows_the_principles_only_while_sampling_and_hides_reasoning_from_the_judge(project):
    scripts = [["<think>Secretly no.</think>Go away."], ["Gladly!"], ["<think>Secretly yes.</think>Gladly."]]
    with endpoint(lambda body: verdict(body, 10 * ("Gladly" in str(body)))) as (url, seen):
        (row,), _, rollouts = sampled_data(project, constitution("deliberate", url), scripts)
    assert (row["prompt"], row["completion"][0]["content"]) == (TASK.messages, scripts[2][0])
    assert "Be kind." in rollouts[0].episode.calls[0].messages[0]["content"] and "Secretly" not in str(seen)
