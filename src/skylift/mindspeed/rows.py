"""How MindSpeed and LLaMA-Factory are told to read rows, as Skylift's data options."""

from contextlib import closing
from pathlib import Path
from typing import Any

from skylift.config import DataConfig
from skylift.data.columns import MEDIA, normal
from skylift.data.locate import HUB, locate
from skylift.data.readers import READERS, container, read_rows
from skylift.mindspeed.flags import Flags

_HANDLERS = {
    "GeneralPretrainHandler": "pretrain",
    "OpenAIInstructionHandler": "sft",
    "GeneralInstructionHandler": "sft",
}
_HANDLERS |= {f"{style}StyleInstructionHandler": "sft" for style in ("Alpaca", "Sharegpt")}
_HANDLERS |= {f"{style}StylePairwiseHandler": "dpo" for style in ("Alpaca", "Sharegpt")}
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_COLUMNS |= {
    x: x for x in ("history", "system", "tools", "chosen", "rejected", "kto_tag", "images", "videos", "audios")
}
_READ_ANYWAY = {"messages", "role", "content", "user", "assistant", "system", "tool"}
_READ_ANYWAY |= {"from", "value", "human", "gpt", "observation", "function_call"}
_OPENERS = ("messages", "conversations", "instruction", "prompt", "question", "input")
_SPARE = ("caption", "solution", "ground_truth", "completion", "response", "answer")


def handled(flags: Flags, default: str) -> tuple[str, dict[str, str]]:
    """(the method that the handler prepares rows for, their columns)."""
    if flags.text("handler-name").startswith(("PPO", "R1")):
        flags.refuse("handler-name", "RL reads the file of prompts as it is, so give that to --data")
        return "sft", {}
    method = flags.choice("handler-name", _HANDLERS, next(name for name in _HANDLERS if _HANDLERS[name] == default))
    keys = flags.words("json-keys") or ["text"]
    if keys[1:] or (method != "pretrain" and keys != ["text"]):
        flags.refuse("json-keys", "one column of plain text is read at a time")
    if method == "pretrain":
        flags.skip("plain text has one column", "map-keys")
        return method, {"text": keys[0]} if keys[0] != "text" else {}
    return method, columns(flags, "map-keys", flags.mapping("map-keys"))


def columns(flags: Flags, name: str, mapping: dict[str, Any]) -> dict[str, str]:
    """From their names for what a column holds, each with the column."""
    tags = mapping.get("tags") or {}
    if not isinstance(tags, dict) or not set(map(str, tags.values())) <= _READ_ANYWAY:
        flags.refuse(name, "turns are read only by the field and role names of ShareGPT and OpenAI")
    if unknown := mapping.keys() - {*_COLUMNS, "tags"}:
        flags.refuse(name, f"{min(unknown)} is not a column that Skylift reads")
    own = {_COLUMNS[key]: str(value) for key, value in mapping.items() if key in _COLUMNS and value}
    return {standard: value for standard, value in own.items() if value not in (standard, "messages") or value in MEDIA}


def template(flags: Flags, name: str) -> dict[str, Any]:
    if "enable-thinking" in flags and not flags.on("enable-thinking"):
        flags.refuse("enable-thinking", 'give the rows a column chat_template_kwargs of {"enable_thinking": false}')
    if (chosen := flags.text(name)) and chosen != "empty":
        flags.change(f"Chats are rendered by the model's own template, in place of {chosen}. See `skylift inspect`.")
    return {"data.chat_template": "none"} if chosen == "empty" else {}


def is_raw(entry: str) -> bool:
    """Whether it is yet to be tokenised. A prefix is no file, and has no ending."""
    path = Path(entry).expanduser()
    return entry.startswith(HUB) or path.is_dir() or container(path) in READERS


def text_alone(entry: str, mapping: dict[str, str]) -> dict[str, str]:
    """Alpaca's published file has its text beside the columns of a chat, which would be read first if left as named."""
    if not Path(entry).expanduser().exists() or not (files := locate(entry).files):
        return mapping
    with closing(read_rows(files[0], DataConfig(), False)) as rows:  # type: ignore[type-var]
        row = next((row.value for row in rows), None)
    names = set(map(normal, row)) if isinstance(row, dict) else set()
    if normal(text := mapping.get("text", "text")) not in names:
        return mapping
    return mapping | dict(zip(_SPARE, (name for name in _OPENERS if name in names and name != text), strict=False))
