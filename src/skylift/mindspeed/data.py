"""Translates the flags that tell MindSpeed and LLaMA-Factory where the data is and how to read its rows."""

from contextlib import closing
from pathlib import Path
from typing import Any

from skylift.config import DataConfig
from skylift.data.locate import HUB, locate
from skylift.data.readers import READERS, file_format, read_rows
from skylift.data.rows.columns import MEDIA, normalize_name
from skylift.mindspeed.flags import Flags

_HANDLERS = {"GeneralPretrainHandler": "pretrain"}
_HANDLERS |= {f"{style}InstructionHandler": "sft" for style in ("OpenAI", "General", "AlpacaStyle", "SharegptStyle")}
_HANDLERS |= {f"{style}PairwiseHandler": "dpo" for style in ("AlpacaStyle", "SharegptStyle")}
_MEDIA = ("images", "videos", "audios")
# Their names for what a column holds, and Skylift's.
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_COLUMNS |= {name: name for name in ("history", "system", "tools", "chosen", "rejected", "kto_tag", *_MEDIA)}
KNOWN_TAGS = {"messages", "role", "content", "user", "assistant", "system", "tool"}
KNOWN_TAGS |= {"from", "value", "human", "gpt", "observation", "function_call"}
_PIXEL_LIMITS = {"image-min-pixels": 32, "image-max-pixels": 768, "video-min-pixels": 16, "video-max-pixels": 256}
_PROMPT_COLUMNS = ("messages", "conversations", "instruction", "prompt", "question", "input")
_UNUSED_WITH_TEXT = ("caption", "solution", "ground_truth", "completion", "response", "answer")


def sources(flags: Flags) -> dict[str, Any]:
    """From Megatron's list of paths, in which a weight may stand before each."""
    name = "train-data-path" if "train-data-path" in flags else "data-path"
    words = [part for value in flags.values(name) for part in value.split(",") if part]
    if name in flags and not words:
        raise flags.error(name, "needs a value")
    if len(words) % 2 or not all(word.replace(".", "", 1).isdecimal() for word in words[::2]):
        return {"data.files": words}
    return {"data.files": words[1::2]} | ({"data.weights": list(map(float, words[::2]))} if len(words) > 2 else {})


def validation(flags: Flags, steps: int | None) -> dict[str, Any]:
    split, files = flags.numbers("split") or [1], flags.values("valid-data-path")
    if len(split) > 3 or min(split) < 0 or not split[0]:
        raise flags.error("split", "takes the shares of training, validation and testing, as in 99,1,0")
    if not (files or sum(split[1:])):
        flags.skip("no data is held out", "eval-interval eval-iters")
        return {}
    interval = flags.integer("eval-interval", 1000)
    options = {"eval_every": interval if flags.integer("eval-iters", 1, least=0) else steps}
    flags.note("Each validation, and one at the end, takes all of the data that is held out, the test share included.")
    return options | ({"eval_data": files} if files else {"data.validation": 1 - split[0] / sum(split)})


def is_raw(entry: str) -> bool:
    """Whether it is yet to be tokenised. Tokenised data is named by a prefix, which has no known file ending."""
    path = Path(entry).expanduser()
    return entry.startswith(HUB) or path.is_dir() or file_format(path) in READERS


def handler(flags: Flags, default_method: str) -> tuple[str, dict[str, str]]:
    """The training method that --handler-name prepares rows for, and the value of `data.columns`."""
    if flags.text("handler-name").startswith(("PPO", "R1")):
        flags.refuse("handler-name", "RL reads the file of prompts as it is, so give that to --data")
        return "sft", {}
    default = next(name for name, method in _HANDLERS.items() if method == default_method)
    method, keys = flags.choice("handler-name", _HANDLERS, default), flags.values("json-keys") or ["text"]
    if len(keys) > 1 or (method != "pretrain" and keys != ["text"]):
        flags.refuse("json-keys", "one column of plain text is read at a time")
    if method == "pretrain":
        flags.skip("plain text has one column", "map-keys")
        return method, {"text": keys[0]} if keys[0] != "text" else {}
    return method, column_names(flags, "map-keys", flags.mapping("map-keys"))


def column_names(flags: Flags, name: str, mapping: dict[str, Any]) -> dict[str, str]:
    """The value of `data.columns` for `mapping`, which comes from the flag `name`."""
    tags = mapping.get("tags") or {}
    if not isinstance(tags, dict) or not set(map(str, tags.values())) <= KNOWN_TAGS:
        flags.refuse(name, "turns are read only by the field and role names of ShareGPT and OpenAI")
    if unknown := mapping.keys() - {*_COLUMNS, "tags"}:
        flags.refuse(name, f"{min(unknown)} is not a column that Skylift reads")
    columns = {_COLUMNS[key]: str(value) for key, value in mapping.items() if key in _COLUMNS and value}
    return {key: value for key, value in columns.items() if value not in (key, "messages") or value in MEDIA}


def raw_options(flags: Flags, method: str, files: list[str], columns: dict[str, str]) -> dict[str, Any]:
    """The options with which Skylift tokenises what MindSpeed's preprocessing would."""
    if method != "pretrain":
        return {"data.columns": columns} | chat_template(flags, "prompt-type")
    flags.skip("plain text takes no template", "prompt-type enable-thinking")
    if not flags.on("append-eod"):
        flags.note("Each document ends with the end-of-text token, as with --append-eod.")
    return {"data.columns": text_columns(files, columns)}


def chat_template(flags: Flags, name: str, thinking: str = "enable-thinking") -> dict[str, Any]:
    options: dict[str, Any] = {}
    if (flags.values(thinking) or ["none"])[0].lower() != "none":
        options["data.thinking"] = flags.on(thinking)
    if (template := flags.text(name)) and template != "empty":
        flags.note(f"Chats are rendered by the model's own template, in place of {template}. See `skylift inspect`.")
    return {"data.chat_template": "none"} if template == "empty" else options


def pixel_limits(flags: Flags, prefix: str = "") -> dict[str, Any]:
    """LLaMA-Factory's bounds on an image's and a frame's pixels, with its defaults. MindSpeed-MM has the same."""
    return {
        f"media.{name.replace('-', '_')}": flags.integer(prefix + name, side**2, least=0) or None
        for name, side in _PIXEL_LIMITS.items()
    }


def text_columns(entries: list[str], columns: dict[str, str]) -> dict[str, str]:
    """Alpaca's file has a chat's columns beside its text. They would be read first, so map them to unused names."""
    if not (entries and Path(entries[0]).expanduser().exists() and (files := locate(entries[0]).files)):
        return columns
    with closing(read_rows(files[0], DataConfig(), False)) as rows:  # type: ignore[type-var]
        row = next((row.value for row in rows), None)
    names = set(map(normalize_name, row)) if isinstance(row, dict) else set()
    if normalize_name(text := columns.get("text", "text")) not in names:
        return columns
    prompts = [name for name in _PROMPT_COLUMNS if name in names and name != text]
    return columns | dict(zip(_UNUSED_WITH_TEXT, prompts, strict=False))
