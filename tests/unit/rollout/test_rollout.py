"""The recording policy and the environment runner. Replies are scripted ids; test_engine.py has real ones."""

import asyncio

import pytest

import rl
from rl.config.env import EnvConfig
from rl.core.sequences import Sequence
from rl.engine.protocol import Output, Sampling
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.policy import RecordingPolicy
from rl.rollout.runner import EnvRunner, GroupRequest, recording
from tests.support import models

USER = {"role": "user", "content": "hello"}
FORGETFUL = models.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.fixture(scope="module")
def renderer(tiny):
    return Renderer(ModelFiles(str(tiny)))


def letter_by_letter(renderer, text):
    """A spelling that the tokenizer would never choose."""
    return [i for letter in text for i in renderer.tokenizer.encode(letter, add_special_tokens=False)]


def scripted(renderer, *texts, ending=(models.EOS,), seen=None):
    replies = iter(texts)

    async def generate(context, sampling, seed, on_tokens=None):
        if seen is not None:
            seen.append((context, sampling, seed))
        ids = [*letter_by_letter(renderer, next(replies)), *ending]
        await asyncio.sleep(0)
        return Output("", ids, [-1.0] * len(ids), [0] * len(ids), "stop" if ending else "length")

    return generate


def two_turns(renderer, first):
    seen = []
    policy = RecordingPolicy(renderer, scripted(renderer, first, "world", seen=seen), Sampling(50), 500, 0)

    async def talk():
        reply = await policy.chat([USER])
        await policy.chat([USER, reply.message, USER])

    asyncio.run(talk())
    sequence = Sequence.of_calls(policy.calls)
    trained = [(p.ids[:t].tolist(), p.ids[t]) for p in sequence.paths for t in p.targets]
    assert trained == [
        (context + call.sampled_ids[:i], token)
        for (context, _, _), call in zip(seen, policy.calls, strict=True)
        for i, token in enumerate(call.sampled_ids)
    ]
    return policy.calls, sequence


@pytest.mark.parametrize("model", ["tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_sampled_tokens_are_never_encoded_again(renderer, model):
    if model != "tiny":
        renderer = Renderer(ModelFiles.find(model))
    eos = renderer.tokenizer.eos_token_id
    policy = RecordingPolicy(renderer, scripted(renderer, "hello world", "ok", ending=[eos]), Sampling(50), 500, 0)
    reply = asyncio.run(policy.chat([USER]))
    asyncio.run(policy.chat([USER, reply.message, USER]))
    first, second = policy.calls
    assert first.sampled_ids[:-1] != renderer.tokenizer.encode("hello world", add_special_tokens=False)
    assert (
        second.context_ids[: len(first.context_ids) + len(first.sampled_ids)] == first.context_ids + first.sampled_ids
    )
    assert renderer.decode(second.context_ids) == renderer.text(second.messages)


def test_the_learner_gets_the_sampled_ids_with_one_bos(renderer):
    calls, sequence = two_turns(renderer, "hello")
    assert len(sequence.paths) == 1
    assert calls[1].context_ids.count(models.BOS) == 1


def test_a_template_that_rewrites_history_trains_each_call_on_what_it_saw(tmp_path):
    renderer = Renderer(ModelFiles(str(models.save(tmp_path, template=FORGETFUL))))
    calls, sequence = two_turns(renderer, "<think>secret</think>hello")
    assert len(sequence.paths) == 2
    assert "secret" not in renderer.decode(calls[1].context_ids)


def test_a_model_without_a_template_gets_the_plain_text(tmp_path):
    renderer = Renderer(ModelFiles(str(models.save(tmp_path, "gpt2"))))
    assert renderer.decode(renderer.encode(renderer.text([USER])).ids) == "<s>hello"


def test_no_eos_is_added_and_a_stop_string_stays_in_the_ids(renderer):
    policy = RecordingPolicy(renderer, scripted(renderer, "one END", ending=()), Sampling(7, stop=("END",)), 99, 0)
    assert asyncio.run(policy.chat([USER])).text == "one "
    assert policy.calls[0].sampled_ids == letter_by_letter(renderer, "one END")


@pytest.mark.parametrize(
    ("text", "opened", "reasoning", "completion"),
    [
        ("plain", False, "", "plain"),
        ("<think>a</think>\n\nb", False, "a", "b"),
        ("a</think>b", True, "a", "b"),
        ("<think>the answer is 4", False, "the answer is 4", ""),
        ("the answer is 4", True, "the answer is 4", ""),
    ],
)
def test_the_completion_leaves_reasoning_out(text, opened, reasoning, completion):
    reply = rl.Reply(text, opened_reasoning=opened)
    assert (reply.reasoning, reply.completion) == (reasoning, completion)


class Scripted(rl.Env):
    async def run(self, task, policy):
        task.messages.append(USER)
        mode = task.data["mode"]
        if mode == "fan":
            await asyncio.gather(policy.chat(task.messages), policy.chat(task.messages, max_new_tokens=3))
            await policy.chat(task.messages, train=False)
            return {"messages": len(task.messages)}
        while mode == "ramble":
            task.messages.append((await policy.chat(task.messages)).message)
        reply = await policy.chat(task.messages)
        if reply.text == "offline":
            raise ConnectionError("no server")
        await asyncio.sleep(60 if reply.text == "slow" else 0)
        return {"number": int(reply.text)}


def play(renderer, mode, episodes, *texts, seen=None):
    config = EnvConfig(use=f"{__name__}:Scripted", graders={"g": "exact"}, timeout_s=1)
    request = GroupRequest("env", rl.Task("t", [], {"mode": mode}), episodes, Sampling(40), seed=5)
    policies = recording(renderer, 60, scripted(renderer, *texts, seen=seen), request)
    return asyncio.run(EnvRunner({"env": config}).run_group(request, policies))


def test_concurrent_calls_are_recorded_with_their_own_seeds(renderer):
    seen = []
    rollouts = play(renderer, "fan", 2, *"abcdef", seen=seen)
    assert len({seed for _, _, seed in seen}) == 6
    assert [sampling.max_new_tokens for _, sampling, _ in seen[:2]] == [40, 3]
    assert [rollout.episode.info for rollout in rollouts] == [{"messages": 1}] * 2
    assert [(len(a.episode.calls), len(a.trained_calls), a.episode.completion) for a in rollouts] == [
        (3, 2, "b"),
        (3, 2, "d"),
    ]


def test_running_out_of_context_truncates_the_episode(renderer):
    seen = []
    (rollout,) = play(renderer, "ramble", 1, *["hello"] * 20, seen=seen)
    assert rollout.episode.truncated and rollout.failure is None
    assert all(len(context) + sampling.max_new_tokens <= 60 for context, sampling, _ in seen)


def test_a_reply_is_blamed_for_breaking_the_environment_only_if_another_did_not(renderer):
    rollouts = play(renderer, "parse", 4, "7", "seven", "offline", "slow")
    assert [(bool(a.error), a.infrastructure_failed) for a in rollouts] == [
        (False, False),
        (True, False),
        (True, True),
        (True, False),
    ]
    assert all(rollout.infrastructure_failed for rollout in play(renderer, "parse", 2, "x", "y"))


def test_the_templates_end_of_turn_stops_a_base_model(tmp_path):
    folder = models.save(tmp_path, template=models.TEMPLATE.replace("<|end|>", "<|start|>"))
    renderer = Renderer(ModelFiles(str(folder)))
    assert renderer.tokenizer.convert_tokens_to_ids("<|start|>") in renderer.stop_ids
