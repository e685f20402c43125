"""Tiny random models with a real tokenizer, and plain transformers as the reference for them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

BOS, EOS, SECOND_EOS = 0, 1, 2
VOCABULARY = 384
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

WITH_TOOLS = TEMPLATE.replace("{% for m in", "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in").replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}"
    "{% endfor %}",
)
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.05,
    "attention_dropout": 0.3,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
SMALL = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
"""The model of the stored runs."""
_WINDOWED = {
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 32,
}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "gemma2": ("gemma2", _WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _WINDOWED),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


def tokenizer(template=TEMPLATE):
    """Byte-level BPE that adds BOS by itself, as Llama's does. Its pad token is EOS."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "<|end|>", "<|halt|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = "user assistant system What is the answer to this question hello world think number guess higher lower"
    core.train_from_iterator([words, *words.split(), " ".join(map(str, range(100)))], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=template,
    )


def build(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    if family == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=VOCABULARY,
            n_embd=128,
            n_layer=2,
            n_head=4,
            bos_token_id=BOS,
            eos_token_id=EOS,
            initializer_range=0.05,
        )
    else:
        kind, options = FAMILIES[family]
        config = transformers.AutoConfig.for_model(kind, **_SIZES | options | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save(folder, family="llama", template=TEMPLATE, **changes):
    build(family, **changes).save_pretrained(folder)
    tokenizer(None if family == "gpt2" else template).save_pretrained(folder)
    # Penalties and truncation that an engine must ignore, and a second EOS that it must obey.
    planted = {
        "eos_token_id": [EOS, SECOND_EOS],
        "do_sample": True,
        "repetition_penalty": 1.8,
        "top_k": 5,
        "temperature": 0.3,
    }
    (folder / "generation_config.json").write_text(json.dumps(planted))
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def logprobs(model, context, sampled, temperature=1.0):
    """Each sampled token's log-probability, from one plain sequence."""
    ids = torch.tensor([[*context, *sampled]], device=model.device)
    logits = model(ids, use_cache=False).logits[0, len(context) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(context) :, None])[:, 0]


def perturb(model, seed, match="", scale=0.03):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if match in name:
            parameter.data += scale * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model
