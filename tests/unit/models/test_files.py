"""Finding a model's tokenizer, template and stop ids, wherever its publisher put them."""

import base64
import json
import sys

import pytest
import transformers

from rl.core.errors import UserError
from rl.models.files import ModelFiles, head_shapes, heads_of, pad_id
from tests.support import models

CHAT = [{"role": "user", "content": "hello 12"}, {"role": "assistant", "content": "hello"}]
OWN_TEMPLATE = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}</s>{% endfor %}"


@pytest.fixture
def mistral(tmp_path):
    """A Mistral folder whose only tokenizer file is tekken.json."""
    pytest.importorskip("mistral_common")
    pieces = [*(bytes([byte]) for byte in range(256)), b"he", b"ll", b"hell", b"hello"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    settings = {
        "pattern": r" ?\p{L}+|\p{N}|[^\p{L}\p{N}]",
        "num_vocab_tokens": len(pieces),
        "default_vocab_size": len(pieces) + 100,
        "default_num_special_tokens": 100,
        "version": "v7",
    }
    models.build("mistral3", eos_token_id=2).save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text(json.dumps({"config": settings, "vocab": vocabulary}))
    return tmp_path


def test_tekken_alone_gives_the_ids_that_mistrals_own_library_does(mistral, tmp_path_factory):
    own = transformers.AutoTokenizer.from_pretrained(mistral, mistral_format=True)
    files = ModelFiles.find(str(mistral))
    tokenizer, prompt = files.tokenizer(), [*CHAT, CHAT[0]]
    text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert ids == own.apply_chat_template(prompt)["input_ids"] and tokenizer.decode(ids) == text
    assert tokenizer.encode("hello é") == own.encode("hello é")
    assert files.stop_ids(tokenizer) == [2] and tokenizer.added_tokens_decoder[3].content == "[INST]"

    tokenizer.save_pretrained(export := tmp_path_factory.mktemp("export"))
    again = ModelFiles.find(str(export), weights=False).tokenizer()
    assert (again.chat_template, again.encode("hello é")) == (tokenizer.chat_template, tokenizer.encode("hello é"))


@pytest.mark.parametrize("has_converted_tokenizer", [False, True])
def test_a_template_beside_tekken_comes_before_a_generated_one(mistral, has_converted_tokenizer):
    if has_converted_tokenizer:
        ModelFiles(str(mistral)).tokenizer().save_pretrained(mistral)
    (mistral / "chat_template.jinja").write_text(OWN_TEMPLATE)
    tokenizer = ModelFiles.find(str(mistral)).tokenizer()
    assert tokenizer.apply_chat_template(CHAT[1:])["input_ids"] == [1, 3, 359, 2]


def test_tekken_without_a_template_or_mistral_common_is_refused(mistral, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistral_common.integrations.chat_templates.chat_templates", None)
    with pytest.raises(UserError, match=r"no chat template(.|\n)*chat_template.jinja"):
        ModelFiles(str(mistral)).tokenizer()


def test_weights_only_in_mistrals_own_format_are_refused(mistral):
    (mistral / "model.safetensors").rename(mistral / "consolidated.safetensors")
    with pytest.raises(UserError, match="Mistral's own format"):
        ModelFiles.find(str(mistral))


def test_a_template_is_read_from_the_processors_file_unless_the_tokenizer_has_one(tmp_path):
    models.save(tmp_path, template=None)
    assert not ModelFiles(str(tmp_path)).tokenizer().chat_template
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": OWN_TEMPLATE}))
    assert ModelFiles(str(tmp_path)).tokenizer().chat_template == OWN_TEMPLATE
    models.tokenizer().save_pretrained(tmp_path)
    assert ModelFiles(str(tmp_path)).tokenizer().chat_template == models.TEMPLATE


def test_a_tokenizer_is_enough_where_no_weights_are_asked_for(tmp_path):
    with pytest.raises(UserError, match="holds no tokenizer"):
        ModelFiles.find(str(tmp_path), weights=False)
    models.tokenizer().save_pretrained(tmp_path)
    files = ModelFiles.find(str(tmp_path), weights=False)
    assert files.stop_ids(files.tokenizer()) == [models.EOS]
    with pytest.raises(UserError, match="holds no weights"):
        ModelFiles.find(str(tmp_path))
    with pytest.raises(UserError, match="holds no weights"):
        files.folder()


def test_a_model_with_a_tower_gives_the_facts_of_its_text_decoder(tmp_path):
    files = ModelFiles.find(str(models.save_with_tower(tmp_path, "gemma4", eos_token_id=[1, 7], pad_token_id=9)))
    config, tokenizer = files.config(), files.tokenizer()
    assert files.stop_ids(tokenizer) == [models.EOS, models.SECOND_EOS, 7]
    assert pad_id(config, tokenizer) == 9
    assert head_shapes(config) == [(4, 2, 32), (4, 2, 64)] and heads_of(config) == (4, 2, 64)
