"""Swapping fused modules into one model instance, under the names of the modules that they replace.

A module is replaced only if a tiny copy of it, with fixed random weights, gives the same output as ours. So no list of
families is needed, and the model may still be a meta model.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from skylift.console import say
from skylift.models import expert_lora, fused_rope, hf_compat, structure
from skylift.models.attention_interface import forest_attention
from skylift.models.fused_lora import FusedLoraLinear
from skylift.ops import experts, gated, matmul_cpu, norm, rope
from skylift.ops.forest import Forest, Segment
from skylift.ops.gated import GatedMlp, reference_swiglu
from skylift.ops.kernels import is_cpu, references_only
from skylift.ops.linear_cpu import CpuLinear

Shapes = dict[str, tuple[int, int]]  # linear layers' (in, out) features, by name
# Our norms, each with transformers' name for its epsilon, and its number of inputs.
_NORMS = {
    norm.RmsNorm: ("variance_epsilon", 1),
    norm.ZeroCenteredRmsNorm: ("eps", 1),
    norm.GatedRmsNorm: ("variance_epsilon", 2),
}
_LATENT_SIZES = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank")


def use_grouped_experts(model: Any, device: torch.device, dtype: torch.dtype, quiet: bool = False) -> None:
    if not (modules := structure.expert_modules(model)):
        return
    grouped = all(experts.supports(module, device, dtype) for module in modules)
    adapted = all(map(experts.is_gated_mlp, modules)) and expert_lora.use_factored_adapters(model)
    if grouped or adapted or any(map(experts.is_quantised, modules)):
        hf_compat.use_experts_function(model, "skylift", experts.moe_forward)
    else:
        model.set_experts_implementation("eager")
    if not grouped and not quiet:
        say("The experts run one after another: the grouped matmul does not take their shape or type here.")
    for module in modules:  # Expert parallelism calls `gate_function` even without the grouped matmul.
        own_gate = partial(hf_compat.apply_gate, module)
        fused = grouped and gated.is_fused(device) and _agree(own_gate, reference_swiglu, _fixed_randn(3, 16))
        module.is_grouped = grouped
        module.gate_function = (lambda _, gate_up: gated.swiglu(gate_up)) if fused else hf_compat.apply_gate


@torch.no_grad()
def use_fast_modules(model: Any, device: torch.device, dtype: torch.dtype, packing: bool, mlp_chunk: int) -> None:
    builders: list[Callable[[Any], nn.Module | None]] = [lambda module: _norm(module, device, dtype)]
    if mlp_chunk or gated.is_fused(device) or is_cpu(device):
        builders.append(lambda module: _mlp(module, mlp_chunk))
    # Where packing is off, a layer may depend on the length in ways that a probe misses.
    if packing and rope.is_fused(device) and _rope_is_unscaled(model):
        builders.append(_attention)
    for build in reversed(builders):
        for path, module in list(model.named_modules()):
            with references_only():
                ours = build(module)
            if ours is not None:
                model.set_submodule(path, ours.train(module.training))
    if is_cpu(device):
        _use_cpu_linears(model)


def _use_cpu_linears(model: Any) -> None:
    """Each layer stays the same object, since the head and peft's wrapper refer to them."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= matmul_cpu.MIN_WEIGHTS:
            layer.__class__ = CpuLinear
        elif type(layer) is hf_compat.lora_linear_class():
            layer.__class__ = FusedLoraLinear


def has_gated_mlp(model: Any) -> bool:
    with torch.no_grad(), references_only():
        return any(_mlp(module, 0) for module in model.modules())


def _fixed_randn(*shape: int) -> torch.Tensor:
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _agree(first: Callable[..., Any], second: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        results = [function(*args, **kwargs) for function in (first, second)]
        ours, theirs = (result[0] if isinstance(result, tuple) else result for result in results)
        return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 1e-5 * theirs.norm())
    except Exception:  # A module that needs other arguments is not the kind that we replace.
        return False


def _tiny_copy(module: nn.Module, shapes: Shapes) -> Any:
    """A copy in training mode, with fixed random weights. Its linear layers get `shapes`."""
    memo: dict[int, Any] = {id(x): nn.Parameter(_fixed_randn(*x.shape)) for x in module.parameters() if x.ndim == 1}
    for number, (name, shape) in enumerate(shapes.items()):
        layer = memo[id(getattr(module, name))] = nn.Linear(*shape, bias=False, device="meta")
        layer.weight = nn.Parameter(_fixed_randn(shape[1] + number, shape[0])[number:] / 4)
    return copy.deepcopy(module, memo).train()


