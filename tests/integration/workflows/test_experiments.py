"""A run's kept steps as models, exports and branches, on the local runtime."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import rl
from rl.cli import main
from rl.core.errors import UserError
from tests.integration.workflows.test_tuning import HARNESS, TUNE
from tests.support import helpers
from tests.support.runs import BIN, Started, rows, train_here

SOURCE = ("deterministic=true", "checkpoint={every: 2, keep: 9}", "eval.tasks=4", "algorithm.group_size=4")
SCHEDULE = "learner.lr={schedule: cosine, value: 3e-3, warmup: 1}"
FIGURES = ("step", "reward", "loss", "grad_norm", "lr", "completion_tokens")


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def figures(run):
    return [[row[key] for key in FIGURES] for row in rows(run, "metrics")]


def test_a_branch_repeats_its_source_until_its_recipe_differs(project, capsys):
    source = project / "run"
    train_here(*SOURCE, SCHEDULE)
    before = contents(source)

    assert "Branching from step 2" in train_here(*SOURCE, SCHEDULE, "branch=run@2", "run_dir=same")
    assert figures(project / "same") == figures(source)
    assert rows(project / "same", "ledger") == rows(source, "ledger")
    assert [row["score"] for row in rows(project / "same", "evals")] == [row["score"] for row in rows(source, "evals")]
    assert_same_weights(project / "same/model", source / "model")

    changed = (*SOURCE, "branch=run@2", "run_dir=other", "learner.lr=1e-2", "seed=1")
    assert "changed seed: 0 -> 1" in train_here(*changed, "steps=3")
    origin = json.loads((project / "other/run.json").read_text())["branch"]
    assert (origin["run"], origin["step"]) == (str(source), 2)
    assert {"key": "seed", "old": 0, "new": 1} in origin["changes"]

    for overrides, words in [
        (["branch=run@2"], "A branch needs a folder of its own"),
        (["branch=run@3", "run_dir=refused"], "has checkpoints of steps 2, 4"),
        (["branch=run", "run_dir=refused"], "nothing would be trained"),
        (["branch=run@2", "run_dir=refused", "learner.lora=true"], f"write model={source}@2"),
        (["branch=run@2", "run_dir=refused", "envs.toy.train=test.jsonl", "envs.toy.eval=null"], "no longer the same"),
        (["branch=gone@2", "run_dir=refused"], "is not a run's folder"),
        (["model=run@3", "run_dir=refused"], f"model: {source} has kept the weights of steps 2, 4."),
        (["frozen.judge.model=run@best", "run_dir=refused"], "after @ comes a step's number"),
    ]:
        assert words in train_here(*SOURCE, *overrides, status=2)
    assert not (project / "refused").exists() and contents(source) == before

    shutil.rmtree(source)
    assert "Resuming from step 3" in train_here(*changed)
    assert [row["lr"] for row in rows(project / "other", "metrics")][2:] == [1e-2] * 2
    # Another seed has another order, so it begins the next epoch instead of drawing a task twice in this one.
    # The checkpoint may already hold the next step's two draws, which are kept.
    epochs = [line["epoch"] for line in rows(project / "other", "ledger")]
    assert epochs in ([0] * 4 + [1] * 4, [0] * 6 + [1] * 2)
    assert main(["report", "same", "other"]) == 0, capsys.readouterr()


@pytest.mark.long
def test_a_run_that_began_from_a_step_outlives_its_source(project, tiny):
    train_here(*SOURCE, "learner.lora={rank: 2}", "eval.every=3", "checkpoint.evaluated=true")
    exported = rl.export("run@2", "two")
    assert weights(exported).keys() == weights(tiny).keys()
    assert any(not torch.equal(tensor, weights(tiny)[name]) for name, tensor in weights(exported).items())
    assert_same_weights(rl.export("run@0", "zero"), tiny)

    # An evaluated step is kept as an adapter, and a checkpoint can become one.
    ids = torch.tensor([[5, 6, 7, 8]])
    for step in (2, 3):
        base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
        adapted = peft.PeftModel.from_pretrained(base, rl.export(f"run@{step}", f"adapter-{step}", adapter=True))
        merged = transformers.AutoModelForCausalLM.from_pretrained(rl.export(f"run@{step}", f"merged-{step}"))
        torch.testing.assert_close(merged(ids).logits, adapted.eval()(ids).logits, atol=1e-5, rtol=1e-4)
    with pytest.raises(UserError, match="what it holds would be lost"):
        rl.export("run@2", "two")

    begun = (*SOURCE, "model=run@2", "run_dir=next", "learner.lr=0", "learner.lora={rank: 2}", "eval.tasks=0")
    assert main(["preview", "recipe.yaml", *begun]) == 0 and not (project / "next").exists()
    train_here(*begun, "steps=1")
    assert rl.load_run("next").recipe["model"] == f"{project / 'run'}@2"

    shutil.rmtree(project / "run")
    shutil.move(project / "next", project / "moved")
    assert "Resuming from step 1" in train_here(*begun, "steps=2", "run_dir=moved")
    train_here(*begun, "steps=2", "branch=moved@1", "run_dir=branched")
    shutil.rmtree(project / "moved")
    assert_same_weights(rl.export("branched@1", "again"), exported)


@pytest.mark.long
def test_every_model_of_a_pipeline_may_be_a_step(project):
    train_here(*SOURCE)
    pairs = [{"prompt": f"Say {n}", "chosen": f"{n}", "rejected": f"no {n} no"} for n in range(16)]
    helpers.write_rows(project / "pairs.jsonl", pairs)
    reward_model = "stages.rm={use: reward_model, train: pairs.jsonl, batch_size: 4}"
    for name, lora in (("full", "false"), ("rm", "true")):
        train_here(
            reward_model, "envs=null", f"run_dir={name}", "checkpoint={every: 2, keep: 9}", f"learner.lora={lora}"
        )
        shutil.move(project / name / "model", project / f"{name}-model")  # So that step 4 comes from its checkpoint.
        assert_same_weights(rl.export(f"{name}@4", f"{name}-4"), project / f"{name}-model")

    judged = ("frozen.rm.model=rm@2", "envs.toy.graders.rm={use: reward_model, model: rm}", "eval.tasks=4")
    assert rl.evaluate("recipe.yaml", *judged, "runtime=local", "model=run@2", show=None)[0]["graders"]["rm"] != 0
    stages = (
        "stages={copy: {use: distill, teacher: run@4}, ppo: {use: rl, algorithm: {use: ppo, critic: {model: run}}}}"
    )
    command = (*judged, stages, "model=run@2", "run_dir=chain", "steps=2")
    train_here(*command)
    assert len(list((project / "chain/inputs").iterdir())) == 4
    assert_same_weights(rl.export("chain/stages/copy@0", "start"), rl.export("run@2", "two"))

    shutil.rmtree(project / "rm")
    shutil.rmtree(project / "run")
    assert train_here(*command).count("It has already finished.") == 2


@pytest.mark.long
def test_vllm_loads_an_export_and_a_server_begins_from_a_step(project):
    train_here(*SOURCE, "learner.lora={rank: 2}")
    exported = rl.export("run@2", "two")
    for backend in ("vllm", "transformers"):
        settings = (f"rollout.backend={backend}", "eval.tasks=4")
        rl.evaluate("recipe.yaml", *settings, models=[exported], episodes=f"{backend}.jsonl", show=None)
    ours, theirs = ([e["calls"][0]["sampled_ids"] for e in rows(project, name)] for name in ("vllm", "transformers"))
    assert ours == theirs

    settings = ("model=run@2", "run_dir=served", "runtime=local", "eval={every: 2, tasks: 4}")
    with Started([BIN / "rl", "serve", "recipe.yaml", *settings, "--port", 0], project) as server:
        server.until(lambda: "Serving step" in server.output)
    assert_same_weights(rl.export("served", "first"), exported)


def test_a_checkpoint_of_the_last_release_can_be_branched(stored):
    before = contents(stored)
    branch = ["stored/config.yaml", "branch=stored@2", "run_dir=new", "runtime=local", "steps=3", "eval.tasks=0"]
    assert main(["train", *branch]) == 0
    assert [row["step"] for row in rl.load_run("new").metrics] == [1, 2, 3] and contents(stored) == before


@pytest.mark.long
def test_a_harness_is_tuned_for_a_step(project):
    train_here(*SOURCE)
    helpers.write(project / "mine.py", HARNESS + "ask(prompt); print('no idea')")
    command = [*TUNE, "model=run@2", "run_dir=tuned", "tune.candidates=1", "tune.proposer.command=touch candidate/a"]
    assert main(command) == 0
    assert f"model: {project / 'run'}@2" in (project / "tuned/best.yaml").read_text()
    shutil.rmtree(project / "run")
    assert main(command) == 0
