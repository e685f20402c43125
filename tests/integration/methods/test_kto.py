"""The method that docs/methods.md builds, taken from that page."""

import re

import pytest
import torch

import rl
from tests.support import models
from tests.support.helpers import ROOT, write_rows

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)[1]
STAGE = "stages.align={use: 'kto.py:Kto', train: feedback.jsonl, batch_size: 16, beta: 0.5}"


@pytest.fixture
def feedback(project):
    (project / "kto.py").write_text(EXAMPLE)
    rows = [
        {"prompt": f"What is {n}?", "completion": f"{n} 42" if n % 2 else "hello world", "label": bool(n % 2)}
        for n in range(100, 260)
    ]
    write_rows(project / "feedback.jsonl", rows)
    return rows


def test_it_is_short_and_uses_only_public_names():
    assert len(EXAMPLE.splitlines()) < 100
    assert set(re.findall(r"\brl\.(\w+)", EXAMPLE)) <= set(rl.__all__)


def test_it_learns_and_chains_with_a_shipped_method(feedback):
    held_out = "stages.align={eval_share: 0.2, epochs: 1}"
    run = rl.train(
        "recipe.yaml", STAGE, held_out, "stages.tune={use: rl, steps: 1}", "runtime=local", "learner.lr=3e-4"
    )
    align = run.stages["align"]
    before, after = (row for row in align.evals if row["env"] == "align")
    assert before["score"] == 0.5 and after["ci_low"] > 0.6
    assert align.metrics[0]["loss"] == pytest.approx(0.5, abs=1e-4) and align.metrics[-1]["loss"] < 0.3
    assert run.stages["tune"].recipe["model"] == str(align.model)


def test_its_gradient_is_that_of_the_formula_written_out(project, tiny, feedback):
    rows = feedback[:6]
    write_rows(project / "feedback.jsonl", rows)
    overrides = ["stages.align.undesirable_weight=2", "steps=1", "learner.micro_batch_tokens=40", "envs=null"]
    (step,) = rl.train("recipe.yaml", STAGE, "runtime=local", *overrides).metrics

    model, tokenizer, loss = models.load(tiny), models.tokenizer(), 0
    for row in rows:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
        reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), models.EOS]
        logprob = models.logprobs(model, prompt["input_ids"], reply).sum()
        gain = 0.5 * (logprob - logprob.detach())
        loss = loss + (1 - gain.sigmoid() if row["label"] else 2 * (1 - (-gain).sigmoid())) / len(rows)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.align.betta=1", "stages.align.betta: there is no such key. Did you mean beta?"),
        ("stages.align={use: 'kto.py:KtoLoss', train: x}", "is not a method"),
        ("stages.align.train=train.jsonl", "train.jsonl, line 1: `label` is None"),
    ],
)
def test_its_options_and_rows_are_checked(feedback, override, message):
    with pytest.raises(rl.UserError, match=re.escape(message)):
        rl.check("recipe.yaml", STAGE, override)
