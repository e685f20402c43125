"""Forms of replies that TRL's templates lack, argument types, and the choice of a parser."""

import itertools

import pytest

import rl
from rl.cli import main
from rl.methods.common.demonstrations import demonstration
from rl.models.files import ModelFiles
from rl.models.parsing.arguments import Signatures
from rl.models.rendering import Renderer
from tests.support import models, templates
from tests.support.helpers import write
from tests.unit.models.test_published_templates import CALLS, TOOLS, conversation, trained_replies

USER = {"role": "user", "content": "User text."}


def template_with(call, opening="<think>", closing="</think>"):
    """`call` is Jinja for one call `c`, whose function is `f`."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
        f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{call}{{% endfor %}}<|end|>{{% endfor %}}{{% if add_generation_prompt %}}<|start|>assistant\n{{% endif %}}"
    )


def each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


JSON_CALL = "<|do|>{{ f.name }}<|with|>{{ f.arguments | tojson }}<|done|>"
INVENTED = {
    "name, then JSON": JSON_CALL,
    "one object": '<|do|>{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}<|done|>',
    "attributes": '<use tool="{{ f.name }}">' + each_argument('<arg key="{{ k }}">{{ v }}</arg>') + "</use>",
    "keys and values": "<|do|>{{ f.name }}" + each_argument("<|key|>{{ k }}<|value|>{{ v }}<|next|>") + "<|done|>",
}
UNREADABLE = template_with("<|do|>{{ f.name }}" + each_argument("|{{ k | reverse }}={{ v | tojson }}") + "<|done|>")


def first_reply(renderer, reasoning=""):
    row = {"messages": conversation(1, False, reasoning, True), "tools": TOOLS}
    context, ids = next(trained_replies(renderer, row))
    return renderer.parse(rl.Reply(renderer.reply_text(ids), tools=TOOLS), context)


@pytest.mark.parametrize("call", INVENTED.values(), ids=INVENTED)
def test_a_format_that_nobody_published_is_read_from_its_template(tmp_path, call):
    renderer = templates.renderer(tmp_path, template_with(call, "<|ponder|>", "<|speak|>"))
    renderer.require_readable(calls=True)
    reply = first_reply(renderer, "field")
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [(c.name, c.arguments) for c in CALLS]
    assert reply.reasoning == "Thought 0a." and "Thought" not in reply.completion


@pytest.mark.parametrize(
    ("text", "call_id"),
    [
        ('[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]', "a1b2c3d4e"),
        ('[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}', "a1b2c3d4e"),
        (
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:7<|tool_call_argument_begin|>"
            '{"city": "Oslo"}<|tool_call_end|><|tool_calls_section_end|>',
            "functions.weather:7",
        ),
    ],
)
def test_an_id_that_the_model_wrote_is_kept(text, call_id):
    assert rl.Reply(text, tools=TOOLS).tool_calls == [rl.ToolCall("weather", {"city": "Oslo"}, call_id)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["3.9", "3.10"]}, "3.10", "3.10"),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"$ref": "#/$defs/Loop"}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        (True, "[1]", [1]),
        (True, "3.10", "3.10"),
    ],
)
def test_the_schema_decides_the_type_of_an_unquoted_argument(schema, text, value):
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    tool = {"name": "t", "parameters": {"properties": {"x": schema}, "$defs": definitions}}
    typed = Signatures([tool]).typed("t", "x", text)
    assert (typed, type(typed)) == (value, type(value))


def test_a_model_that_does_not_reason_may_quote_the_tags(tmp_path):
    renderer = templates.renderer(tmp_path, templates.source("qwen2_5"))
    for text in ("Write <think> first.", "It ends with </think>, always."):
        reply = renderer.parse(rl.Reply(text), renderer.text([USER]))
        assert (reply.reasoning, reply.completion, reply.message["content"]) == ("", text, text)


def test_reasoning_that_the_prompt_opened_returns_with_its_opening_tag(tmp_path):
    prompt = "<|start|>assistant\n{% endif %}"
    renderer = templates.renderer(tmp_path, models.TEMPLATE.replace(prompt, prompt.replace("\n", "\n<think>")))
    reply = renderer.parse(rl.Reply("Hm.</think>Four."), renderer.text([USER]))
    assert (reply.reasoning, reply.completion) == ("Hm.", "Four.")
    assert "<think>Hm.</think>Four." in renderer.text([USER, reply.message, USER])


def test_a_template_without_a_system_role_gets_no_system_message(tmp_path):
    renderer = templates.renderer(tmp_path, templates.source("gemma"))
    text = renderer.text([{"role": "system", "content": "Be brief."}, USER], TOOLS)
    assert text.count("<start_of_turn>") == 2 and "system" not in text and "Be brief." in text


def test_a_system_message_that_moves_to_the_last_turn_is_not_trained(tmp_path):
    """As in Mistral-Nemo's template, a conversation with a reply does not begin with the prompt for that reply."""
    renderer = templates.renderer(
        tmp_path,
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
    )
    paths = demonstration("row", {"messages": conversation(2, True, "", False)}, renderer).paths
    assert [renderer.decode(path.ids[path.targets].tolist()) for path in paths] == ["Answer 0.<eos>", "Answer 1.<eos>"]
    assert all("System text." in renderer.decode(path.ids.tolist()) for path in paths)


