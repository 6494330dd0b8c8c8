"""The standard column names, and mapping a row's own names to those."""

from typing import Any

from skylift.errors import RowError, SkyliftError

MEDIA = ("images", "image", "videos", "video", "audios", "audio")
# fmt: off
KNOWN = frozenset({
    "text", "instruction", "input", "output", "system", "history", "conversations", "messages", "tools", "functions",
    "prompt", "completion", "response", "question", "answer", "chosen", "rejected", "label", "kto_tag",
    "completions", "labels", "ground_truth", "solution", "reward_model", "chat_template_kwargs", "caption", *MEDIA,
})
# fmt: on


def normalize_name(name: str) -> str:
    return name.strip().strip("\ufeff").lower().replace(" ", "_")


def check_mapping(columns: dict[str, str]) -> None:
    for standard, own in columns.items():
        if standard not in KNOWN:
            fix = f"Write it the other way round: {own}={standard}." if own in KNOWN else ""
            fix = fix or f"The standard ones are {', '.join(sorted(KNOWN))}."
            raise SkyliftError(f"--data.columns: {standard!r} is not a standard column. {fix}")


def renamed(row: Any, columns: dict[str, str]) -> dict[str, Any]:
    if not isinstance(row, dict):
        found = f"{type(row).__name__} {str(row)[:40]!r}"
        raise RowError(f'the row is {found}. Make it an object, such as {{"text": ...}}.')
    fields = {normalize_name(name): value for name, value in row.items()}
    if len(fields) < len(row):
        names = list(map(normalize_name, row))
        for name in KNOWN.intersection(names):
            if names.count(name) > 1:
                raise RowError(f"two columns are named {name!r} but for their spelling. Rename or remove one.")
    present = {standard: normalize_name(own) for standard, own in columns.items() if normalize_name(own) in fields}
    moved = {standard: fields[own] for standard, own in present.items()}
    return {name: value for name, value in fields.items() if name not in present.values()} | moved
