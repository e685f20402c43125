"""Which tokens of a demonstration are learned, and a whole supervised run."""

import pytest

from rl.core.errors import UserError
from rl.methods.common.demonstrations import demonstration
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.workflows.loading import load_recipe
from rl.workflows.stage import prepare_stage
from tests.support import models
from tests.support.helpers import write_rows

CHAT = [
    {"role": "system", "content": "think"},
    {"role": "user", "content": "What is 2 + 3?"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 2}'}}]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "It is 5."},
]


def learned(renderer, row):
    sequence = demonstration("rows, line 1", row, renderer)
    return [renderer.decode(path.ids[path.targets].tolist()) for path in sequence.paths]


def test_only_the_assistants_tokens_are_targets_tool_calls_included(tmp_path):
    renderer = Renderer(ModelFiles(str(models.save(tmp_path, template=models.WITH_TOOLS))))
    assert learned(renderer, {"messages": CHAT}) == ['<call>add {"a": 2}<|end|>It is 5.<|end|>']
    assert learned(renderer, {"prompt": CHAT[:4], "completion": CHAT[4:]}) == ["It is 5.<|end|>"]
    assert learned(renderer, {"prompt": "hello", "completion": 7}) == ["7<|end|>"]


def test_a_template_without_tools_learns_calls_as_a_rollout_would_parse_them(tiny):
    (text,) = learned(Renderer(ModelFiles(str(tiny))), {"messages": CHAT})
    assert text == '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call><|end|>It is 5.<|end|>'


def test_a_model_without_a_template_learns_the_completion_and_to_stop(tmp_path):
    renderer = Renderer(ModelFiles(str(models.save(tmp_path, "gpt2"))))
    assert learned(renderer, {"prompt": "hello", "completion": " world"}) == [" world<|end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, CHAT[4]]}, "a part of type image"),
        ({"messages": CHAT[:2]}, "no reply"),
        ({"text": "hello"}, "but this row has: text"),
        ({"messages": ["hello"]}, "not a list of messages"),
    ],
)
def test_rows_that_would_teach_the_wrong_thing_are_refused(tiny, row, message):
    with pytest.raises(UserError, match=f"rows, line 1: .*{message}"):
        learned(Renderer(ModelFiles(str(tiny))), row)


def test_reasoning_is_learned_in_tags_where_the_template_has_no_place_for_it(tiny):
    row = {"messages": [CHAT[1], CHAT[4] | {"reasoning_content": "Add."}]}
    assert learned(Renderer(ModelFiles(str(tiny))), row) == ["<think>Add.</think>It is 5.<|end|>"]


def test_stray_reasoning_tags_are_learned_if_the_template_keeps_them(tiny):
    reply = "7 <think>63</think> or <think>67"
    assert learned(Renderer(ModelFiles(str(tiny))), {"prompt": "Q", "completion": reply}) == [f"{reply}<|end|>"]


def test_a_sampled_row_that_the_template_garbles_is_left_out_unless_all_are(project):
    def read(*lines):
        write_rows(project / "chats.jsonl", lines)
        return prepare_stage(load_recipe("recipe.yaml", ["model=model", "stages.sft={use: sft, train: chats.jsonl}"]))

    models.save(project / "model", template=models.TEMPLATE.replace("m.content", "m.content | replace('Add.', '')"))
    whole, garbled = {"messages": CHAT}, {"messages": [CHAT[1], CHAT[4] | {"content": "Add. It is 5."}]}
    sampled = garbled | {"labelled_by": "model"}
    prepared = read(whole, sampled)
    assert len(prepared.examples) == 1 and "left out 1 model-labelled" in "".join(prepared.warnings)
    for lines in ((whole, garbled), (sampled,)):
        with pytest.raises(UserError, match="would not be learned"):
            read(*lines)
