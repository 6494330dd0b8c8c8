"""Kimi's tokenizer from its data files alone. It is published as a tiktoken vocabulary and a Python class."""

import base64
import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers

from skylift.models import hf_compat

FILE = "tiktoken.model"
_RESERVED = 256  # ids after the vocabulary, of which tokenizer_config.json names some
# How Kimi splits text before merging: runs of Han characters, and otherwise much as OpenAI's o200k.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{x}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for x in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
_PIECES = [r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
_SETTINGS = ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template", "model_max_length")


def is_in(folder: Path) -> bool:
    return (folder / FILE).exists() and not (folder / "tokenizer.json").exists()


def load(folder: Path) -> Any:
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if settings.get("tokenizer_class") != "TikTokenTokenizer":
        raise ValueError(f"{FILE} does not say how to split text, and its class is not Kimi's.")
    backend = tokenizers.Tokenizer(_model(folder / FILE))
    split = pre_tokenizers.Split(tokenizers.Regex("|".join(_PIECES)), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    named, first = {int(id): x for id, x in settings.get("added_tokens_decoder", {}).items()}, backend.get_vocab_size()
    ids = range(first, max(first + _RESERVED, max(named, default=0) + 1))
    added = [named.get(id, {"content": f"<|reserved_token_{id}|>"}) for id in ids]
    backend.add_tokens(
        [tokenizers.AddedToken(x["content"], special=x.get("special", True), normalized=False) for x in added]
    )
    if backend.get_vocab_size() != ids.stop:
        raise ValueError("tokenizer_config.json names a token twice, or one that the vocabulary has.")
    options = {name: x["content"] if isinstance(x, dict) else x for name in _SETTINGS if (x := settings.get(name))}
    if (template := folder / "chat_template.jinja").exists():
        options["chat_template"] = template.read_text(encoding="utf-8")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _model(file: Path) -> Any:
    """tiktoken joins the neighbours whose union has the lowest rank, so every way to cut a token in two is a merge."""
    letters, lines = hf_compat.bytes_to_unicode(), (line.split() for line in file.read_bytes().splitlines() if line)
    ranks = {base64.b64decode(token).decode("latin-1").translate(letters): int(rank) for token, rank in lines}
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    return tokenizers.models.BPE(
        ranks, [cut for cut in cuts if cut[0] in ranks and cut[1] in ranks], ignore_merges=True
    )
