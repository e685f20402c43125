"""The published chat templates in TRL's wheel, each on a small tokenizer that knows its special tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rl.config.chat import ChatConfig
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# What real tokenizers hold as one token. Tags that name a tool or an argument are ordinary text in all of them.
_SPECIAL = re.compile(
    r"<\|[^\s<>|{}']+\|>|<\|\w+>|<\w+\|>|<\uff5c[^\s<>\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|assistant|s)>|<(?:start|end)_of_\w+>"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


@functools.cache
def _vocabulary():
    """Its merges join line breaks, spaces and letters, so that a boundary in the wrong place would show."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator(["\n\n", "user assistant system the It is Sample First Second question"], trainer)
    return core.to_str()


def tokenizer(template):
    """Like a base model's, its EOS is not the token that ends a turn, unless the template writes `eos_token`."""
    core = Tokenizer.from_str(_vocabulary())
    core.add_special_tokens(sorted(set(_SPECIAL.findall(template))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def save(folder, template):
    tokenizer(template).save_pretrained(folder)
    return folder


def renderer(folder, template, **config):
    return Renderer(ModelFiles(str(save(folder, template))), ChatConfig(**config))
