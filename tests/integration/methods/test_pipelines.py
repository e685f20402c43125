"""Whole pipelines, on a tiny model."""

import json
from statistics import fmean

import pytest
import torch
import transformers

from rl.cli import main
from tests.support import models
from tests.support.helpers import read_rows, write_rows
from tests.support.runs import rows, start_training, token_metrics_of, train_here


def results(run):
    infos = {path.parent.name: json.loads(path.read_text()) for path in run.glob("stages/*/run.json")}
    return {name: info.get("result") for name, info in infos.items()}


@pytest.mark.long
def test_a_reward_model_learns_from_pairs_and_ppo_raises_its_score(project):
    words = ["hello", "world", "think", "guess", "higher", "lower", "number"]
    pairs = [{"prompt": f"What is {n}?", "chosen": f"{n * 37} {n}", "rejected": words[n % 7]} for n in range(100, 260)]
    write_rows(project / "pairs.jsonl", pairs)
    output = train_here(
        "stages.rm={use: reward_model, train: pairs.jsonl, eval_share: 0.2, batch_size: 16, epochs: 1, "
        "head_lr: 3e-3, learner: {lr: 1e-4}, gate: {min_score: 0.8}}",
        "stages.ppo={use: rl, steps: 30, frozen: {taste: {model: rm, threads: 1}}, learner: {lr: 1e-3}, "
        "algorithm: {use: ppo, groups_per_step: 4, advantage: {lam: 1}}, rollout: {max_staleness: 0}, "
        "envs: {toy: {graders: {digits: null, taste: {use: reward_model, model: taste}}}}}",
    )
    at = project / "run" / "stages"
    before, after = rows(at / "rm", "evals")
    assert before["score"] == 0.5 and after["ci_low"] > 0.7 and "beside" in output
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(at / "rm" / "model")
    chats = (
        [{"role": "user", "content": "What is 5?"}, {"role": "assistant", "content": t}] for t in ("185 5", "hello")
    )
    good, bad = (classifier(**models.tokenizer().apply_chat_template(c, return_tensors="pt")).logits for c in chats)
    assert good > bad
    rewards, (before, after) = [row["reward"] for row in rows(at / "ppo", "metrics")], rows(at / "ppo", "evals")
    assert fmean(rewards[-8:]) > fmean(rewards[:4]) + 0.2 and after["ci_low"] > before["ci_high"]
    assert main(["report", "run"]) == 0 and "| ppo | rl |" in (project / "run/model/README.md").read_text()


def test_a_chain_resumes_stops_at_its_gate_and_redoes_only_what_changed(project):
    run = project / "run"
    chain = [
        "stages.sample={use: rejection_sampling, samples: 96, min_reward: 0.1, tasks_per_step: 10, model: '${model}'}",
        "stages.imitate={use: sft, train: sample, batch_size: 4, epochs: 2}",
        "stages.prefer={use: dpo, train: sample, batch_size: 4, epochs: 1, learner: {lr: 1e-4}}",
        "stages.best={use: select}",
    ]
    with start_training(project, "runtime=local", *chain) as started:
        started.until(lambda: rows(run / "stages" / "imitate", "events"))
    sampled = results(run)["sample"]
    assert len(read_rows(run / "stages/sample/data/pairs.jsonl")) > 10

    output = train_here(*chain, "stages.imitate.gate.min_score=2", status=1)
    assert "gate of the stage imitate is closed" in output and set(gated := results(run)) == {"sample", "imitate"}
    train_here(*chain)
    assert (whole := results(run)).items() > gated.items() and whole["sample"] == sampled
    losses = [row["loss"] for row in rows(run / "stages" / "prefer", "metrics")]
    assert losses[0] == pytest.approx(0.693, abs=1e-3) and models.load(run / "model")

    train_here(*chain, "guard.spike=warn", "rollout={transport: collective, vllm: {max_num_seqs: 4}}")
    assert results(run) == whole

    output = train_here(*chain, "stages.prefer.beta=0.2")
    assert {name for name, result in results(run).items() if result != whole[name]} == {"prefer", "best"}
    assert "stages.prefer.beta: 0.1 -> 0.2" in output and (run / "discarded/001-prefer/model").is_dir()


def test_distillation_lowers_the_held_out_divergence(project):
    teacher = models.load(models.save(project / "teacher"))
    optimizer, random = torch.optim.Adam(teacher.parameters(), 3e-3), torch.Generator().manual_seed(0)
    for _ in range(20):  # It comes to favour twenty tokens, wherever it is.
        optimizer.zero_grad()
        logits = teacher(torch.randint(models.VOCABULARY, (8, 24), generator=random)).logits
        (-logits.log_softmax(-1)[..., 40:60].mean()).backward()
        optimizer.step()
    teacher.save_pretrained(project / "teacher")
    train_here("stages.learn={use: distill, teacher: teacher}", "envs.toy.graders=null", "steps=30", "learner.lr=1e-3")
    before, after = rows(project / "run", "evals")
    assert after["kl"] < 0.8 * before["kl"]
    first_kl = rows(project / "run", "metrics")[0]["teacher_kl"]
    assert first_kl == pytest.approx(before["kl"], rel=0.3)
    leads = [lead for line in token_metrics_of(project / "run", 1) for lead in line["advantages"]]
    assert fmean(leads) == pytest.approx(-first_kl, abs=1e-3)
