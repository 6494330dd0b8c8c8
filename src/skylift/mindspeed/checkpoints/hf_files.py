"""Finds, checks and copies a model's Hugging Face config and tokenizer, which a Megatron checkpoint does not hold."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from skylift.console import say, warn
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import HF_SUBFOLDER
from skylift.mindspeed.checkpoints.rank_files import MegatronCheckpoint
from skylift.models.source import ModelSource, open_source, read_json

WRONG_CONFIG = "Give the config of the model that it holds, with --config."
_PATTERNS = "config.json generation_config.json tokenizer* *tokens*.json vocab.* merges.txt chat_templ*"


def files(folder: Path) -> list[Path]:
    return sorted({file for pattern in _PATTERNS.split() for file in folder.glob(pattern) if file.is_file()})


def copy(source: ModelSource, target: Path, changes: dict[str, Any]) -> None:
    """The copied config gets `changes`. It names no quantisation, since the weights beside it will be plain ones."""
    target.mkdir(exist_ok=True)
    for file in files(source.folder):
        shutil.copyfile(file, target / file.name)
    old = read_json(target / "config.json")
    new = {key: value for key, value in old.items() if key not in ("quantization_config", "auto_map")} | changes
    if "dtype" in changes and "dtype" not in old and "torch_dtype" in old:
        new["torch_dtype"] = new.pop("dtype")
    if new != old:
        (target / "config.json").write_text(json.dumps(new, indent=2))


def find(checkpoint: MegatronCheckpoint, given: str | Path | None) -> ModelSource:
    """The folder that was given, or else one kept with the checkpoint, or else one that its args name."""
    folder, args = checkpoint.folder, checkpoint.args
    nearby = [folder / HF_SUBFOLDER, folder.parent / HF_SUBFOLDER]
    nearby += [folder.parent] if folder.name.startswith(("iter_", "release")) else []
    named = [Path(args[key]) for key in ("tokenizer_name_or_path", "load_dir") if isinstance(args.get(key), str)]
    found = given or next((path for path in nearby + named if (path / "config.json").is_file()), None)
    if not found:
        fix = "Name the Hugging Face model that it came from, with --config."
        raise SkyliftError(f"{folder} has no config or tokenizer. {fix}")
    if found in named:
        say(f"The config and tokenizer are taken from {found}, which the checkpoint names.")
    if (source := open_source(str(found), {})).adapter:
        raise SkyliftError(f"--config {found} is an adapter. Name the whole model.")
    return source


def check(source: ModelSource, checkpoint: MegatronCheckpoint) -> None:
    """Compare the config with the checkpoint's args, for the differences that the tensors' shapes would not show."""
    config, args, folder = source.config, checkpoint.args, checkpoint.folder
    heads = {"num_attention_heads": config.num_attention_heads}
    if args.get("group_query_attention") and not getattr(config, "kv_lora_rank", None):
        heads["num_query_groups"] = config.num_key_value_heads
    for name, value in heads.items():
        if checkpoint.int_arg(name, value) != value:
            instead = f"{source.folder / 'config.json'} has {value}"
            raise SkyliftError(f"{folder} was saved with {name} {args[name]}, and {instead}. {WRONG_CONFIG}")
    if args.get("apply_layernorm_1p") or args.get("layernorm_zero_centered_gamma"):
        raise SkyliftError(f"{folder} has norms that add 1 to their weight, which no {config.model_type} has.")
    for name, value in (("rotary_base", config.rope_parameters["rope_theta"]), ("norm_epsilon", config.rms_norm_eps)):
        if isinstance(args.get(name), int | float) and not math.isclose(args[name], value):
            warn(f"the checkpoint was saved with {name} {args[name]}, and the config, which is kept, has {value}.")
