"""Random models at real sizes and made-up samples, for what must run with no network."""

import random

import tokenizers
import torch
import transformers

import skylift

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "tie_word_embeddings": True}
SHAPES = {
    "tiny": {"vocab_size": 512, "head_dim": 16, "num_key_value_heads": 2, "hidden_size": 64}
    | {"intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
    "narrow": {**_QWEN3, "head_dim": 32, "num_key_value_heads": 1, "hidden_size": 64}
    | {"intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2},
    "0.6B": {
        **_QWEN3,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
    },
    "4B": {
        **_QWEN3,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    },
}
_UNTIED = {**_QWEN3, "tie_word_embeddings": False, "num_attention_heads": 32}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES["8B"] = _UNTIED | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
SHAPES["30B-A3B"] = _UNTIED | _EXPERTS | {"hidden_size": 2048, "num_key_value_heads": 4, "num_hidden_layers": 48}
SHAPES["tiny-moe"] = SHAPES["tiny"] | _EXPERTS | {"num_experts": 16, "moe_intermediate_size": 32}
# Narrow forms of the families with recurrent layers or an indexer, and a dense one of the hybrid's size.
_NARROW = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
_NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": None}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64}
_SPARSE = {"index_topk": 256, "index_n_heads": 32, "index_head_dim": 16, "num_key_value_heads": 4}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "first_k_dense_replace": 1}
SHAPES["narrow Qwen3.5"] = _NARROW | _DELTA | {"head_dim": 64, "model_type": "qwen3_5_text"}
SHAPES["narrow Qwen3"] = _NARROW | {"head_dim": 64, "intermediate_size": 856}
SHAPES["narrow GLM-5"] = _NARROW | _LATENT | _SPARSE | _ROUTED | {"model_type": "glm_moe_dsa"}
WORDS = 500


def model_config(shape, layers=None):
    sizes = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    family = sizes.pop("model_type", "qwen3_moe" if "num_experts" in sizes else "qwen3")
    return transformers.AutoConfig.for_model(family, **sizes, max_position_embeddings=2**18, eos_token_id=0)


def save_model(folder, shape, device="cpu", layers=None):
    """With a tokenizer that makes one token of each number below WORDS."""
    with torch.device(device):
        config = model_config(shape, layers)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"<end>": 0} | {str(n): n for n in range(1, WORDS)}, "<end>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }} {{ '<end> ' if m.role == 'assistant' }}{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def model_flops(config, tokens, targets, pairs, lora=False):
    """Forward and backward, for `tokens` in the blocks, `targets` in the head, and `pairs` of a query and a key."""
    width, heads = config.hidden_size, config.num_attention_heads * config.head_dim
    inner = getattr(config, "moe_intermediate_size", 0) * getattr(config, "num_experts_per_tok", 0)
    block = 2 * heads + 2 * config.num_key_value_heads * config.head_dim + getattr(config, "num_experts", 0)
    block = width * (block + 3 * (inner or config.intermediate_size))
    weights = config.num_hidden_layers * block * tokens + width * config.vocab_size * targets
    return (4 if lora else 6) * weights + 12 * config.num_hidden_layers * heads * pairs


def save_text(file, documents, length):
    """Documents of `length` tokens with their end, in which a token mostly follows from the one before."""
    generator, lines = random.Random(0), []
    for _ in range(documents):
        tokens = [1]
        while len(tokens) < length - 1:
            tokens.append(1 + (7 * tokens[-1] + generator.choice([0, 0, 0, 1, 2])) % (WORDS - 1))
        lines.append('{"text": "' + " ".join(map(str, tokens)) + '"}\n')
    file.write_text("".join(lines))
    return str(file)


def started(model, data, **options):
    """(a trainer that is ready to pretrain on `data`, its loader)."""
    config = skylift.Config(model=model, data=data, **options)
    loader = skylift.load_data(config, view="supervised")
    trainer = skylift.Trainer(config, loader)
    trainer.load()
    return trainer, loader


def take_step(trainer, samples):
    trainer.forward_backward(samples, keep_together=False)
    return trainer.optim_step()
