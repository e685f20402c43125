"""A whole run on vLLM, with tools, a prune, sub-agents, a summary, a forgetful template and an outside harness."""

import os

import pytest

from tests.support import agents
from tests.support.helpers import ROOT, write
from tests.support.runs import episodes_of, rows, token_metrics_of, train

HARNESS = """
from openai import OpenAI

def solve(prompt, base_url, api_key):
    client, messages = OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": prompt}]
    for _ in range(2):
        reply = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=6)
        messages += [reply.choices[0].message, {"role": "user", "content": "think"}]
"""


@pytest.mark.long
def test_the_learner_trains_exactly_what_the_policy_sampled(project):
    pytest.importorskip("vllm")
    model = agents.teach(project / "model")
    write(project / "outside.py", HARNESS)
    write(
        project / "recipe.yaml",
        f"""
        model: {model}
        run_dir: run
        steps: 2
        frozen:
          helper: {{model: {model}, max_new_tokens: 8, threads: 1}}
        envs:
          inside: {{use: "tests.support.agents:Everything", dedupe: none, graders: {{digits: "my_graders.py:digits"}}}}
          outside:
            use: harness
            function: outside.py:solve
            train: train.jsonl
            graders: {{digits: "my_graders.py:digits"}}
        algorithm: {{group_size: 8, groups_per_step: 2, entropy: 1e-3}}  # With that, no episode is skipped.
        rollout: {{backend: vllm, max_new_tokens: 60, max_staleness: 0, threads: 1}}
        learner: {{lr: 1e-5, threads: 1}}
        """,
    )
    train(project, env=os.environ | {"PYTHONPATH": str(ROOT)})
    for row in rows(project / "run", "metrics"):
        episodes = episodes_of(project / "run", row["step"])
        calls = [call for episode in episodes for call in episode["calls"]]
        assert row["trained_tokens"] == sum(len(call["sampled_ids"]) for call in calls)
        assert row["logprob_gap"] < 1e-3 and row["failed_episodes"] == 0
        whole = [e for e in episodes if e["info"].get("summaries") and e["info"]["subagents"] == 2]
        assert any("Removed 1." in str(e) and "<think>" in e["calls"][0]["text"] for e in whole)
        assert all(len(e["calls"]) == e["info"]["turns"] + e["info"]["summaries"] for e in whole)
        for episode in whole:
            starts = [episode["calls"][own["call"]]["text"] for own in episode["info"]["delegations"]]
            assert len(starts) == 2 and all("delegate(" in text for text in starts)
        lines = token_metrics_of(project / "run", row["step"])
        for line, episode in zip(lines, episodes, strict=True):
            sampled = [value for call in episode["calls"] for value in call["logprobs"]]
            assert line["logprobs"] == pytest.approx(sampled, abs=1e-3)
        outside = [e for e in episodes if e["env"] == "outside"]
        assert {len(e["calls"]) for e in outside} == {2}
