"""A fingerprint of a starting model: its configs, its tokenizer and every one of its weights.

The weights are read whole, once on each machine for as long as their files stay as they are: see `cached_checksum`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from skylift.config import Config, DataConfig
from skylift.data.cache import cached_checksum, files_checksum, hash_files, hash_in_parallel
from skylift.files import fingerprint
from skylift.models.source import OVERRIDES_FILE, ModelSource, read_json
from skylift.models.weights import StoredWeights

# Saving a model again, or moving it, changes these and nothing that it computes.
_IGNORED_KEYS = {
    *("transformers_version", "peft_version", "_diffusers_version"),
    *("_name_or_path", "base_model_name_or_path", "use_cache"),
}
_TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "chat_template.*", "*.model")


@dataclass(frozen=True)
class ModelFingerprint:
    values: dict[str, Any]  # what a run records
    config_files: list[Path]
    tokenizer_files: list[Path]
    weight_files: list[Path]

    def change_since(self, recorded: dict[str, Any]) -> str | None:
        """How this model differs from the one whose `values` were `recorded`, or None."""
        configs, tokenizer = self.values["configs"], self.values["tokenizer"]
        for name in configs.keys() & recorded["configs"].keys():
            then, now = recorded["configs"][name], configs[name]
            for key in sorted(then.keys() | now.keys()):
                if (old := json.dumps(then.get(key))) != (new := json.dumps(now.get(key))):
                    return f"{key} in {name} was {old[:200]} and is {new[:200]}"
        differ = {name for name in tokenizer if tokenizer[name] != recorded["tokenizer"].get(name)}
        # New files that load the same were only saved again. Old files that load otherwise met a newer library.
        if "vocabulary" in differ or {"files", "loaded"} <= differ:
            return "its tokenizer or chat template differs"
        return "its weights differ" if self.values["weights"] != recorded["weights"] else None


def of_language_model(source: ModelSource, stored: StoredWeights, config: Config) -> ModelFingerprint:
    files = [source.folder / "config.json", *source.processor_folder.glob("*processor_config.json")]
    files += [source.adapter / name for name in ("adapter_config.json", OVERRIDES_FILE)] if source.adapter else []
    files = [file for file in files if file.is_file()]
    configs = {file.name: _config(file) for file in files}
    tokenizer, tokenizer_files = _tokenizer(source.tokenizer, config.data.chat_template)
    weight_files = sorted(x for x in stored.folder.iterdir() if x.suffix in (".safetensors", ".bin") and x.is_file())
    if source.in_memory:
        # Its configs are of transformers' making. Without an adapter it learns in place, and so changes by itself.
        configs, weights = {}, _hash_tensors(source.in_memory.state) if config.lora.rank else None
    elif stored.pickled:  # A pickle may have to be read whole for each of its tensors.
        weights = files_checksum(config.data, [file for file in weight_files if file.name.startswith("pytorch_model")])
    else:  # Hashing by tensor lets the same weights be sharded in another way.
        files_read = [*weight_files, *stored.folder.glob("*.index.json")]
        weights = cached_checksum(config.data, "tensors", files_read, lambda: _hash_tensors(stored))
    values = {"configs": configs, "tokenizer": tokenizer, "weights": weights}
    return ModelFingerprint(values, [] if source.in_memory else files, tokenizer_files, weight_files)


def of_pipeline(folder: Path, options: DataConfig) -> ModelFingerprint:
    """A diffusers pipeline has a folder for each part."""
    parts = [name for name, value in read_json(folder / "model_index.json").items() if isinstance(value, list)]
    files = sorted(file for part in parts for file in folder.glob(f"{part}/*") if file.is_file())
    tokenizer_files = [file for file in files if file.parent.name.startswith("tokenizer")]
    config_files = [x for x in files if x.name.endswith("config.json") and x not in tokenizer_files]
    weight_files = [file for file in files if file.suffix == ".safetensors"]
    values = {
        "configs": {str(file.relative_to(folder)): _config(file) for file in config_files},
        "tokenizer": {"vocabulary": hash_files(tokenizer_files)},
        "weights": [part_checksum(folder / part, options) for part in sorted(parts)],
    }
    return ModelFingerprint(values, config_files, tokenizer_files, weight_files)


def part_checksum(part: Path, options: DataConfig) -> str:
    """Of the weights of one part of a pipeline."""
    return files_checksum(options, sorted(part.glob("*.safetensors")))


def _config(file: Path) -> dict[str, Any]:
    values = json.loads(json.dumps(read_json(file), sort_keys=True))
    # peft writes its sets of module names in any order.
    values |= {key: sorted(x) for key, x in values.items() if key.endswith("_modules") and isinstance(x, list)}
    return {key: value for key, value in values.items() if key not in _IGNORED_KEYS}


def _tokenizer(tokenizer: Any, template: str | None) -> tuple[dict[str, str], list[Path]]:
    """Its hashes and its files. `template` is the option that may name a file with another chat template."""
    home = Path(tokenizer.name_or_path) if tokenizer.name_or_path else None
    files = sorted({file for pattern in _TOKENIZER_FILES for file in home.glob(pattern)}) if home else []
    files = [file for file in [*files, *([Path(template)] if template else [])] if file.is_file()]
    # This leaves out the first fields, truncation and padding, which any call of the tokenizer may set.
    backend = tokenizer.backend_tokenizer.to_str().partition('"added_tokens"')[2]
    loaded = fingerprint([backend, tokenizer.special_tokens_map, tokenizer.chat_template])
    hashes = {"vocabulary": fingerprint(tokenizer.get_vocab()), "loaded": loaded}
    return hashes | {"files": hash_files(files) if files else loaded}, files


def _hash_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    def read(name: str) -> memoryview:
        return tensors[name].detach().cpu().flatten().view(torch.uint8).numpy().data

    names = sorted(tensors)
    return fingerprint([names, hash_in_parallel(read, names)])
