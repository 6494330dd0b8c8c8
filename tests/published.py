"""Published chat templates, read from the copies that ship inside the trl package."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path

import pytest
from packaging.version import Version

import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
IS_OLD = Version(importlib.metadata.version("trl")) < Version("1.20")  # which needs Python 3.11
_SPECIAL = re.compile(
    r"<\|[\w/]+\|>|<｜[^｜]+｜>|<(?:start|end)_of_\w+>|</?(?:think|assistant|s)>|\[/?[A-Z_]{4,}\]|<\|\w+>|<\w+\|>"
)
_END_OF_TEXT = {"cohere": "<|END_OF_TURN_TOKEN|>", "mistral": "</s>", "deepseek": "<｜end▁of▁sentence｜>"}


def tokenizer(name):
    """A byte-level tokenizer that has the template's control tokens, and pads with its end-of-turn token."""
    if IS_OLD and not (FOLDER / f"{name}.jinja").exists():
        pytest.skip("this trl lacks the template")
    template = (FOLDER / f"{name}.jinja").read_text()
    end = next((token for family, token in _END_OF_TEXT.items() if name.startswith(family)), "<|endoftext|>")
    result = tiny.tokenizer(template, [*sorted(set(_SPECIAL.findall(template))), "<s>", end])
    result.bos_token, result.eos_token = "<s>", end
    result.pad_token = next((x for x in ("<|im_end|>", "<|eot_id|>", "<end_of_turn>") if x in template), end)
    return result
