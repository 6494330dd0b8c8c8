"""A model's folder made without training, a tensor at a time: from a checkpoint, or with an adapter merged."""

from dataclasses import replace
from pathlib import Path

import torch

from skylift.checkpoint.checkpoints import Checkpoint
from skylift.checkpoint.tied_head import stored_key
from skylift.errors import SkyliftError
from skylift.models import load, lora, model_card, mtp, vocabulary
from skylift.models.initial_weights import InitialWeights
from skylift.models.model_with_adapter import ModelWithAdapter
from skylift.models.options import DTYPES, ModelOptions
from skylift.models.rounding import RoundingLoss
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
    keys = checkpoint.keys()
    first = {tensor: name for name, tensor in reversed(state.items())}

    def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor, key = state[name], f"model/{first[state[name]]}"
        if key in saved or tensor.requires_grad:
            return saved.whole(stored_key(key, keys), tuple(tensor.shape)).to(dtype)
        return (buffers[name] if name in buffers else initial.read(name, Region.whole(tensor.shape))).to(dtype)

    exported.export(target, stop_ids, fetch, 1, "none")


def merged(target: Path, source: ModelSource, allow_pickle: bool, export_dtype: str = "auto") -> None:
    """By default in the type of the model that the adapter was trained on. The sums are made in fp32."""
    adapter = source.adapter
    assert adapter
    is_reward = lora.stored_options(adapter).get("task_type") == "SEQ_CLS"
    if is_reward:
        load.configure_reward_model(source)
    adapted = lora.adapted_modules(vocabulary.adapter_shapes(adapter))
    # It may have been trained on the whole of a multimodal model, or on the language model alone.
    mtp_layers = mtp.adapted_layers(source.config, adapted)
    text_only = load.build_meta_model(load.model_class(source, is_reward, mtp_layers), source.config)
    source = replace(source, with_media=not adapted <= dict(text_only.named_modules()).keys())
    if export_dtype == "auto":
        export_dtype = next((name for name, dtype in DTYPES.items() if dtype == source.config.dtype), "fp32")
    options = ModelOptions(is_reward=is_reward, export_dtype=export_dtype, mtp_layers=mtp_layers)
    rounding = RoundingLoss(DTYPES[export_dtype])
    stored = StoredWeights(source, allow_pickle).required()
    initial = InitialWeights(options, source, stored, torch.float32)
    meta_model = initial.meta_model()
    if strangers := adapted - dict(meta_model.named_modules()).keys():
        raise SkyliftError(f"{source.adapter} adapts {min(strangers)}, which {source.base} does not have.")
    exported = ModelWithAdapter(options, source, stored, meta_model)
    state, buffers = exported.model.state_dict(), initial.buffers(exported.model)

    def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
        if name in buffers:
            return buffers[name].to(dtype)
        tensor = initial.read(name, Region.whole(state[name].shape))
        if dtype != torch.float32 and (before := initial.before_merging(name)) is not None:
            rounding.add(before.float(), tensor.float())
        return tensor.to(dtype)

    exported.export(target, [], fetch, 1, "none")
    model_card.write_merged(target, adapter, source.base)
    rounding.report("To keep it all, add --export-dtype fp32, or use the adapter unmerged.")