def test_the_tokenizers_own_response_template_comes_first(tmp_path):
    from trl.chat_template_utils import add_response_schema

    add_response_schema(templates.tokenizer(templates.source("qwen3"))).save_pretrained(tmp_path)
    renderer = Renderer(ModelFiles(str(tmp_path)))
    reply = first_reply(renderer, "field")
    assert renderer.round_trip.name == "tokenizer" and reply.reasoning == "Thought 0a."
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [(c.name, c.arguments) for c in CALLS]
    malformed = rl.Reply('<tool_call>{"name": </tool_call>', tools=TOOLS)
    (broken,) = renderer.parse(malformed, renderer.text([USER])).tool_calls
    assert broken.error


PARSER = r"""
import json
import re

def parse(text, context, tools):
    calls = []
    for body in re.findall(r"<\|do\|>(.*?)<\|done\|>", text):
        name, *pairs = body.split("|")
        arguments = {key[::-1]: json.loads(value) for key, _, value in (pair.partition("=") for pair in pairs)}
        calls.append({"function": {"name": name, "arguments": arguments}})
    reasoning, _, content = text.partition("<|do|>")[0].removeprefix("<think>").rpartition("</think>")
    return {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
"""
AGENT = [
    "model=model",
    "envs.toy.use=tools",
    "envs.toy.train=train.jsonl",
    "envs.toy.tools=[tests.unit.models.test_published_templates:weather]",
]


def test_a_recipe_with_tools_is_refused_if_its_calls_would_be_lost(project, capsys):
    models.save(project / "model", template=UNREADABLE)
    assert main(["check", "recipe.yaml", "model=model"]) == 0
    assert main(["check", "recipe.yaml", *AGENT]) == 2
    error = capsys.readouterr().err
    assert all(part in error for part in ("tool calls cannot be read back", "rollout.parser", "tools_as_text"))
    assert main(["check", "recipe.yaml", *AGENT, "rollout.tools_as_text=true"]) == 0


def test_a_plugin_reads_what_no_parser_of_ours_can(project, capsys):
    models.save(project / "model", template=UNREADABLE)
    write(project / "mine.py", PARSER)
    assert main(["check", "recipe.yaml", *AGENT]) == 2
    assert main(["check", "recipe.yaml", *AGENT, "rollout.parser=mine.py:parse"]) == 0, capsys.readouterr().err


@pytest.mark.parametrize(("parser", "status"), [("auto", 0), ("builtin", 0), ("tokenizer", 2), ("hermez", 2)])
def test_a_parser_can_be_named(project, capsys, parser, status):
    assert main(["check", "recipe.yaml", f"rollout.parser={parser}"]) == status
    assert ("auto" in capsys.readouterr().err) == bool(status)


def hermes(city):
    return rl.testing.tool_call("weather", city=city)


