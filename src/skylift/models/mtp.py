"""Multi-token prediction (DeepSeek-V3, arXiv:2412.19437, section 2.2): the layers that transformers leaves out.

MTP layers follow the model's own in its list of layers, as they do in the published checkpoints. So they are loaded,
sharded and saved like any other block, and the family's forward, which stops at `num_hidden_layers`, skips them.
Qwen's checkpoints have theirs apart, under `mtp.`, so those are renamed on the way in and out.
"""

import copy
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import nn

from skylift.console import say
from skylift.errors import SkyliftError
from skylift.models import structure
from skylift.models.source import ModelSource
from skylift.models.weights import StoredWeights

# Each family, and whether its checkpoints repeat the embedding and the head in every such layer.
FAMILIES = {"deepseek_v3": True, "deepseek_v32": True, "glm4_moe": True, "glm_moe_dsa": False}
_STORED_APART = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
FAMILIES |= dict.fromkeys(_STORED_APART, False)
# Their names for the parts of a layer, by ours. The last is for the block itself.
_APART = {"eh_proj.": "mtp.fc.", "enorm.": "mtp.pre_fc_norm_embedding.", "hnorm.": "mtp.pre_fc_norm_hidden."}
_APART |= {"shared_head.norm.": "mtp.norm.", "": "mtp.layers.0."}
Tensors = Iterable[tuple[str, torch.Tensor]]
_LAYER_KINDS = {"mlp_layer_types": "sparse", "indexer_types": "full"}


class MtpLayer(nn.Module):
    """A mixin for the family's layer class. Its input is [1, tokens, 2 * hidden]: an embedding, then a hidden state."""

    def __init__(self, config: Any, index: int, norm: Any) -> None:
        super().__init__(config, index)
        size, eps = config.hidden_size, config.rms_norm_eps
        self.enorm, self.hnorm = norm(size, eps), norm(size, eps)
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.shared_head = nn.ModuleDict({"norm": norm(size, eps)})

    def forward(self, hidden_states: torch.Tensor, **options: Any) -> Any:
        embedded, hidden = hidden_states.chunk(2, dim=-1)
        mixed = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        return structure.map_hidden_output(self.shared_head["norm"], super().forward(mixed.to(hidden.dtype), **options))


@cache
def model_class(causal: Any, depth: int) -> Any:
    """A subclass with `depth` MTP layers. It keeps the class name, by which transformers finds weight conversions."""

    def build(self: Any, config: Any) -> None:
        causal.__init__(self, config)
        for _ in range(depth if self.model.layers else 0):  # A probe model may have no layers.
            self.model.layers.append(_layer(self.model))

    return type(causal.__name__, (causal,), {"__init__": build, "__module__": causal.__module__})


@cache
def _layer_class(block: Any) -> Any:
    return type(f"{block.__name__}Mtp", (MtpLayer, block), {})


def _layer(body: Any) -> nn.Module:
    index, config = len(body.layers), copy.deepcopy(body.config)
    config.first_k_dense_replace = 0
    vars(config).update({name: [kind] * (index + 1) for name, kind in _LAYER_KINDS.items() if name in vars(config)})
    if is_stored_apart(config):
        config.layer_types = ["full_attention"] * (index + 1)
    layer = _layer_class(body.layers[0].__class__)(config, index, type(body.norm))
    for module in layer.modules():
        if hasattr(module, "config"):  # The attention and experts implementations are read from the shared config.
            module.config = body.config
    return layer


def layers(model: Any) -> dict[str, MtpLayer]:
    """The model's MTP layers, by the prefix of their weights' names."""
    path, blocks = structure.block_list(model)
    return {f"{path}.{index}.": block for index, block in enumerate(blocks) if isinstance(block, MtpLayer)}


def is_stored_apart(config: Any) -> bool:
    return config.model_type in _STORED_APART


def names_in_model(model: Any, stored_names: list[str]) -> dict[str, str]:
    """For the tensors of an MTP layer that is stored apart, the names that they would have among the model's layers."""
    return {
        name: prefix + ours + name.removeprefix(theirs)
        for prefix in (layers(model) if is_stored_apart(model.config) else ())
        for name in stored_names
        for ours, theirs in _APART.items()
        if name.startswith(theirs)
    }


