"""Which optimisations are exact for a given model: sequence packing, prefix sharing and the chunked LM head.

Problems that appear only beyond some length are read from the config. The rest are found by probes, which compare a
small forward pass with the model's own.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from skylift.devices import Device
from skylift.models import forest_layers, structure
from skylift.models.attention_interface import use_forest_attention, use_stock_attention
from skylift.ops.forest import Forest, Segment
from skylift.ops.head_reference import Head

# Families that the tests compare with plain transformers, loss and gradients. They need no probe of their attention.
TESTED = frozenset(
    "llama qwen2 qwen3 qwen3_moe qwen3_5_text qwen3_5_moe_text qwen3_next glm glm4 glm4_moe glm_moe_dsa seed_oss "  # noqa: SIM905
    "deepseek_v3 deepseek_v32 kimi_linear minimax_m2 gemma2 gemma3_text gpt_oss gpt2 mamba2".split()
)
# Families whose tensor- and pipeline-parallel plans the tests cover. LFM2 is probed, since its blocks do not hand the
# forest to their convolutions in every release of transformers.
KNOWN = TESTED | {"lfm2", "lfm2_moe"}
_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class ModelCapabilities:
    no_packing_reason: str | None = None  # why the model must see one sequence at a time
    custom_head: bool = False  # The head does more than scale and soft-cap the logits, so it cannot be chunked.
    scale: float = 1.0
    softcap: float | None = None
    random_in_train_mode: bool = False  # Its forward uses random numbers even with dropout off.


def probe(
    model: Any, config: Any, device: Device, max_length: int, is_reward: bool, dropout: bool
) -> ModelCapabilities:
    """Find the capabilities of the model that `config` describes. `model` may be a copy with fewer layers."""
    model.eval()  # The probes compare two forward passes, so dropout must be off.
    use_stock_attention(model)
    found = ModelCapabilities(no_packing_reason_from_config(config, max_length))
    if not is_reward and (head := _probe_head(model, device)):
        found = replace(found, scale=head.scale, softcap=head.softcap)
    elif not is_reward:
        found = ModelCapabilities("its head does more than scale and cap the logits", custom_head=True)
    if structure.family(model) in TESTED:
        return found
    reason = found.no_packing_reason or _probe_packing(model, max_length, device)
    is_random = not dropout and _uses_random_numbers(model.train(), device)
    return replace(found, no_packing_reason=reason, random_in_train_mode=is_random)


def no_packing_reason_from_config(config: Any, max_length: int) -> str | None:
    """Why this model cannot use sequence packing, as far as its config tells."""
    kinds = set(getattr(config, "layer_types", None) or ()) - _PACKABLE_LAYERS
    if config.model_type in forest_layers.RECURRENT_FAMILIES:
        if (activation := getattr(config, "hidden_act", "silu")) not in ("silu", "swish"):
            return f"its convolutions end in {activation}, and not in SiLU"
    elif "indexed_attention" in kinds or getattr(config, "index_topk", None):
        if config.model_type not in forest_layers.SPARSE_FAMILIES:
            return "it has a sparse indexer"
    elif kinds or hasattr(config, "state_size"):
        return "it has layers that carry state"
    if (getattr(config, "attention_chunk_size", None) or math.inf) < max_length:
        return "its attention is chunked"
    if getattr(config, "attn_temperature_tuning", False) and max_length >= config.floor_scale:
        return "its attention temperature follows the place in the batch"
    if max_length > rope_limit(config):
        return "its RoPE changes with the length of the sequence"
    return None


def rope_limit(config: Any) -> float:
    """The length beyond which the model's RoPE frequencies depend on the sequence."""
    parameters = getattr(config, "rope_parameters", None) or {}
    limit = math.inf
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if rope.get("rope_type") == "longrope":
            limit = min(limit, rope["original_max_position_embeddings"])
        elif "dynamic" in str(rope.get("rope_type")):
            limit = min(limit, config.max_position_embeddings)
    return limit


