"""The shapes of published models, as folders that hold only a config.json."""

import transformers

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN3 = {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_TIED = {"tie_word_embeddings": True}
SHAPES = {
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8), _QWEN3),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), _QWEN3 | _EXPERTS),
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2), {"vocab_size": 151936} | _TIED),
    "Qwen2.5-7B": ("qwen2", (3584, 18944, 28, 28, 4), {"vocab_size": 152064}),
    "Qwen2.5-32B": ("qwen2", (5120, 27648, 64, 40, 8), {"vocab_size": 152064}),
}


def config(name, **changes):
    kind, sizes, others = SHAPES[name]
    return transformers.AutoConfig.for_model(kind, **dict(zip(_KEYS, sizes, strict=True)) | others | changes)


def save(folder, name, **changes):
    config(name, **changes).save_pretrained(folder / name)
    return folder / name
