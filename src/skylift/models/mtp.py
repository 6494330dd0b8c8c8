"""Multi-token prediction (DeepSeek-V3, arXiv:2412.19437, section 2.2): the layers that transformers leaves out.

MTP layers follow the model's own in its list of layers, as they do in the published checkpoints. So they are loaded,
sharded and saved like any other block, and the family's forward, which stops at `num_hidden_layers`, skips them.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import nn

from skylift.console import say
from skylift.models import structure
from skylift.models.source import ModelSource
from skylift.models.weights import StoredWeights

# Each family, and whether its checkpoints repeat the embedding and the head in every such layer.
FAMILIES = {"deepseek_v3": True, "deepseek_v32": True, "glm4_moe": True, "glm_moe_dsa": False}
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
    layer = _layer_class(body.layers[0].__class__)(config, index, type(body.norm))
    for module in layer.modules():
        if hasattr(module, "config"):  # The attention and experts implementations are read from the shared config.
            module.config = body.config
    return layer


def layers(model: Any) -> dict[str, MtpLayer]:
    """The model's MTP layers, by the prefix of their weights' names."""
    path, blocks = structure.block_list(model)
    return {f"{path}.{index}.": block for index, block in enumerate(blocks) if isinstance(block, MtpLayer)}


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
    end = next(index for index in count(len(blocks)) if f"{path}.{index}.eh_proj.weight" not in stored)
    keeps_all = "num_hidden_layers" not in source.overrides
    config.num_nextn_predict_layers = (end if keeps_all else len(blocks)) - config.num_hidden_layers
    return replace(source, config=config)


def with_repeated_weights(
    model: Any, tensors: Iterable[tuple[str, torch.Tensor]], stored: StoredWeights
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield `tensors`, and the trained embedding and head again wherever the checkpoint repeats them in MTP layers."""
    copies: dict[str, list[str]] = {}
    for prefix in layers(model):
        embedding = "model.embed_tokens.weight"
        head = embedding if model.lm_head.weight is model.get_parameter(embedding) else "lm_head.weight"
        repeats = FAMILIES[model.config.model_type] and f"{prefix}eh_proj.weight" not in stored
        for suffix, name in (("embed_tokens.weight", embedding), ("shared_head.head.weight", head)):
            if repeats or prefix + suffix in stored:
                copies.setdefault(name, []).append(prefix + suffix)
    for name, tensor in tensors:
        yield from ((each, tensor) for each in (name, *copies.get(name, ())))
