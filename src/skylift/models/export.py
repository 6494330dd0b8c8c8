"""Saving a plain Hugging Face folder with every tensor that the source had, under the name that it had."""

import copy
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from skylift.models.source import OVERRIDES_FILE, OVERRIDES_VERSION, Source
from skylift.models.weights import StoredWeights

SHARD_BYTES = 5 * 10**9
_QUANTISATION_PARTS = ("_scale_inv", ".activation_scale", "_blocks", "_scales")
Tensors = Iterable[tuple[str, torch.Tensor]]


def save_tokenizer(folder: Path, source: Source, stop_ids: list[int] | None) -> None:
    """With `stop_ids`, also the generation config, which must stop at the tokens that ended the trained turns."""
    source.tokenizer.save_pretrained(folder)
    if stop_ids is not None:
        generation = source.generation_config()
        stops = list(dict.fromkeys([*source.stop_ids(), *stop_ids]))
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        generation._from_model_config = False  # or transformers may rebuild it from config.json
        generation.to_json_file(folder / "generation_config.json")


def save_adapter(folder: Path, wrapper: Any, source: Source) -> None:
    wrapper.save_pretrained(folder, save_embedding_layers=False)
    shutil.copymode(folder / "adapter_config.json", folder / "adapter_model.safetensors")
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
    if source.overrides:
        record = {"version": OVERRIDES_VERSION, "model_config": source.overrides}
        (folder / OVERRIDES_FILE).write_text(json.dumps(record, indent=2))


def save_config(folder: Path, model: Any, source: Source, dtype: torch.dtype, scorer: bool) -> None:
    config = copy.deepcopy(source.config)
    for part in (config, config.get_text_config()):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
        vars(part).pop("auto_map", None)  # it points at the source's own code, which was not used
        if not scorer and hasattr(part, "tie_word_embeddings"):
            part.tie_word_embeddings = part.tie_word_embeddings and _head_is_tied(model)
    if scorer or type(model.config) is type(config):  # else the model is the text part of a larger one
        config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    for file in source.folder.glob("*processor_config.json"):  # goes with the vision tower that is carried over
        shutil.copyfile(file, folder / file.name)


def _head_is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is None or head.weight is model.get_input_embeddings().weight


def disk_tensors(model: Any, source: Source, stored: StoredWeights, dtype: torch.dtype) -> Tensors:
    """Every tensor of the export, a layer at a time."""
    state = model.state_dict(keep_vars=True)
    tied = getattr(model, "_tied_weights_keys", None) or {}
    prefix = f"{model.base_model_prefix}."
    strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    written = set()
    # A conversion may join several tensors of one layer, never of two.
    layers: dict[str, list[str]] = {}
    for name in state:
        layers.setdefault(match.group() if (match := re.match(r".*?\.\d+\.", name)) else name, []).append(name)
    for names in layers.values():
        part = {}
        for name in names:
            if name in tied and state[name] is state.get(tied[name]) and name not in stored:
                continue
            tensor = state[name].detach().cpu()
            exact = not tensor.is_floating_point() or any(re.search(rf"(^|\.){word}", name) for word in strict)
            part[name] = tensor if exact else tensor.to(dtype)
        for name, tensor in revert_weight_conversion(model, part).items():
            # Some checkpoints (GPT-2) have no prefix. With a new head on top, the names must be the standard ones.
            if name not in stored and name.removeprefix(prefix) in stored and _head_adds_nothing(model, state):
                name = name.removeprefix(prefix)
            written.add(name)
            yield name, tensor
    if "score.weight" not in state:
        yield from _carried(source, stored, written, prefix, dtype)


def _head_adds_nothing(model: Any, state: dict[str, torch.Tensor]) -> bool:
    return "score.weight" not in state and _head_is_tied(model)


def _carried(source: Source, stored: StoredWeights, written: set[str], prefix: str, dtype: torch.dtype) -> Tensors:
    """What transformers did not load, such as multi-token-prediction layers and a vision tower, unchanged."""
    scheme = getattr(source.config, "quantization_config", None) or {}
    block = tuple(scheme.get("weight_block_size") or (128, 128))
    new_depth = any(re.search("n_layer|num_.*layers", name) for name in source.overrides)
    for name in stored:
        if name in written or prefix + name in written or (scheme and name.endswith(_QUANTISATION_PARTS)):
            continue
        if new_depth and re.match(r"((model|transformer|backbone|language_model)\.)*(layers|h)\.\d+\.", name):
            continue
        yield name, stored.dequantised(name, block).to(dtype) if f"{name}_scale_inv" in stored else stored[name]


def save_shards(folder: Path, tensors: Tensors) -> None:
    """Write safetensors files, holding at most one of them in memory."""
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    total = held = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / f"{len(shards)}.part")  # safetensors makes it private
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        pending[name] = tensor.clone(memory_format=torch.contiguous_format)  # safetensors refuses views and twins
        total, held = total + tensor.nbytes, held + tensor.nbytes
    flush()
    homes: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        homes |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
