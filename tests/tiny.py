"""Tiny random models, a byte-level tokenizer and made-up data."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258
VOCABULARY = 272

_IDS = {"vocab_size": VOCABULARY, "eos_token_id": END_OF_TEXT, "bos_token_id": None, "pad_token_id": None}
_BASE = {
    **_IDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
_DENSE = {**_BASE, "head_dim": 8}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.05}
_BIASED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {
    **_BASE,
    **_BIASED,
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_SPARSE = {**_LATENT, "index_topk": 8, "index_n_heads": 32, "index_head_dim": 16}
_KIMI_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 8, "linear_num_heads": 4}
_LINEAR = {
    **_DENSE,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_WINDOWED = {**_DENSE, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}

# name: (model type, config)
FAMILIES = {
    "llama": ("llama", _DENSE),
    "qwen2": ("qwen2", {**_BASE, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", _DENSE),
    "qwen3_moe": ("qwen3_moe", {**_DENSE, **_MOE}),
    "qwen3_5": ("qwen3_5_text", {**_LINEAR, "head_dim": 32}),
    "qwen3_next": ("qwen3_next", {**_LINEAR, **_MOE, "shared_expert_intermediate_size": 16}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_LINEAR, **_MOE, "head_dim": 32, "shared_expert_intermediate_size": 24}),
    "kimi_linear": ("kimi_linear", {**_LATENT, **_KIMI_LINEAR, "num_local_experts": 8}),
    "minimax_m2": ("minimax_m2", {**_DENSE, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "lfm2": ("lfm2", {**_BASE, "layer_types": ["conv", "full_attention"], "conv_bias": True}),
    "lfm2_moe": (
        "lfm2_moe",
        {**_BASE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_dense_layers": 1}
        | {"layer_types": ["conv", "full_attention"]},
    ),
    "glm": ("glm", _DENSE),
    "glm4": ("glm4", _DENSE),
    "glm4_moe": ("glm4_moe", {**_DENSE, **_BIASED}),
    "glm5": ("glm_moe_dsa", _SPARSE),
    "deepseek_v32": ("deepseek_v32", _SPARSE),
    "seed_oss": ("seed_oss", _DENSE),
    "deepseek_v3": ("deepseek_v3", _LATENT),
    "gemma2": ("gemma2", {**_WINDOWED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _WINDOWED),
    "gpt_oss": ("gpt_oss", {**_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": ("gpt2", {**_IDS, "n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "mamba2": (
        "mamba2",
        {**_IDS, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 8, "state_size": 8}
        | {"n_groups": 1, "chunk_size": 16},
    ),
}
# In this release LFM2's blocks keep their options from the convolution, which the probe has to notice.
UNPACKED_HERE = {"lfm2", "lfm2_moe"} if transformers.__version__.startswith("5.17.") else set()
_DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
_LONG = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
# Families that Skylift has no list entry for, each with a trap of its own.
STRANGERS = {
    "mistral": ("mistral", {**_DENSE, "sliding_window": 7}),
    "cohere": ("cohere", {**_BASE, "logit_scale": 0.3}),
    "granite": ("granite", {**_BASE, "logits_scaling": 3.0}),
    "phi": ("phi", _BASE),  # its head has a bias
    "mixtral": ("mixtral", {**_DENSE, "num_local_experts": 4, "router_aux_loss_coef": 0.05}),
    "phimoe": ("phimoe", {**_BASE, "num_local_experts": 4}),  # its router samples in training mode
    "gemma4": ("gemma4_text", {**_WINDOWED, "global_head_dim": 16, "hidden_size_per_layer_input": 0}),
    "bloom": ("bloom", {**_IDS, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "glm5_shared": ("glm_moe_dsa", {**_SPARSE, "indexer_types": ["full", "shared"]}),  # one indexer for two layers
    "mamba": ("mamba", {**_IDS, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}),  # it carries state
    "qwen2_moe": (
        "qwen2_moe",
        {**_BASE, **_MOE, "shared_expert_intermediate_size": 16, "use_sliding_window": True, "sliding_window": 20},
    ),
    "llama4": ("llama4_text", {**_DENSE, "attention_chunk_size": 20, "moe_layers": [], "intermediate_size_mlp": 48}),
    "dynamic_rope": ("llama", {**_DENSE, "max_position_embeddings": 20, "rope_parameters": _DYNAMIC}),
    "long_rope": ("llama", {**_DENSE, "rope_parameters": {**_LONG, "original_max_position_embeddings": 20}}),
    "roberta": ("roberta", {**_BASE, "is_decoder": True, "pad_token_id": 1}),  # a head of several layers
}


def tokenizer(template=CHATML, specials=()):
    """One token for each byte, so that masks can be checked against the text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *specials])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|endoftext|>", chat_template=template
    )


def config(name, **changes):
    kind, fields = (FAMILIES | STRANGERS)[name]
    return transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(fields | changes)))


def save(folder, name, template=CHATML, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config(name, **changes))
    with torch.no_grad():  # so that no bias, sink or norm weight is a value that would hide a fault
        for key, tensor in model.state_dict().items():
            if key.endswith("A_log"):  # The state of all heads but one hardly fades, so that a leak shows.
                tensor.view(-1)[1:] -= 7
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def words(generator, low, high):
    pool = ["the", "sky", "lifts", "a", "red", "kite", "over", "nine", "quiet", "hills"]
    return " ".join(generator.choices(pool, k=generator.randint(low, high)))


def chat_rows(count, seed=0):
    generator = random.Random(seed)
    return [{"prompt": words(generator, 1, 5), "completion": words(generator, 1, 8)} for _ in range(count)]


def pair_rows(count, seed=0):
    generator = random.Random(seed)

    def turn(role):
        return [{"role": role, "content": words(generator, 1, 8)}]

    return [{"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")} for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path