def _probe_tokens(model: Any, count: int, device: Device) -> torch.Tensor:
    size = model.config.get_text_config().vocab_size
    return device.put(torch.randint(size // 4, size // 2, (1, count), generator=torch.Generator().manual_seed(0)))


def _agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    tolerance = 1e-4 if first.dtype == torch.float32 else 3e-2
    return first.shape == second.shape and bool((first - second).float().norm() <= tolerance * second.float().norm())


@torch.no_grad()
def _probe_packing(model: Any, max_length: int, device: Device) -> str | None:
    """Why packing changes this model's results, if it does. The probe has two branches on a prefix, and a second root.

    The model must have its stock attention, and is left with it.
    """
    config = model.config.get_text_config()
    forest = Forest([Segment(0, 5), Segment(5, 9, 0, 5), Segment(9, 12, 0, 5), Segment(12, 18)])
    tokens = _probe_tokens(model, forest.tokens, device)
    positions = device.put(torch.from_numpy(forest.positions()))[None]
    paths = [device.put(torch.from_numpy(forest.path(leaf))) for leaf in (1, 2, 3)]
    alone = [structure.body(model)(input_ids=tokens[:, path], use_cache=False)[0] for path in paths]
    windows: set[int | None] = set()

    def run_packed(ids: torch.Tensor) -> torch.Tensor:
        options = {"position_ids": positions, "use_cache": False, "forest": forest, "windows_seen": windows}
        return structure.body(model)(input_ids=ids, **options)[0]

    try:
        forest_layers.use_forest_layers(model)
        use_forest_attention(model)
        together, changed = run_packed(tokens), run_packed(torch.cat([tokens[:, :12] + 1, tokens[:, 12:]], dim=1))
    except Exception:  # The family was not written for this attention, and may fail in any way.
        windows.clear()
    finally:
        use_stock_attention(model)
    if not windows:
        return "its attention cannot be replaced"
    if not all(_agree(together[:, path], own) for path, own in zip(paths, alone, strict=True)):
        return "packed sequences gave other results than its own forward"
    # A leak too small for the comparison above still changes the second root's bits. So does MoE rounding, harmlessly.
    if not structure.expert_modules(model) and not torch.equal(together[:, 12:], changed[:, 12:]):
        return "it passes information between neighbouring tokens outside attention"
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) or math.inf
    if "sliding_attention" in kinds and window < max_length and not any(windows):
        return "its sliding window exists only in a mask"
    return None


@torch.no_grad()
def _uses_random_numbers(model: Any, device: Device) -> bool:
    """Whether a forward pass uses random numbers, as some routers do in training mode at any dropout rate."""
    before = device.random_state()
    structure.body(model)(input_ids=_probe_tokens(model, 4, device), use_cache=False)
    return not torch.equal(before, device.random_state())


@torch.no_grad()
def _probe_head(model: Any, device: Device) -> Head | None:
    """The model's head as a `Head`, which can run in chunks, or None if it does more than scale and soft-cap.

    The output layer's result is replaced by known values, so that the scale and cap are read off the model's own
    logits, whatever the family calls them and however small its real logits are.
    """
    layer = model.get_output_embeddings()
    if layer is None or structure.body(model) is model:
        return None
    tokens = _probe_tokens(model, 4, device)
    ramp = device.put(torch.tensor([2.0**-10, 2.0**24, -20.0, 5.0]))
    seen: dict[str, torch.Tensor] = {}

    def substitute(_: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        seen["hidden"] = inputs[0]
        seen["logits"] = ramp[None, :, None].expand_as(output).contiguous()
        return seen["logits"].clone()

    with layer.register_forward_hook(substitute):
        logits = model(input_ids=tokens, use_cache=False).logits.float()
    hidden = structure.body(model)(input_ids=tokens, use_cache=False)[0]
    if not seen or logits.shape != seen["logits"].shape or not _agree(hidden, seen["hidden"].to(hidden.dtype)):
        return None
    small, large = logits[0, :2, 0].tolist()
    linear_scale = large / 2.0**24
    capped = linear_scale < 0.5 * small / 2.0**-10
    head = Head(layer, logits.shape[-1], small / 2.0**-10 if capped else linear_scale, large if capped else None)
    return head if torch.allclose(head.scale_and_cap(seen["logits"]), logits, rtol=1e-5, atol=1e-7) else None