def _norm(module: Any, device: torch.device, dtype: torch.dtype) -> nn.Module | None:
    """Many things are called RMSNorm, so each kind that this device has is tried."""
    weight = getattr(module, "weight", None)
    for kind, (eps_name, count) in _NORMS.items():
        eps = getattr(module, eps_name, None)
        if not (eps and isinstance(weight, nn.Parameter) and kind.supports(weight, device, dtype)):
            continue
        if len(module.state_dict()) == 1 and len(inspect.signature(module.forward).parameters) == count:
            theirs, inputs = _tiny_copy(module, {}), _fixed_randn(count, 1, 2, len(weight)) + 1
            if _agree(kind(theirs.weight, eps), theirs, *inputs):
                return kind(weight, eps)
    return None


def _mlp(module: Any, chunk: int) -> nn.Module | None:
    activation: Any = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
    shapes = {"gate_up_proj": (4, 12)} if hasattr(module, "gate_up_proj") else {"gate_proj": (4, 6), "up_proj": (4, 6)}
    shapes["down_proj"] = (6, 4)
    members = structure.weighted_members(module) if activation else []
    if set(members) != shapes.keys() or not isinstance(module.down_proj, nn.Module):
        return None

    def ours(source: Any) -> GatedMlp:
        is_swiglu = _agree(activation, nn.functional.silu, _fixed_randn(8))
        return GatedMlp({name: getattr(source, name) for name in members}, activation, is_swiglu, chunk)

    theirs = _tiny_copy(module, shapes)
    return ours(module) if _agree(ours(theirs), theirs, _fixed_randn(1, 3, 4) * 4) else None


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    """One set for the model, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


def _rope_is_unscaled(model: Any) -> bool:
    """Whether cos and sin stay in [-1, 1], as the kernel demands. DeepSeek's YaRN scales the scores in their place."""
    types = {x.get("rope_type") for x in _rope_parameters(model.config.get_text_config())}
    if types == {"yarn"}:
        return {x.attention_scaling for x in model.modules() if hasattr(x, "attention_scaling")} == {1}
    return types <= {"default", "linear", "llama3"}


def _attention_layouts(module: Any) -> Iterator[tuple[type[fused_rope.FusedRope], Shapes, list[int]]]:
    """What the layer may be: each kind, its linear layers' shapes with two heads, and the widths that RoPE may have."""
    if all(hasattr(module, name) for name in _LATENT_SIZES):
        still, turning, value = module.qk_nope_head_dim, module.qk_rope_head_dim, module.v_head_dim
        rank, width = module.q_lora_rank, 2 * (still + turning)
        shapes = {"q_a_proj": (4, rank), "q_b_proj": (rank, width)} if rank else {"q_proj": (4, width)}
        shapes["kv_a_proj_with_mqa"] = (4, module.kv_lora_rank + turning)
        shapes |= {"kv_b_proj": (module.kv_lora_rank, 2 * (still + value)), "o_proj": (2 * value, 4)}
        yield fused_rope.Latent, shapes, [turning]
    elif size := getattr(module, "head_dim", None):
        widths = [int(size * (x.get("partial_rotary_factor") or 1)) for x in _rope_parameters(module.config)]
        shapes = {"q_proj": (4, 2 * size), "k_proj": (4, size), "v_proj": (4, size), "o_proj": (2 * size, 4)}
        yield fused_rope.GroupedQuery, shapes, widths
        yield fused_rope.Gated, shapes | {"q_proj": (4, 4 * size)}, widths


def _fake_attention(query: Any, key: Any, value: Any, _: Any, params: Any) -> torch.Tensor:
    """A cheap stand-in whose result depends on all its arguments, so that any difference in them shows."""
    scores = (query * (key + key.roll(1, dims=0))).sum(dim=-1, keepdim=True)
    values = (params.scale, params.window, params.softcap, params.dropout)
    return scores * value * (1 + sum((x or 0) ** 0.5 for x in values))


def _attention(module: Any) -> nn.Module | None:
    is_attention = all(hasattr(module, name) for name in ("o_proj", "config", "layer_idx", "scaling"))
    is_decoder = getattr(module, "is_causal", True)  # An encoder's positions come in other shapes.
    if not (is_attention and is_decoder) or isinstance(module, fused_rope.FusedRope):
        return None
    norms = {"q_norm", "k_norm", "q_a_layernorm", "kv_a_layernorm"}

    def agree(ours: Any, theirs: Any, width: int) -> bool:
        angles = _fixed_randn(1, 3, width)
        options: dict[str, Any] = {"position_embeddings": (angles.cos(), angles.sin()), "attention_mask": None}
        options |= {"attention": _fake_attention, "forest": Forest([Segment(0, 3)])}
        return _agree(ours, theirs, _fixed_randn(1, 3, 4), **options)

    for kind, shapes, widths in _attention_layouts(module):
        if set(structure.weighted_members(module)) - norms != shapes.keys():
            continue
        theirs = _tiny_copy(module, shapes)
        hf_compat.use_attention_function(theirs.config, "skylift", forest_attention)
        for interleaved in (False, True):
            if all(agree(kind.wrap(theirs, interleaved), theirs, width) for width in widths):
                return kind.wrap(module, interleaved)
    return None
