"""Estimates of a run's memory, from which the token budget is chosen."""

from dataclasses import dataclass
from typing import Any

import torch

from skylift.config import Config, MemoryConfig
from skylift.distributed.layout import COPY, FSDP, Layout
from skylift.models.hf_compat import a_layer, active_weights, block_list, expert_modules, key_floats
from skylift.models.low_precision import linears
from skylift.models.model_with_adapter import DTYPES
from skylift.ops import nf4
from skylift.ops.head_plain import CHUNK_LOGITS

MOST_TOKENS = 65536
HEADROOM = 0.6  # the share of free memory to plan on: the estimate is rough, and allocators fragment


def _floats_per_token_and_layer(config: Any) -> int:
    """What a block keeps for its backward pass."""
    config = a_layer(config)
    hidden = config.hidden_size
    dense = getattr(config, "intermediate_size", None) or 4 * hidden
    dense = max(dense) if isinstance(dense, list) else dense
    chosen = getattr(config, "num_experts_per_tok", None) or 0
    if not isinstance(chosen, int) or not chosen:
        return 10 * hidden + 4 * dense
    expert = getattr(config, "moe_intermediate_size", None) or dense
    return 10 * hidden + (chosen + 1) * (4 * expert + 2 * hidden)


def activation_bytes(config: Any, dtype: torch.dtype, options: MemoryConfig) -> tuple[int, int]:
    """For one token: what the forward pass keeps, and what computing a block again needs until the last is done."""
    layers, layer, hidden = config.num_hidden_layers, _floats_per_token_and_layer(config), a_layer(config).hidden_size
    if options.mlp_chunk and not getattr(config, "num_experts_per_tok", None):
        layer = 12 * hidden
    again = 0 if options.recompute in ("auto", "none") else options.recompute_layers or layers
    kept = again * min(layer, hidden * (7 if options.recompute == "selective" else 1.4)) + (layers - again) * layer
    kept = min(kept, layer) if options.offload_activations else kept * options.batches_per_gather
    size = 4 if dtype == torch.float32 else 3  # under bf16 the residual stream and the norms stay in fp32
    return int(kept) * size, 2 * layer * bool(again) * size


def bytes_per_token(config: Any, dtype: torch.dtype, options: MemoryConfig) -> int:
    """The activations at their peak, which is when the backward pass of the last block begins."""
    return sum(activation_bytes(config, dtype, options))


def key_cost(config: Any) -> float:
    """One gathered key and value, as a share of what one token holds."""
    return min(0.25, key_floats(config) / _floats_per_token_and_layer(config))


def attention_cost(config: Any) -> float:
    """The work of attention for one token and one key, as a share of the token's work in the layer's matmuls."""
    # The floats that a token keeps are near the number of columns that it passes through, each of `hidden` weights.
    return 1 / (0.75 * _floats_per_token_and_layer(config)) if hasattr(config, "num_attention_heads") else 0.0


@dataclass(frozen=True)
class ParameterCounts:
    """Counts of a model's weights."""

    weights: int
    learning: int
    active: float  # that one token is multiplied by
    blocks: list[tuple[int, int]]  # for each, those outside its experts and those inside
    quantisable: int

    @classmethod
    def of(cls, model: Any) -> "ParameterCounts":
        def count(*modules: Any) -> int:
            return sum(x.numel() for module in modules for x in module.parameters())

        text, blocks = model.config.get_text_config(), block_list(model)[1]
        experts = [count(*expert_modules(block)) for block in blocks]
        return cls(
            count(model),
            sum(x.numel() for x in model.parameters() if x.requires_grad),
            active_weights(blocks, text) + text.vocab_size * a_layer(text).hidden_size,
            [(count(block) - own, own) for block, own in zip(blocks, experts, strict=True)],
            sum(x.weight.numel() for x in linears(model, nf4.BLOCK).values()),
        )


def _gathered(census: ParameterCounts, layout: Layout) -> int:
    """What FSDP holds unsharded: a pipeline's whole stages; else the embedding, the head and two blocks."""
    blocks = [dense // layout.tp + experts // layout.ep for dense, experts in census.blocks]
    outside = (census.weights - sum(map(sum, census.blocks))) // layout.tp
    if layout.pp > 1:
        return (outside + sum(blocks)) // layout.pp
    return outside + min(sum(blocks), 2 * max(blocks, default=0))


def sample_tokens(config: Config, length: int) -> int:
    """The two answers of a pair are never parted."""
    return length * (2 if config.method in ("dpo", "reward") else 1)


def flops_per_weight(config: Config) -> int:
    """For one token, forward and backward. A frozen weight gets no gradient."""
    return 4 if config.lora.rank else 6


def fixed_parts(config: Config, census: ParameterCounts, layout: Layout) -> dict[str, int]:
    """Bytes on one rank. In half precision the weights include the copy that matmuls read."""
    dtype, frozen = DTYPES[config.precision], bool(config.lora.rank)
    moments = 0 if config.memory.offload_optimizer else 2 if config.optim.states == "int8" else 8
    weights = census.weights * (dtype.itemsize if frozen else 4 + 2 * (dtype != torch.float32))
    weights -= census.quantisable * (16 * dtype.itemsize - 9) // 16 * (config.quant.base != "none")
    learning = 0 if frozen else census.learning
    whole = {"weights": weights, "gradients": 4 * learning, "optimizer": moments * learning}
    gathered = _gathered(census, layout) * (dtype.itemsize + (0 if frozen else 4))
    parts = {name: size // layout.pp // layout.size(COPY) for name, size in whole.items()}
    return parts | {"gathered": gathered if layout.size(FSDP) * layout.replicas > 1 else 0}


def fixed_bytes(config: Config, meta_model: Any, layout: Layout) -> int:
    return sum(fixed_parts(config, ParameterCounts.of(meta_model), layout).values())


def micro_tokens(config: Any, dtype: torch.dtype, options: MemoryConfig, room: int) -> int:
    """The token budget, given the bytes left beside `fixed_bytes`."""
    head = 3 * 4 * CHUNK_LOGITS + 8 * config.vocab_size * config.hidden_size
    return max(64, int((room * HEADROOM - head) / bytes_per_token(config, dtype, options)))