def _is_stored(model: Any, prefix: str, stored: StoredWeights) -> bool:
    return stored.has("mtp.fc.weight" if is_stored_apart(model.config) else f"{prefix}eh_proj.weight")


def require_stored(model: Any, stored: StoredWeights) -> None:
    """Under LoRA, a layer that starts from random weights would stay so."""
    for number, prefix in enumerate(layers(model), 1):
        if not _is_stored(model, prefix, stored):
            raise SkyliftError(
                f"the checkpoint has no multi-token-prediction layer {number} to adapt. "
                "Lower --mtp.layers, or leave out --lora.rank to train one."
            )


def adapted_layers(config: Any, paths: Iterable[str]) -> int:
    """How many MTP layers a model needs to have all the modules at `paths`."""
    indices = [int(match[1]) for path in paths if (match := re.match(r"model\.layers\.(\d+)\.", path))]
    beyond = (
        max(indices, default=0) + 1 - config.get_text_config().num_hidden_layers if config.model_type in FAMILIES else 0
    )
    return max(beyond, 0)


def absent_layer_tensors(model: Any, missing: set[str]) -> set[str]:
    """The `missing` tensors that make up whole MTP layers. If only part of one is missing, the files are damaged."""
    names: set[str] = set()
    for number, (prefix, layer) in enumerate(layers(model).items(), 1):
        if (tensors := {prefix + name for name in layer.state_dict()}) <= missing:
            say(f"The checkpoint has no multi-token-prediction layer {number}, so that starts from random weights.")
            names |= tensors
    return names


def with_mtp_layer_count(model: Any, source: ModelSource, stored: StoredWeights) -> ModelSource:
    """`source` with a config that counts the export's MTP layers: those trained, and any that are copied over."""
    if not layers(model):
        return source
    config, (path, blocks) = copy.deepcopy(source.config), structure.block_list(model)
    if is_stored_apart(config):
        config.get_text_config().mtp_num_hidden_layers = 1
        return replace(source, config=config)
    end = next(index for index in count(len(blocks)) if not _is_stored(model, f"{path}.{index}.", stored))
    keeps_all = "num_hidden_layers" not in source.overrides
    config.num_nextn_predict_layers = (end if keeps_all else len(blocks)) - config.num_hidden_layers
    return replace(source, config=config)


def as_published(model: Any, tensors: Tensors, stored: StoredWeights) -> Tensors:
    """The tensors of an export, with those of MTP layers as the family's checkpoints have them."""
    if is_stored_apart(model.config) and layers(model):
        return _stored_apart(next(iter(layers(model))), tensors, stored)
    return _with_repeated_weights(model, tensors, stored)


def _stored_apart(prefix: str, tensors: Tensors, stored: StoredWeights) -> Tensors:
    for name, tensor in tensors:
        if name.startswith(prefix):
            own = name.removeprefix(prefix)
            name = next(theirs + own.removeprefix(ours) for ours, theirs in _APART.items() if own.startswith(ours))
            if tensor.ndim == 3 and name not in stored:  # stacked experts, which most releases have one by one
                path, _, kind = name.rpartition(".")
                parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
                for index, expert in enumerate(tensor):
                    yield from zip((f"{path}.{index}.{x}.weight" for x in parts), expert.chunk(len(parts)), strict=True)
                continue
        yield name, tensor


def _with_repeated_weights(model: Any, tensors: Tensors, stored: StoredWeights) -> Tensors:
    """Yield `tensors`, and the trained embedding and head again wherever the checkpoint repeats them in MTP layers."""
    copies: dict[str, list[str]] = {}
    for prefix in layers(model):
        embedding = "model.embed_tokens.weight"
        head = embedding if model.lm_head.weight is model.get_parameter(embedding) else "lm_head.weight"
        repeats = FAMILIES[model.config.model_type] and not _is_stored(model, prefix, stored)
        for suffix, name in (("embed_tokens.weight", embedding), ("shared_head.head.weight", head)):
            if repeats or prefix + suffix in stored:
                copies.setdefault(name, []).append(prefix + suffix)
    for name, tensor in tensors:
        yield from ((each, tensor) for each in (name, *copies.get(name, ())))
