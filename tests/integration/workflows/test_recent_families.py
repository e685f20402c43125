"""Whole runs of models as they are published this year, most of them with a vision tower."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from rl.cli import main
from rl.runs.folder import RunFolder
from rl.trainer.extraction import extract
from tests.integration.engine.test_engine import TOLERANCE, needs_vllm
from tests.support import models
from tests.support.helpers import rl_command, write_rows
from tests.support.runs import episodes_of, events, rows, train, train_here

FAMILIES = ["qwen3_5", "gemma4", "mistral3", "llama4", "gpt_oss"]
SYNCHRONOUS = ["model=model", "rollout.max_staleness=0", "eval.tasks=0", "algorithm.group_size=4"]
LORA = ["learner.lora={rank: 4}", "learner.lr=1e-2"]


def exported(project, is_adapter=False):
    if is_adapter:
        return peft.PeftModel.from_pretrained(models.load(project / "model"), project / "run/model")
    return models.load(project / "run/model")


@torch.no_grad()
def gap_at(run, step, model):
    """Between `model` and the engine that sampled for this step."""
    calls = [call for episode in episodes_of(run, step) for call in episode["calls"]]
    scored = torch.cat([models.logprobs(model, call["context_ids"], call["sampled_ids"]) for call in calls])
    return (scored - torch.tensor([logprob for call in calls for logprob in call["logprobs"]])).abs().mean()


def assert_engine_followed(project, steps, tolerance):
    """It agreed with the learner at each step, and by the last had moved far from the untrained model."""
    run = project / "run"
    gaps = [row["logprob_gap"] for row in rows(run, "metrics")]
    assert len(gaps) == steps and max(gaps) < tolerance, gaps
    assert not events(run, "weight_mismatch")
    assert gap_at(run, steps, models.load(project / "model")) > max(0.05, 3 * tolerance)


def assert_all_played(output):
    result = json.loads(output.splitlines()[0])
    assert (result["n"], result["failed"]) == (12, 0)


def assert_tower_kept(project):
    before, after = (load_file(project / name / "model.safetensors") for name in ("model", "run/model"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before if "vis" in name or "projector" in name)
    assert type(exported(project)) is type(models.load(project / "model"))


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_resumes_and_exports_what_it_trained(project, family):
    models.save_as_published(project / "model", family)
    train_here(*SYNCHRONOUS, "steps=2")
    assert_tower_kept(project)
    after_two = exported(project)
    assert "Resuming from step 2" in train_here(*SYNCHRONOUS, "steps=3")
    assert_engine_followed(project, 3, TOLERANCE)
    assert gap_at(project / "run", 3, after_two) < TOLERANCE
    (checkpoint,) = project.glob("run/checkpoints/step-*3")
    saved = [name for path in checkpoint.rglob("*.safetensors") for name in load_file(path)]
    assert saved and not any("vis" in name for name in saved)


@pytest.mark.parametrize("family", [f if f == "gemma4" else pytest.param(f, marks=pytest.mark.long) for f in FAMILIES])
def test_an_adapter_fits_the_published_model_and_merges_into_it(project, family):
    models.save_as_published(project / "model", family)
    train_here(*SYNCHRONOUS, *LORA, "steps=2")
    after_two, run = exported(project, is_adapter=True), RunFolder(project / "run")
    extract(run, 2, project / "from adapter", merged=True)
    train_here(*SYNCHRONOUS, *LORA, "steps=3")
    extract(run, 2, project / "from checkpoint", merged=True)
    assert_engine_followed(project, 3, TOLERANCE)
    for model in (after_two, models.load(project / "from adapter"), models.load(project / "from checkpoint")):
        assert gap_at(run.path, 3, model) < TOLERANCE


def test_it_serves_as_reference_critic_teacher_and_subject_of_an_evaluation(project, capsys):
    models.save_with_tower(project / "model", "mistral3")
    models.save_with_tower(project / "other", "gemma3")
    train_here(*SYNCHRONOUS, "steps=2", "algorithm={use: ppo, kl: 0.1, critic: {model: other, warmup: 0}}")
    first, second = rows(project / "run", "metrics")
    assert abs(first["kl"]) < 1e-6 < abs(second["kl"])

    shutil.rmtree(project / "run")
    train_here(*SYNCHRONOUS, "steps=1", "stages.learn={use: distill, teacher: model}", "envs.toy.graders=null")
    assert abs(rows(project / "run", "metrics")[0]["teacher_kl"]) < 1e-4

    capsys.readouterr()
    assert main(["eval", "recipe.yaml", "model=other", "runtime=local", "--json"]) == 0
    assert_all_played(capsys.readouterr().out)


def test_a_reward_model_is_made_of_the_decoder_alone(project):
    import transformers

    models.save_with_tower(project / "model", "qwen3_5")
    pairs = [{"prompt": f"Guess {n}", "chosen": "42", "rejected": "hello"} for n in range(8)]
    write_rows(project / "pairs.jsonl", pairs)
    stage = "stages.rm={use: reward_model, train: pairs.jsonl, eval_share: 0, batch_size: 4, epochs: 1}"
    train_here("model=model", "steps=null", "envs=null", stage)
    auto = transformers.AutoModelForSequenceClassification
    classifier, report = auto.from_pretrained(project / "run/model", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert classifier.config.model_type == "qwen3_5_text" and classifier.score.weight.any()


@needs_vllm
def test_where_vllm_lacks_the_dtype_auto_falls_back_and_vllm_is_refused(project, capsys):
    models.save_with_tower(project / "model", "qwen3_5")
    assert main(["check", "recipe.yaml", "model=model", "rollout.backend=vllm"]) == 2
    assert "no linear attention in float32.\nSet rollout.backend=transformers, or set dtype" in capsys.readouterr().err
    for dtype, engine in (("float32", "1 transformers engine"), ("bfloat16", "1 vLLM engine")):
        assert main(["check", "recipe.yaml", "model=model", "rollout.backend=auto", f"dtype={dtype}"]) == 0
        output = "".join(capsys.readouterr())
        assert engine in output and ("To use vLLM, set dtype=bfloat16" in output) == (dtype == "float32")


@pytest.mark.long
@needs_vllm
@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps_on_vllm_and_ray(project, family, lora):
    models.save_as_published(project / "model", family)
    dtype, tolerance = ("bfloat16", 0.03) if family == "qwen3_5" else ("float32", TOLERANCE)
    train(project, *SYNCHRONOUS, *lora, "steps=3", "rollout.backend=vllm", f"dtype={dtype}")
    assert_engine_followed(project, 3, tolerance)
    if not lora:
        assert_tower_kept(project)
    assert gap_at(project / "run", 1, exported(project, bool(lora))) > 0.05


@pytest.mark.long
@needs_vllm
def test_an_evaluation_runs_on_vllm(project):
    models.save_with_tower(project / "model", "gemma4")
    done = rl_command("eval", "recipe.yaml", "model=model", "rollout.backend=vllm", "--json", cwd=project)
    assert done.returncode == 0, done.stderr
    assert_all_played(done.stdout)
