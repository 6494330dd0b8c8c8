"""A model's folder made without training, a tensor at a time: from a checkpoint, or with an adapter merged."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from skylift.checkpoint.checkpoints import Checkpoint
from skylift.errors import SkyliftError, first_line
from skylift.models import load, lora
from skylift.models.initial_weights import InitialWeights
from skylift.models.model_with_adapter import ModelWithAdapter
from skylift.models.options import ModelOptions
from skylift.models.source import ModelSource
from skylift.models.weights import StoredWeights
from skylift.region import Region


def from_checkpoint(
    target: Path, checkpoint: Checkpoint, options: ModelOptions, source: ModelSource, stop_ids: list[int]
) -> None:
    """What the run would have exported after that step. What it does not train comes from `source`."""
    stored, saved = StoredWeights(source, options.allow_pickle), checkpoint.reader()
    initial = InitialWeights(options, source, stored, torch.float32)
    exported = ModelWithAdapter(options, source, stored, initial.meta_model())
    state, buffers = exported.model.state_dict(keep_vars=True), initial.buffers(exported.model)
    first = {tensor: name for name, tensor in reversed(state.items())}

    def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor, key = state[name], f"model/{first[state[name]]}"
        if key in saved or tensor.requires_grad:
            return saved.whole(key, tuple(tensor.shape)).to(dtype)
        return (buffers[name] if name in buffers else initial.read(name, Region.whole(tensor.shape))).to(dtype)

    exported.export(target, stop_ids, fetch, 1, "none")


def merged(target: Path, source: ModelSource, allow_pickle: bool) -> None:
    """In the type of the model that the adapter was trained on. The sums are made in fp32."""
    adapter = source.adapter
    assert adapter
    is_reward = lora.stored_options(adapter).get("task_type") == "SEQ_CLS"
    if is_reward:
        load.configure_reward_model(source)
    adapted = _adapted(adapter / "adapter_model.safetensors")
    # It may have been trained on the whole of a multimodal model, or on the language model alone.
    text_only = load.build_meta_model(load.model_class(source, is_reward), source.config)
    source = replace(source, with_media=not adapted <= dict(text_only.named_modules()).keys())
    options, stored = ModelOptions(is_reward=is_reward), StoredWeights(source, allow_pickle).required()
    initial = InitialWeights(options, source, stored, torch.float32)
    meta_model = initial.meta_model()
    if strangers := adapted - dict(meta_model.named_modules()).keys():
        raise SkyliftError(f"{source.adapter} adapts {min(strangers)}, which {source.base} does not have.")
    exported = ModelWithAdapter(options, source, stored, meta_model)
    state, buffers = exported.model.state_dict(), initial.buffers(exported.model)

    def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
        return (buffers[name] if name in buffers else initial.read(name, Region.whole(state[name].shape))).to(dtype)

    has_own = (adapter / "generation_config.json").exists()
    stops = ModelSource(source.base, adapter, None, source.config, {}, None).stop_ids() if has_own else []
    exported.export(target, stops, fetch, 1, "none")


def _adapted(file: Path) -> set[str]:
    """The modules' paths."""
    try:
        return lora.adapted_modules(safe_open(file, "pt").keys())
    except SafetensorError as error:
        raise SkyliftError(f"{file} cannot be read ({first_line(error)}). Copy it again.") from None
