"""Every chat template in TRL's wheel: what is trained, and what is read back."""

import asyncio
import dataclasses
import itertools
import re

import pytest
import xxhash
from llguidance import LLMatcher

import rl
from rl.core.forms import ReplyForm
from rl.core.sequences import Sequence
from rl.engine.protocol import Output, Sampling
from rl.methods.common.demonstrations import demonstration
from rl.models.chat import samples
from rl.models.drafts import Draft
from rl.rollout.gateway.request import Answer
from rl.rollout.policy import RecordingPolicy
from tests.support import templates

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# By the start of a template's name: what ends an answer, and what ends calls if that differs. Read off the templates.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [DEEPSEEK_END],
    "gemma": ["<end_of_turn>"],
    **dict.fromkeys(["gemma4", "diffusion_gemma"], ("<turn|>", "<|tool_response>")),
    "gemma4_v2": ["<turn|>"],
    "gemma4_v6": ["<turn|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    **dict.fromkeys(["idefics", "smolvlm"], ("<end_of_utterance>",)),
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": ["<eos>"],
    "muse": ["<|eot|>"],
    "olmo": ["<eos>|<|im_end|>"],
    **dict.fromkeys(["phi3", "phi4_mini"], ("<|end|>",)),
    "": ["<|im_end|>"],
}
NO_TEXT_BESIDE_CALLS = ("llama3_1", "llama3_1_training", "llama3_2", "llama3_2_training")


def weather(city: str, days: int = 1) -> str:
    """Tells the weather.

    Args:
        city: Where.
        days: How far ahead.
    """
    return f"Result for {city}"


TOOLS = [rl.Tool.of(weather).schema]
CALLS = [
    rl.ToolCall("weather", {"city": "Oslo", "days": 2}, "call_1"),
    rl.ToolCall("weather", {"city": "007"}, "call_2"),
]


def conversation(turns, system, reasoning, tools):
    def reply(number, text="", calls=()):
        thought = f"Thought {number}."
        message = {"role": "assistant", "content": text, "tool_calls": [call.to_json() for call in calls]}
        if reasoning == "inline":
            return message | {"content": f"<think>\n{thought}\n</think>\n\n{text}"}
        return message | {"reasoning_content": thought} if reasoning else message

    messages = [{"role": "system", "content": "System text."}] if system else []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"User text {turn}."})
        if tools:
            messages.append(reply(f"{turn}a", calls=CALLS))
            messages += [{"role": "tool", "tool_call_id": call.id, "content": f"Tool text {call.id}"} for call in CALLS]
        messages.append(reply(f"{turn}b", f"Answer {turn}."))
    return messages


def trained_replies(renderer, row):
    """Each run of trained tokens as ids, with the text before it."""
    for path in demonstration("row", row, renderer).paths:
        ids, targets = path.ids.tolist(), path.targets.tolist()
        for _, run in itertools.groupby(enumerate(targets), lambda pair: pair[1] - pair[0]):
            positions = [position for _, position in run]
            start = positions[0]
            for position in positions:
                if ids[position] in renderer.stop_ids or position == positions[-1]:
                    yield renderer.decode(ids[:start]), ids[start : position + 1]
                    start = position + 1


@pytest.fixture(scope="module", params=templates.NAMES)
def published(request, tmp_path_factory):
    return request.param, templates.renderer(tmp_path_factory.mktemp("template"), templates.source(request.param))


def test_only_replies_are_trained_and_each_is_read_back(published):
    name, renderer = published
    ends = ENDS[max((start for start in ENDS if name.startswith(start)), key=len)]
    renderer.require_readable(calls=True)
    for turns, system, reasoning, tools in itertools.product((1, 2), (0, 1), ("", "field", "inline"), (0, 1)):
        row = {"messages": conversation(turns, system, reasoning, tools), "tools": TOOLS if tools else None}
        replies = []
        for context, ids in trained_replies(renderer, row):
            assert not re.search("System text|User text|Tool text|Tells the", renderer.decode(ids))
            assert ("User text" in context) and ("System text" in context) == bool(system)
            assert ("Tells the weather" in context) == bool(tools)
            reply = renderer.parse(rl.Reply(renderer.reply_text(ids), tools=row["tools"]), context)
            end = ends[-1] if reply.tool_calls else ends[0]
            assert renderer.decode(ids[-1:]) in re.split(r"(?<=>)\|(?=<)", end)
            replies.append(reply)

        assert [(c.name, c.arguments) for reply in replies for c in reply.tool_calls] == [
            (call.name, call.arguments) for call in CALLS * turns * tools
        ]
        assert [reply.completion.strip() for reply in replies if not reply.tool_calls] == [
            f"Answer {turn}." for turn in range(turns)
        ]
        thoughts = [f"Thought {turn}{part}." for turn in range(turns) for part in ("ab" if tools else "b")]
        assert [reply.reasoning for reply in replies if reply.reasoning] == (thoughts if reasoning else [])
        assert "Tool text call_2" in context or not tools


