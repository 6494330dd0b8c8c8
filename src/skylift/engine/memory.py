"""Estimates of a run's memory, from which the token budget is chosen."""

from dataclasses import dataclass
from typing import Any

import torch

from skylift.config import MemoryConfig, ParallelConfig
from skylift.distributed.layout import FSDP, REPLICA, Layout
from skylift.models.low_precision import linears
from skylift.models.options import ModelOptions
from skylift.models.structure import active_parameters, block_list, expert_modules, kv_size_per_token, layer_config
from skylift.ops import nf4
from skylift.ops.head_reference import CHUNK_LOGITS

MAX_MICRO_TOKENS = 65536
HEADROOM = 0.6  # the share of free memory to plan on: the estimate is rough, and allocators fragment


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a run's memory and speed depend on, besides the model's shape and the devices."""

    model: ModelOptions
    memory: MemoryConfig
    parallel: ParallelConfig
    optimizer_states: str
    micro_tokens: int | None
    samples: int  # in one step
    length: int  # of the longest sequence
    paired: bool  # whether a sample is two sequences that share a micro-batch

    @property
    def sample_tokens(self) -> int:
        return self.length * (2 if self.paired else 1)


def _floats_per_token_and_layer(config: Any) -> int:
    """What a block keeps for its backward pass."""
    config = layer_config(config)
    hidden = config.hidden_size
    dense = getattr(config, "intermediate_size", None) or 4 * hidden
    dense = max(dense) if isinstance(dense, list) else dense
    chosen = getattr(config, "num_experts_per_tok", None) or 0
    if not isinstance(chosen, int) or not chosen:
        return 10 * hidden + 4 * dense
    expert = getattr(config, "moe_intermediate_size", None) or dense
    return 10 * hidden + (chosen + 1) * (4 * expert + 2 * hidden)


def activation_bytes(config: Any, dtype: torch.dtype, options: MemoryConfig) -> tuple[int, int]:
    """For one token: what the forward pass keeps, and the extra that recomputing one block takes."""
    layers, layer, hidden = (
        config.num_hidden_layers,
        _floats_per_token_and_layer(config),
        layer_config(config).hidden_size,
    )
    if options.mlp_chunk and not getattr(config, "num_experts_per_tok", None):
        layer = 12 * hidden
    recomputed = 0 if options.recompute in ("auto", "none") else options.recompute_layers or layers
    kept = (
        recomputed * min(layer, hidden * (7 if options.recompute == "selective" else 1.4))
        + (layers - recomputed) * layer
    )
    kept = min(kept, layer) if options.offload_activations else kept * options.batches_per_gather
    size = 4 if dtype == torch.float32 else 3  # under bf16 the residual stream and the norms stay in fp32
    return int(kept) * size, 2 * layer * bool(recomputed) * size


def bytes_per_token(config: Any, dtype: torch.dtype, options: MemoryConfig) -> int:
    """The activations at their peak, which is when the backward pass of the last block begins."""
    return sum(activation_bytes(config, dtype, options))


def key_cost(config: Any) -> float:
    """One gathered key and value, as a share of what one token holds."""
    return min(0.25, kv_size_per_token(config) / _floats_per_token_and_layer(config))


def attention_cost(config: Any) -> float:
    """The work of attention for one token and one key, as a share of the token's work in the layer's matmuls."""
    # The floats that a token keeps are near the number of columns that it passes through, each of `hidden` weights.
    return 1 / (0.75 * _floats_per_token_and_layer(config)) if hasattr(config, "num_attention_heads") else 0.0


@dataclass(frozen=True)
class ParameterCounts:
    """Counts of a model's weights."""

    total: int
    trainable: int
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
            active_parameters(blocks, text) + text.vocab_size * layer_config(text).hidden_size,
            [(count(block) - own, own) for block, own in zip(blocks, experts, strict=True)],
            sum(x.weight.numel() for x in linears(model, nf4.BLOCK).values()),
        )


def _gathered(counts: ParameterCounts, layout: Layout) -> int:
    """What FSDP holds unsharded: a pipeline's whole stages; else the embedding, the head and two blocks."""
    blocks = [dense // layout.tp + experts // layout.ep for dense, experts in counts.blocks]
    outside = (counts.total - sum(map(sum, counts.blocks))) // layout.tp
    if layout.pp > 1:
        return (outside + sum(blocks)) // layout.pp
    return outside + min(sum(blocks), 2 * max(blocks, default=0))


def flops_per_weight(options: ModelOptions) -> int:
    """For one token, forward and backward. A frozen weight gets no gradient."""
    return 4 if options.lora.rank else 6


def fixed_parts(workload: Workload, counts: ParameterCounts, layout: Layout) -> dict[str, int]:
    """Bytes on one rank. In half precision the weights include the copy that matmuls read."""
    dtype, frozen = workload.model.dtype, bool(workload.model.lora.rank)
    moments = 0 if workload.memory.offload_optimizer else 2 if workload.optimizer_states == "int8" else 8
    weights = counts.total * (dtype.itemsize if frozen else 4 + 2 * (dtype != torch.float32))
    weights -= counts.quantisable * (16 * dtype.itemsize - 9) // 16 * (workload.model.quant.base != "none")
    trainable = 0 if frozen else counts.trainable
    unsharded = {"weights": weights, "gradients": 4 * trainable, "optimizer": moments * trainable}
    gathered = _gathered(counts, layout) * (dtype.itemsize + (0 if frozen else 4))
    parts = {name: size // layout.pp // layout.size(REPLICA) for name, size in unsharded.items()}
    return parts | {"gathered": gathered if layout.size(FSDP) * layout.replicas > 1 else 0}


def fixed_bytes(workload: Workload, counts: ParameterCounts, layout: Layout) -> int:
    """The memory that does not grow with the micro-batch."""
    return sum(fixed_parts(workload, counts, layout).values())


def micro_tokens(config: Any, dtype: torch.dtype, options: MemoryConfig, room: int) -> int:
    """The token budget, given the bytes left beside `fixed_bytes`."""
    head = 3 * 4 * CHUNK_LOGITS + 8 * config.vocab_size * config.hidden_size
    return max(64, int((room * HEADROOM - head) / bytes_per_token(config, dtype, options)))
