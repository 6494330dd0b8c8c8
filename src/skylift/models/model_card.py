"""An export's README.md: its base, the data's counts, the options and the scores, in the Hub's format.

A card is made to be published, so it names files without their folders and leaves out addresses.
"""

import importlib.metadata
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from skylift.config import Config
from skylift.config.changed import DEFAULTS
from skylift.config.diffusion import METHODS as DIFFUSION_METHODS
from skylift.config.values import FIELDS, flag, flatten
from skylift.console import printable
from skylift.files import write_text

if TYPE_CHECKING:
    from skylift.data.loader import DataLoader

NAME = "README.md"
_MARK = "<!-- Skylift model card, version 1. Remove this line, and Skylift will never rewrite the file. -->"
_HISTORY = "## Earlier training"
_SHOWN_ELSEWHERE = ("model", "method", "data.files")
_HUB_NAME = re.compile(r"(?:hf://)?([\w.-]+(?:/[\w.-]+)?)")
_HUB_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?")


def is_ours(file: Path) -> bool:
    return file.name == NAME and file.is_file() and _MARK.encode() in file.read_bytes()


def write(
    folder: Path, config: Config, data: "DataLoader | None" = None, metrics: Path | None = None, step: int = 0
) -> None:
    """`metrics` is the run's metrics.jsonl, and `step` the step of these weights. A card of the user's own stays."""
    if (folder / NAME).exists() and not is_ours(folder / NAME):
        return
    source = Path(config.model).expanduser()
    inherited, earlier = _read(source / NAME)
    base = _hub_name(config.model) or inherited.get("base_model")
    is_adapter, is_diffusion = any(folder.glob("adapter_config.json")), config.method in DIFFUSION_METHODS
    header = {
        "base_model": base,
        "library_name": "diffusers" if is_diffusion else "peft" if is_adapter else "transformers",
        **{key: value for key, value in inherited.items() if key.startswith("license")},
        "datasets": [x[5:].removeprefix("datasets/").partition("?")[0] for x in config.data.files if x[:5] == "hf://"],
        "tags": ["skylift", *([config.method] if metrics else []), *(["lora"] if config.lora.rank else [])],
    }
    start = _code(_hub_name(config.model) or _short(config.model))
    how = f"by `--method {config.method}` for {step:,} steps" if metrics else "in a Python loop of its own"
    version = importlib.metadata.version("skylift")
    sections = [
        f"---\n{yaml.safe_dump({key: x for key, x in header.items() if x}, sort_keys=False)}---\n{_MARK}",
        f"# {_cell(Path(base or _short(config.model)).name)}, trained with Skylift",
        f"Trained from {start} {how}{', with LoRA' * bool(config.lora.rank)}, using Skylift {version}.",
        *(_data(data) if data else []),
        *(_scores(metrics, step) if metrics and metrics.is_file() else []),
        *_options(config),
        *_history(earlier),
    ]
    write_text(folder / NAME, "\n\n".join(sections) + "\n")


def write_merged(folder: Path, adapter: Path, base: str) -> None:
    """For a model with `adapter` merged into it: the adapter's card if Skylift wrote that, or else a short one."""
    header, body = _read(adapter / NAME)
    body = (
        body
        or f"# {_cell(Path(base).name)} with an adapter\n\nSkylift has merged {_code(_short(str(adapter)))} into it.\n"
    )
    header = {"base_model": _hub_name(base)} | header | {"library_name": "transformers"}
    listed = yaml.safe_dump({key: x for key, x in header.items() if x}, sort_keys=False)
    write_text(folder / NAME, f"---\n{listed}---\n{_MARK}\n\n{body}")


