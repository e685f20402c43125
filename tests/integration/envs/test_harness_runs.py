"""The official clients as harnesses of a whole run, with a real engine and learner."""

import pytest

import rl
from tests.support import clients
from tests.support.helpers import write_rows
from tests.support.runs import events, rows


@pytest.mark.parametrize(
    "where", [("runtime=local",), pytest.param(("runtime=ray", "rollout.backend=vllm"), marks=pytest.mark.long)]
)
def test_every_client_trains_on_what_was_sampled(project, where):
    prompts = [f"{name} {manner}" for name in clients.CLIENTS for manner in ("whole", "streamed")]
    write_rows(project / "train.jsonl", [{"question": prompt} for prompt in prompts])
    harness = f"use: harness, function: '{clients.__file__}:named_in_prompt'"
    env = f"envs.toy={{{harness}, train: train.jsonl, graders: {{digits: 'my_graders.py:digits'}}}}"
    sizes = f"algorithm={{group_size: 2, groups_per_step: {len(prompts)}}}", "rollout.max_new_tokens=90"
    run = rl.train("recipe.yaml", env, *sizes, "steps=1", *where)
    (step,), episodes = rows(run.path, "metrics"), list(run.episodes())
    assert step["episodes"] == 2 * len(prompts) and step["failed_episodes"] == 0
    assert not events(run.path, "failure")  # Although the Agents SDK raises an error at a reply that is cut off.
    # The forced call agrees only if the learner renormalises over what the grammar allowed.
    assert step["trained_tokens"] > 1000 and step["logprob_gap"] < 1e-4
    for episode in episodes:
        first, second = episode["calls"]
        whole = first["context_ids"] + first["sampled_ids"]
        assert second["context_ids"][: len(whole)] == whole and second["messages"][-1]["content"].startswith("Sum: ")


def test_a_harness_whose_first_request_is_too_long_stops_the_run_with_that_cause(project):
    env = f"envs.toy={{use: harness, function: '{clients.__file__}:chat', train: train.jsonl, graders: {{c: math}}}}"
    with pytest.raises(
        rl.RunError, match=r"first request is too long: the context has \d+ tokens, .*max_seq_len is 64"
    ):
        rl.train("recipe.yaml", env, "runtime=local", "rollout.max_seq_len=64")
