"""An export's tokenizer: the source's own files, edited only where the run changed them."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from skylift.errors import SkyliftError
from skylift.models.export_config import write_json
from skylift.models.source import ModelSource, read_json
from skylift.models.tokenizer import load_tokenizer, read_pieces

_FILES = (
    "tokenizer*.json special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt tekken.json *.model "
    "tokenizer.model.v* *.tiktoken chat_template.jinja chat_template.json additional_chat_templates/*.jinja"
)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_SETTINGS = ("padding_side", "truncation_side", "model_max_length")
_GENERIC_CLASS = "PreTrainedTokenizerFast"  # It reads tokenizer.json as it is, and both 4 and 5 have it.
# The kinds of text on which the rules for splitting differ.
_PROBE = (
    "It's 2048,  12345.6\n\n1. A  b\t\tc \n  7 x_y!!\r\nI'LL caf\u00e9 cafe\u0301 \ufb01 \u4e2d\u658712 \U0001f600 "
)


def own_files(folder: Path) -> list[Path]:
    return sorted({file for pattern in _FILES.split() for file in folder.glob(pattern) if file.is_file()})


def save(folder: Path, source: ModelSource) -> None:
    """config.json must be in `folder` by now, because transformers also picks the tokenizer's class by the family."""
    tokenizer, home = source.tokenizer, source.tokenizer_folder
    copied = None if source.in_memory else _copy(home, folder, tokenizer)
    if copied is None:  # Tokens were added, or it is another tokenizer.
        _save_anew(folder, tokenizer)
        return
    tokens = {x: getattr(tokenizer, x) for x in _SPECIAL_TOKENS if getattr(tokenizer, x) != getattr(copied, x)}
    settings = {x: getattr(tokenizer, x) for x in _SETTINGS if getattr(tokenizer, x) != getattr(copied, x)}
    edit_json(folder / "tokenizer_config.json", tokens | settings)
    edit_json(folder / "special_tokens_map.json", tokens)
    if tokenizer.chat_template != copied.chat_template:
        _replace_template(folder, tokenizer.chat_template)
    elif isinstance(tokenizer.chat_template, str) and not (folder / "chat_template.jinja").exists():
        (folder / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")  # Every export has it.
    _split_as_trained(folder / "tokenizer.json", source)


def edit_json(file: Path, changes: dict[str, Any], remove: Iterable[str] = ()) -> None:
    """A file that is absent stays so, and one that needs no change keeps its bytes."""
    if file.exists():
        old = read_json(file)
        if (new := {key: value for key, value in old.items() if key not in remove} | changes) != old:
            write_json(file, new)


def _copy(home: Path, folder: Path, tokenizer: Any) -> Any:
    """Copy the files in `home` and return the tokenizer that they load as, if they can be made to give this one."""
    for file in own_files(home):
        (target := folder / file.relative_to(home)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)
    file, rules = folder / "tokenizer_config.json", _rules(tokenizer)
    for name, values in ((file.name, {}), ("tokenizer.json", rules)):
        if not (folder / name).exists():
            write_json(folder / name, values)
    edit_json(file, {}, remove=["auto_map"])
    # The file may name a class of the model's own code, or leave the choice to a config.json that an adapter lacks.
    named = str(read_json(file).get("tokenizer_class"))
    # `dir(transformers)` lists the same tokenizers, but in time quadratic in its thousands of names.
    known = [named] if {named, named.removesuffix("Fast")} & set(transformers.__all__) else []
    for kind in dict.fromkeys([*known, _class_name(tokenizer)]):
        edit_json(file, {"tokenizer_class": kind})
        with suppress(SkyliftError):
            if _rules(copied := load_tokenizer(folder)) == rules:
                return copied
    return None


def _class_name(tokenizer: Any) -> str:
    kind = type(tokenizer)
    return _GENERIC_CLASS if kind is getattr(transformers, _GENERIC_CLASS) else kind.__name__


def _rules(tokenizer: Any) -> dict[str, Any]:
    """What tokenizer.json would hold. Padding and truncation are left over from the tokenizer's last call."""
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}


def _save_anew(folder: Path, tokenizer: Any) -> None:
    """A SentencePiece model stays if tokens were only added after its own, because converters to GGUF ask for it."""
    pieces, vocabulary = folder / "tokenizer.model", tokenizer.get_vocab()
    stays = read_pieces(pieces) if pieces.exists() else None
    fits = stays and all(vocabulary.get(x.piece) == number for number, x in enumerate(stays.pieces))
    for file in set(own_files(folder)) - ({pieces} if fits else set()):
        file.unlink()
    tokenizer.save_pretrained(folder)
    changes, file = {"tokenizer_class": _class_name(tokenizer)}, folder / "tokenizer_config.json"
    if isinstance(extra := read_json(file).get("extra_special_tokens"), list):  # transformers 4 fails on a list there.
        edit_json(file, {"additional_special_tokens": extra}, remove=["extra_special_tokens"])
    edit_json(file, changes, remove=["auto_map"])


def _replace_template(folder: Path, template: str | dict[str, str] | None) -> None:
    """Readers differ in which copy of the template they prefer, so none may be left with the old one."""
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    stored: Any = template
    if isinstance(template, str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        edit_json(folder / "chat_template.json", {"chat_template": template})
    else:
        stored = template and [{"name": name, "template": text} for name, text in template.items()]
        for name in ("chat_template.jinja", "chat_template.json"):
            (folder / name).unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", {"chat_template": stored})


def _split_as_trained(file: Path, source: ModelSource) -> None:
    """transformers 5 gives some tokenizers their class's rules for splitting text, and 4 follows tokenizer.json."""
    readers = tokenizers.Tokenizer.from_file(str(file)), source.tokenizer.backend_tokenizer
    published, trained = (_pieces(reader) for reader in readers)
    if published != trained:
        rules = _rules(source.tokenizer)
        edit_json(file, {name: rules[name] for name in ("normalizer", "pre_tokenizer", "decoder")})
        source.say_once(
            f"transformers {transformers.__version__} does not split text as {source.base}'s tokenizer.json says. "
            "The export's copy has the rules that training used, so that every version gives those token ids."
        )


def _pieces(backend: Any) -> list[int]:
    """The probe's ids, without any padding or truncation that is set."""
    text = backend.normalizer.normalize_str(_PROBE) if backend.normalizer else _PROBE
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    return [token.id for word in words for token in backend.model.tokenize(word)]