def _read(file: Path) -> tuple[dict[str, Any], str]:
    """A card's metadata and, if Skylift wrote it, its text. Of another's card only the licence carries over."""
    with suppress(OSError, TypeError, ValueError, RecursionError, yaml.YAMLError):
        content = file.read_text(encoding="utf-8")
        if match := re.match(r"---\n(.*?\n)---\n", content, re.DOTALL):
            header, body = dict(yaml.safe_load(match[1])), content.partition(_MARK)[2].lstrip()
            return {
                k: x for k, x in header.items() if body or (str(k).startswith("license") and isinstance(x, str))
            }, body
    return {}, ""


def _hub_name(model: str) -> str | None:
    if cached := _HUB_CACHE.fullmatch(model):
        return f"{cached[1]}/{cached[2]}"
    match = None if Path(model).expanduser().exists() else _HUB_NAME.fullmatch(model)
    return match[1] if match else None


def _short(value: str) -> str:
    """A path's last name, with its parent's if it is a run's `model`."""
    value = re.sub(r"https?://\S+", "URL", value)
    if not (match := re.fullmatch(r"(model:|\w+=)?(/.*)", value)):
        return value
    parts = Path(match[2]).parts[1:]
    return (match[1] or "") + "/".join(parts[-2:] if parts[-1:] == ("model",) else parts[-1:])


def _source(name: str) -> str:
    return name if name.startswith("hf://") else Path(name).name or name


def _cell(value: Any) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*\[\]<>|&$~])", r"\\\1", printable(" ".join(str(value).split())))


def _code(value: str) -> str:
    return f"`{printable(' '.join(value.replace('`', ' ').split()))}`"


def _table(heads: list[str], rows: list[list[Any]]) -> str:
    lines = [heads, ["---"] * len(heads), *([_cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _data(data: "DataLoader") -> list[str]:
    rows = []
    for name, manifest in zip(data._kinds, data._manifests, strict=False):  # The validation's names come last.
        if "rows" in manifest:  # A diffusion run counts only its samples.
            size = manifest.get("bytes", {}).get("tokens")
            rows.append([_source(name), manifest["schema"], f"{manifest['rows']:,}", f"{size // 4:,}" if size else ""])
    names = ", ".join(_code(_source(name)) for name in data._kinds)
    listed = _table(["source", "holds", "rows", "tokens in all"], rows) if rows else f"From {names}."
    held_out = f", and {len(data._validation):,} more were held out for validation" * bool(len(data._validation))
    return ["## Data", listed, f"An epoch has {len(data):,} samples{held_out}."]


def _scores(metrics: Path, step: int) -> list[str]:
    """The last value of each that was logged by `step`."""
    found: dict[str, list[Any]] = {}
    with metrics.open("rb") as file:
        for line in file:
            with suppress(KeyError, TypeError, ValueError):
                row = dict(json.loads(line))
                for name, value in row.items() if row["step"] <= step else ():
                    if value is not None and (name in ("loss", "reward") or name.startswith("eval_")):
                        found[name] = [name, f"{value:.4f}", f"{row['step']:,}"]
    about = "Those named `eval_` are on held-out data, and the others are of one training step."
    return ["## Scores", _table(["metric", "value", "step"], list(found.values())), about] if found else []


def _options(config: Config) -> list[str]:
    def shown(value: Any) -> str:
        if isinstance(value, tuple):
            return " ".join(map(shown, value))
        return _short(value) if isinstance(value, str) else json.dumps(value)

    rows = [
        [flag(key), shown(value)]
        for key, value in flatten(config).items()
        if value != DEFAULTS[key] and not FIELDS[key].metadata["free"] and key not in _SHOWN_ELSEWHERE
    ]
    return ["## Options", _table(["option", "value"], rows), "The others that bear on the result had their defaults."]


def _history(earlier: str) -> list[str]:
    """The source's own card, one level down, and then those before it."""
    own, _, before = earlier.partition(f"\n{_HISTORY}\n")
    own = re.sub(r"^## ", "### ", own.partition("\n")[2].strip(), flags=re.MULTILINE)
    return [_HISTORY, *filter(None, [own, before.strip()])] if own else []
