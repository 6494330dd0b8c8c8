"""A model's config and tokenizer, which a Megatron checkpoint does not hold."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from skylift.console import say, warn
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints.folder import DESCRIPTION
from skylift.mindspeed.checkpoints.ranks import Ranks
from skylift.models.source import ModelSource, open_source, read_json

_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
    "chat_templ*",
]


def files(folder: Path) -> list[Path]:
    return sorted({file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()})


def copy(source: ModelSource, target: Path, **changes: Any) -> None:
    """The weights beside it will be plain ones, whatever those of `source` are."""
    target.mkdir(exist_ok=True)
    for file in files(source.folder):
        shutil.copyfile(file, target / file.name)
    given = read_json(target / "config.json")
    if "dtype" in changes and "dtype" not in given and "torch_dtype" in given:
        changes["torch_dtype"] = changes.pop("dtype")
    values = {key: value for key, value in given.items() if key not in ("quantization_config", "auto_map")} | changes
    if values != given:
        (target / "config.json").write_text(json.dumps(values, indent=2))


def find(ranks: Ranks, given: str | Path | None) -> ModelSource:
    """What was given, or is kept with the checkpoint, or what the job that wrote it was given."""
    near = [home / DESCRIPTION for home in (ranks.folder, ranks.folder.parent)]
    near += [ranks.folder.parent] if ranks.folder.name.startswith(("iter_", "release")) else []
    named = [Path(x) for key in ("tokenizer_name_or_path", "load_dir") if isinstance(x := ranks.args.get(key), str)]
    found = given or next((home for home in near + named if (home / "config.json").is_file()), None)
    if not found:
        raise SkyliftError(
            f"{ranks.folder} has no config or tokenizer. Name the Hugging Face model that it came from, with --config."
        )
    if found in named:
        say(f"The config and tokenizer are taken from {found}, which the checkpoint names.")
    source = open_source(str(found), {})
    if source.adapter:
        raise SkyliftError(f"--config {found} is an adapter. Name the whole model.")
    return source


def check(source: ModelSource, ranks: Ranks) -> None:
    """For what the tensors' shapes do not show."""
    config, args = source.config, ranks.args
    heads = {"num_attention_heads": config.num_attention_heads}
    if args.get("group_query_attention") and not getattr(config, "kv_lora_rank", None):
        heads["num_query_groups"] = config.num_key_value_heads
    for name, value in heads.items():
        if ranks.number(name, value) != value:
            raise SkyliftError(
                f"{ranks.folder} was saved with {name} {args[name]}, and {source.folder / 'config.json'} has {value}. "
                "Give the config of the model that it holds, with --config."
            )
    if args.get("apply_layernorm_1p") or args.get("layernorm_zero_centered_gamma"):
        raise SkyliftError(f"{ranks.folder} has norms that add 1 to their weight, which no {config.model_type} has.")
    for name, value in {
        "rotary_base": config.rope_parameters["rope_theta"],
        "norm_epsilon": config.rms_norm_eps,
    }.items():
        if isinstance(args.get(name), int | float) and not math.isclose(args[name], value):
            warn(f"the checkpoint was saved with {name} {args[name]}, and the config, which is kept, has {value}.")