def test_text_beside_a_call_is_trained_or_refused(published):
    name, renderer = published
    messages = conversation(1, False, "field", True)
    messages[1]["content"] = "I will look."
    row = {"messages": messages, "tools": TOOLS}
    if name in NO_TEXT_BESIDE_CALLS:
        with pytest.raises(rl.UserError, match="no place for text beside a tool call"):
            demonstration("row", row, renderer)
        return
    (_, first), *_, (_, last) = trained_replies(renderer, row)
    assert all(text in renderer.decode(first) for text in ("Thought 0a.", "I will look.", "Oslo"))
    assert "Answer 0." in renderer.decode(last) and "I will look." not in renderer.decode(last)


def test_an_agent_runs_the_calls_that_the_template_writes(published):
    _, renderer = published
    messages = conversation(1, True, "", True)
    script = [ids for _, ids in trained_replies(renderer, {"messages": messages, "tools": TOOLS})]

    async def generate(context, sampling, seed):
        ids = script.pop(0)
        return Output("", ids, [-1.0] * len(ids), [0] * len(ids), "stop")

    class Agent(rl.AgentEnv):
        pass

    policy = RecordingPolicy(renderer, generate, Sampling(999), 99_999, 0)
    info = asyncio.run(Agent(tools=[f"{__name__}:weather"]).run(rl.Task("t", messages[:2]), policy))
    assert (info["completion"].strip(), info["tool_calls"], info["tool_errors"]) == ("Answer 0.", 2, 0)
    last = renderer.decode(policy.calls[-1].context_ids)
    assert last.count("Result for Oslo") == last.count("Result for 007") == 1
    assert sum(len(path.targets) for path in Sequence.of_calls(policy.calls).paths) == sum(
        len(call.sampled_ids) for call in policy.calls
    )


def allows(renderer, grammar, ids):
    matcher = LLMatcher(renderer.grammars.vocabulary, grammar, log_level=0)
    return matcher.try_consume_tokens(ids[:-1]) == len(ids) - 1 and matcher.is_accepting()


@pytest.mark.parametrize("reasoning", ["", "Thought <b>.\nMore."])
def test_a_grammar_allows_what_the_template_writes_in_its_form_and_nothing_else(published, reasoning):
    _, renderer = published
    if reasoning and not (renderer.template.dialect.markers or renderer.template.dialect.reasoning_field):
        return
    tools = [*TOOLS, {"type": "function", "function": {"name": "weather2"}}]

    def is_allowed(form, text="", call=None):
        message = samples.reply(text, reasoning, [call] if call else None)
        ((context, _),) = trained_replies(renderer, {"messages": [samples.USER, message], "tools": tools})
        if call:  # Where a format spells out an id, the grammar chooses it.
            call = dataclasses.replace(call, id=xxhash.xxh64_hexdigest(context.encode())[:9])
            message = samples.reply(text, reasoning, [call])
        ((_, ids),) = trained_replies(renderer, {"messages": [samples.USER, message], "tools": tools})
        grammar = renderer.grammars.grammar(form, tools, context)
        assert not (call and allows(renderer, grammar, ids[:-4])), "a call may end unfinished"
        return allows(renderer, grammar, ids)

    schema = {"type": "object", "properties": {"name": {"type": "integer"}}}
    answer, call, either = ReplyForm(schema), ReplyForm(tools=("weather",)), ReplyForm(schema, ("weather",))
    assert is_allowed(answer, '{"name": 1}') and is_allowed(either, '{"name": 1}')
    assert not is_allowed(answer, '{"name": "b"}') and not is_allowed(answer, "No.") and not is_allowed(call, "No.")
    assert is_allowed(call, call=CALLS[0]) and is_allowed(either, call=CALLS[1])
    assert not is_allowed(call, call=rl.ToolCall("weather2")) and not is_allowed(answer, call=CALLS[0])


def test_what_is_streamed_of_a_reply_is_never_taken_back(published):
    name, renderer = published
    messages = conversation(1, False, "field", True)
    messages[1]["content"] = "" if name in NO_TEXT_BESIDE_CALLS else "I will look."
    messages[-1]["content"] = "It is 3 \u00b0C, so a < b and [1] holds.\nBye now."
    for context, ids in trained_replies(renderer, {"messages": messages, "tools": TOOLS}):
        answer = Answer.of(renderer.parse(rl.Reply(renderer.reply_text(ids), tools=TOOLS), context))
        drafts = [Draft(renderer, context, 0, TOOLS, (), ids[:count]).settled() for count in range(len(ids))]
        for reasoning, content in drafts:
            assert answer.reasoning.startswith(reasoning) and answer.content.lstrip().startswith(content.lstrip())
    assert "holds." in drafts[-3].content and len({draft.reasoning for draft in drafts}) > 4
