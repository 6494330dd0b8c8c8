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
WORDS = 500


def model_config(shape):
    return transformers.Qwen3Config(**SHAPES[shape], max_position_embeddings=2**18, eos_token_id=0)


def save_model(folder, shape, device="cpu"):
    """With a tokenizer that makes one token of each number below WORDS."""
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(model_config(shape), dtype=torch.bfloat16).save_pretrained(folder)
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
