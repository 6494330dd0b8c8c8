"""Tokenising word by word gives what the tokenizer gives for the whole text, or is not done at all."""

import random

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, Regex, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from skylift.data import spans, word_cache
from skylift.data.word_cache import WordCache, splits_at_words

PIECES = [" ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\x1c", "a", "The", "sky", "'s", "'", "12", "3456", "."]
PIECES += ["?!", "é", "e\u0301", "\u0301", "天空", "🙂", "<|end|>", "<mask>", "x" * 100]


def texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(PIECES, k=generator.randrange(40))) for _ in range(count)]


def trained(pre_tokenizer, normalizer=None, added=()):
    """Its merges are learned on whole texts, so only the pre-tokenizer keeps them from joining words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = bytes_only()
    options = {"vocab_size": 800, "initial_alphabet": ByteLevel.alphabet(), "show_progress": False}
    backend.train_from_iterator(
        [text.replace("x", "") for text in texts(300)], tokenizers.trainers.BpeTrainer(**options)
    )
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.add_tokens(["<|end|>", AddedToken("<mask>", lstrip=True), *added])
    return backend


def bytes_only():
    return ByteLevel(add_prefix_space=False, use_regex=False)


def split(pattern):
    return Sequence([Split(Regex(pattern), "isolated"), bytes_only()])


def differing(backend):
    cache = WordCache(backend)
    return [text for text in texts(1000) if cache.ids(text) != backend.encode(text).ids]


GPT2 = ByteLevel(add_prefix_space=False)


@pytest.mark.parametrize(
    "parts",
    [
        (GPT2,),
        (GPT2, None, ["  "]),
        (Sequence([Digits(individual_digits=True), GPT2]),),
        *((split(pattern), normalizers.NFC()) for pattern in sorted(word_cache._PATTERNS)),
    ],
)
def test_words_give_the_tokens_of_the_whole_text(monkeypatch, parts):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 200)
    backend = trained(*parts)
    assert splits_at_words(backend)
    assert not differing(backend)


@pytest.mark.parametrize(
    "parts",
    [
        (bytes_only(),),
        (Sequence([Digits(), bytes_only()]),),
        (split(r"\S+ ?"),),
        (GPT2, normalizers.Strip()),
        (GPT2, None, ["a a"]),
        (GPT2, None, [AddedToken("sky", rstrip=True)]),
    ],
)
def test_a_tokenizer_that_may_join_words_gets_whole_texts(parts):
    backend = trained(*parts)
    assert differing(backend)
    assert not splits_at_words(backend)


def test_smollm2_takes_the_cache_once_there_is_much_text(smollm, monkeypatch):
    monkeypatch.setattr(spans, "_CACHE_AFTER", 1000)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    ours = spans.SpanTokenizer(tokenizer)
    assert list(map(ours.ids, texts(300))) == tokenizer(texts(300), add_special_tokens=False)["input_ids"]
    assert ours._words