@pytest.mark.parametrize(
    ("text", "cities"),
    [
        ("<think>a</think>" + hermes("a </think> b"), ["a </think> b"]),
        ("<think>a</think>" + hermes("<think>"), ["<think>"]),
        (f"<think>Perhaps {hermes('a')}</think>No.", []),
        (hermes("<tool_call></tool_call>"), ["<tool_call></tool_call>"]),
        ("There is also <function=x> in some models.\n" + hermes("a"), ["a"]),
        ("<tool_call>weather<arg_key>city</arg_key><arg_value>a</tool_call>" + hermes("b"), [None, "b"]),
        (
            "<tool_call><function=weather><parameter=city>a</function></tool_call>"
            "<tool_call><function=weather><parameter=city>b</parameter></function></tool_call>",
            [None, "b"],
        ),
        ('<|channel|>commentary to=functions.weather json{"city": "a"}', [None]),
        ('[weather(city=r"\\d" "+"), weather(city="b", days=0x10)]', ["\\d+", "b"]),
        ("<function=weather>x</function>y" * 5000, [None] * 16),
    ],
    ids=itertools.count(),
)
def test_a_call_is_read_or_reported_but_never_lost_or_merged(text, cities):
    assert [call.arguments.get("city") for call in rl.Reply(text, tools=TOOLS).tool_calls] == cities


def test_what_a_response_template_passes_over_is_still_read(tmp_path):
    from trl.chat_template_utils import add_response_schema

    add_response_schema(templates.tokenizer(templates.source("gptoss"))).save_pretrained(tmp_path)
    renderer = Renderer(ModelFiles(str(tmp_path)))
    text = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
    (call,) = renderer.parse(rl.Reply(text, tools=TOOLS), renderer.text([USER])).tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "llama3_1", "qwen3"])
def test_tools_as_text_suits_any_template(tmp_path, name):
    assert templates.renderer(tmp_path, templates.source(name), tools_as_text=True).round_trip.call_fault is None


def learned(renderer, **reply):
    (path,) = demonstration("row", {"messages": [USER, {"role": "assistant", **reply}]}, renderer).paths
    return renderer.decode(path.ids[path.targets].tolist())


def test_a_block_that_the_template_opens_in_every_turn_is_closed_once(tmp_path):
    opens = models.TEMPLATE.replace("{{ m.content }}", "{{ '<think>' if m.role == 'assistant' }}{{ m.content }}")
    renderer = templates.renderer(tmp_path, opens.replace("assistant\n{% endif", "assistant\n<think>{% endif"))
    assert learned(renderer, content="Four.") == "</think>Four.<|end|>"
    assert learned(renderer, content="Four.", reasoning_content="Hm.") == "Hm.</think>Four.<|end|>"


def test_an_answer_may_quote_the_tags_beside_its_reasoning(tmp_path):
    renderer, answer = templates.renderer(tmp_path, templates.source("qwen3")), "Use <think> and </think> tags."
    assert learned(renderer, content=answer, reasoning_content="Hm.") == f"<think>\nHm.\n</think>\n\n{answer}<|im_end|>"


def test_calls_that_only_their_ids_name_are_read_where_results_have_names(tmp_path):
    call = (
        "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
        "{{ f.arguments | tojson }}<|tool_call_end|><|tool_calls_section_end|>"
    )
    renderer = templates.renderer(tmp_path, template_with(call).replace("{{ m.role }}", "{{ m.name or m.role }}"))
    assert [call.id for call in first_reply(renderer).tool_calls] == ["functions.weather:0", "functions.weather:1"]


def test_the_system_message_is_still_there_after_a_result(tmp_path):
    last_only = "{% if m.role == 'user' and loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}"
    template = template_with(JSON_CALL).replace("in messages %}", "in messages if m.role != 'system' %}")
    renderer = templates.renderer(tmp_path, template.replace("{{ m.content }}", last_only))
    assert "System text." in renderer.text(conversation(1, True, "", True)[:-1], TOOLS)


def test_an_answer_that_the_template_would_take_apart_is_refused(tmp_path):
    renderer = templates.renderer(tmp_path, templates.source("qwen3"))
    with pytest.raises(rl.UserError, match="leaves out part of this reply"):
        learned(renderer, content="Use <think> and </think> tags.")
