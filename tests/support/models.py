"""Tiny random models with a real tokenizer, and plain transformers as the reference for them."""

import copy
import json
from pathlib import Path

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
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    # vLLM's kernels for CPUs take no other size of head.
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_QWEN3_5_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_GEMMA4 = {
    # The last two layers use the keys and values of the first two.
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 30.0,
}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    # As in the larger models, full attention uses its keys as values, and layers have no inputs of their own.
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
_MINISTRAL3 = {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 64.0,
        "original_max_position_embeddings": 16,  # Queries are scaled up beyond this position.
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_LLAMA4 = {
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 16,
    "floor_scale": 8,
    "interleave_moe_layer_step": 2,
    "intermediate_size_mlp": 128,
    "num_local_experts": 4,
}
_GPT_OSS = {
    "sliding_window": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
}
RECENT = {
    "qwen3_5": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN3_5_EXPERTS),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS),
    "mistral3": ("mistral", {"sliding_window": None}),
    "ministral3": ("ministral3", _MINISTRAL3 | {"tie_word_embeddings": True}),
    "llama4": ("llama4_text", _LLAMA4),
    "gpt_oss": ("gpt_oss", _GPT_OSS),
}
"""More text decoders for `build` and `save`. Most are published with a vision tower, which `save_with_tower` adds."""

_BIASED_ROUTING = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
_DEEPSEEK_V3 = {
    "n_group": 4,
    "topk_group": 2,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    # vLLM's kernel for CPUs takes no other sizes of the latent cache.
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
}
MIXTURES = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("deepseek_v3", _BIASED_ROUTING | _DEEPSEEK_V3),
    "glm4_moe": ("glm4_moe", _BIASED_ROUTING | {"use_qk_norm": True}),
}
"""More mixtures of experts for `build` and `save`."""

_IN_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 4, 4]}}
_ONLY_WITH_TOWER = {"qwen3_vl": ("qwen3_vl_text", _IN_THREE_AXES), "qwen2_5_vl": ("qwen2_5_vl_text", _IN_THREE_AXES)}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
_PATCHES = {"image_size": 28, "patch_size": 14}
_LLAMA4_PROJECTOR = {
    "intermediate_size": 128,
    "vision_output_dim": 32,
    "projector_input_dim": 32,
    "projector_output_dim": 32,
}
TOWERS = {
    "qwen3_5": ("qwen3_5", _QWEN_VISION | {"num_position_embeddings": 16}),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN_VISION | {"num_position_embeddings": 16}),
    "gemma3": ("gemma3", _VISION | _PATCHES),
    "gemma4": ("gemma4", _GEMMA4_VISION),
    "gemma4_moe": ("gemma4", _GEMMA4_VISION),
    "mistral3": ("mistral3", _VISION | _PATCHES),
    "ministral3": ("mistral3", _VISION | _PATCHES),
    "llama4": ("llama4", _VISION | _PATCHES | _LLAMA4_PROJECTOR),
    "qwen3_vl": ("qwen3_vl", _QWEN_VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}),
    "qwen2_5_vl": ("qwen2_5_vl", _QWEN_VISION),
}
"""For a text decoder, the type of the model that holds it, and the options of its vision tower."""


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


def _text_config(family, changes):
    kind, options = (FAMILIES | RECENT | MIXTURES | _ONLY_WITH_TOWER)[family]
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(_SIZES | options | changes))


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
        config = _text_config(family, changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # It starts at zero, where losing it would not show.
            buffer.normal_(std=0.1)
    return model


def build_with_tower(family, seed=0, **changes):
    """The model as it is published. `changes` are to its text decoder."""
    torch.manual_seed(seed)
    (kind, vision), text = TOWERS[family], _text_config(family, changes)
    tied = getattr(text, "tie_word_embeddings", False)
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.to_dict(), vision_config=dict(vision), tie_word_embeddings=tied
    )
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def save(folder, family="llama", template=TEMPLATE, **changes):
    build(family, **changes).save_pretrained(folder)
    return _save_small_files(folder, None if family == "gpt2" else template)


def save_with_tower(folder, family, template=TEMPLATE, **changes):
    build_with_tower(family, **changes).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": False}))
    return _save_small_files(folder, template)


def save_as_published(folder, family, **changes):
    return (save_with_tower if family in TOWERS else save)(folder, family, **changes)


def _save_small_files(folder, template):
    tokenizer(template).save_pretrained(folder)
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
    """Under the architecture that its configuration names, with any tower."""
    has_tower = "vision_config" in json.loads((Path(folder) / "config.json").read_text())
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager").eval()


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
