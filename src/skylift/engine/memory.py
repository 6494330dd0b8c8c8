"""A run's weights, gradients and optimizer state in bytes, and a rough estimate of its activations from the config.

`peak_memory` traces the real model for the activations, unless the rough estimate shows that memory is no concern.
"""

from dataclasses import dataclass
from typing import Any

import torch

from skylift.config import LoraConfig, MemoryConfig, OptimConfig, ParallelConfig
from skylift.distributed.layout import FSDP, REPLICA, Layout
from skylift.models.lora import adapter_size
from skylift.models.low_precision import linears, stacked_experts
from skylift.models.options import ModelOptions
from skylift.models.structure import active_parameters, block_list, expert_modules, kv_size_per_token, layer_config
from skylift.ops import nf4
from skylift.ops.head_reference import CHUNK_LOGITS
from skylift.torch_compat import FSDP_NEEDS_ONE_DTYPE

MAX_MICRO_TOKENS = 65536
_MOMENT_BYTES = {"fp32": 8, "bf16": 4, "int8": 2}  # for each weight
HEADROOM = 0.6  # the share of free memory that the rough estimate plans on


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a run's memory and speed depend on, besides the model's shape and the devices."""

    model: ModelOptions
    memory: MemoryConfig
    parallel: ParallelConfig
    optim: OptimConfig
    micro_tokens: int | None
    samples: int  # in one step
    length: int  # of the longest sequence
    paired: bool  # whether a sample is two sequences that share a micro-batch
    may_compile: bool = True
    trains_towers: bool = False  # whether it has media, whose encoders keep activations too
    generates: bool = False  # whether every rank generates with the built-in sampler
    generator_ranks: int = 1  # how many hold one replica together
    samples_alone_in_place: bool = False  # whether a single rank would need no replica for that

    @property
    def sample_tokens(self) -> int:
        return self.length * (2 if self.paired else 1)

    @property
    def required_tokens(self) -> int:
        """What one micro-batch has to hold: the longest sample, or the user's own budget."""
        return max(self.sample_tokens, self.micro_tokens or 0)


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
    """One gathered key and value, as a share of what one token holds. A recurrent layer gathers none."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"]
    attending = sum(kind not in ("linear_attention", "conv") for kind in kinds) / len(kinds)
    return min(0.25, attending * kv_size_per_token(config) / _floats_per_token_and_layer(config))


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
    quantisable: int  # in its linear layers and experts
    is_tied: bool  # whether the head is the embedding

    @classmethod
    def of(cls, model: Any, lora: LoraConfig | None = None) -> "ParameterCounts":
        """`model` has no adapter yet. With `lora`, the trainable weights are those of the one that it will get."""

        def count(*modules: Any) -> int:
            return sum(x.numel() for module in modules for x in module.parameters())

        text, blocks = model.config.get_text_config(), block_list(model)[1]
        experts = [count(*expert_modules(block)) for block in blocks]
        count_trainable = sum(x.numel() for x in model.parameters() if x.requires_grad)
        head = getattr(model.get_output_embeddings(), "weight", None)
        return cls(
            count(model),
            adapter_size(model, lora) if lora and lora.rank else count_trainable,
            active_parameters(blocks, text) + text.vocab_size * layer_config(text).hidden_size,
            [(count(block) - own, own) for block, own in zip(blocks, experts, strict=True)],
            sum(x.weight.numel() for x in linears(model, nf4.BLOCK).values())
            + count(*stacked_experts(model, nf4.BLOCK).values()),
            head is model.get_input_embeddings().weight,
        )


def is_sharded(layout: Layout) -> bool:
    """Whether FSDP manages the weights, which it also does for replicas."""
    return layout.size(FSDP) * layout.replicas > 1


def unit_sizes(counts: ParameterCounts, layout: Layout) -> tuple[int, int]:
    """The weights that FSDP gathers at once: those of the largest block, and those outside the blocks."""
    blocks = [dense // layout.tp + experts // layout.ep for dense, experts in counts.blocks]
    return max(blocks, default=0), (counts.total - sum(map(sum, counts.blocks))) // layout.tp


def _gathered(workload: Workload, counts: ParameterCounts, layout: Layout) -> int:
    """The bytes that FSDP holds unsharded: the embedding, the head and a block, or a pipeline's whole stage."""
    (block, outside), size = unit_sizes(counts, layout), workload.model.dtype.itemsize
    if layout.pp == 1:
        return (outside + block) * size
    stage = outside + sum(dense // layout.tp + experts // layout.ep for dense, experts in counts.blocks)
    return stage // layout.pp * (size + (0 if workload.model.lora.rank else 4))  # Its gradients add up unsharded too.


def flops_per_weight(options: ModelOptions) -> int:
    """For one token, forward and backward. A frozen weight gets no gradient."""
    return 4 if options.lora.rank else 6


def fixed_parts(workload: Workload, counts: ParameterCounts, layout: Layout) -> dict[str, int]:
    """The bytes on one rank that do not grow with the micro-batch."""
    dtype, adapted = workload.model.dtype, bool(workload.model.lora.rank or workload.model.is_frozen)
    moments = 0 if workload.memory.offload_optimizer else _MOMENT_BYTES[workload.optim.states]
    gradients = 2 if workload.optim.gradients == "bf16" else 4
    frozen = 4 if FSDP_NEEDS_ONE_DTYPE and is_sharded(layout) else dtype.itemsize
    weights = counts.total * frozen + 4 * counts.trainable if adapted else 4 * counts.total
    # A release in integers is taken to have 4 bits, and only in its experts if it has any, as Kimi-K2.5.
    in_4_bits = {"nf4": counts.quantisable, "packed": sum(x for _, x in counts.blocks) or counts.quantisable}
    weights -= in_4_bits.get(workload.model.quant.base, 0) * (16 * dtype.itemsize - 9) // 16
    unsharded = {"weights": weights, "gradients": gradients * counts.trainable, "optimizer": moments * counts.trainable}
    parts = {name: size // layout.pp // layout.size(REPLICA) for name, size in unsharded.items()}
    in_place = workload.samples_alone_in_place and layout.size() == 1
    return parts | {
        "gathered": _gathered(workload, counts, layout) if is_sharded(layout) else 0,
        "replica": counts.total * dtype.itemsize // workload.generator_ranks
        if workload.generates and not in_place
        else 0,
    }


def fixed_bytes(workload: Workload, counts: ParameterCounts, layout: Layout) -> int:
    return sum(fixed_parts(workload, counts, layout).values())


def micro_tokens(config: Any, dtype: torch.dtype, options: MemoryConfig, room: int) -> int:
    """The token budget, given the bytes left beside `fixed_bytes`."""
    head = 3 * 4 * CHUNK_LOGITS + 8 * config.vocab_size * config.hidden_size
    return max(64, int((room * HEADROOM - head) / bytes_per_token(config, dtype, options)))
