"""Swapping fused modules into one model instance, under the names of the modules that they replace.

A module is replaced only if a tiny copy of it, with fixed random weights, gives the same output as ours. So no list of
families is needed, and the model may still be a meta model.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from skylift.console import say
from skylift.models import expert_lora, hf_compat, structure
from skylift.models.attention_interface import forest_attention
from skylift.ops import experts, gated, norm, rope
from skylift.ops.forest import Forest, Segment
from skylift.ops.gated import GatedMlp, reference_swiglu
from skylift.ops.kernels import references_only


def use_grouped_experts(model: Any, device: torch.device, dtype: torch.dtype, quiet: bool = False) -> None:
    if not (modules := structure.expert_modules(model)):
        return
    grouped = all(experts.supports(module, device, dtype) for module in modules)
    adapted = all(map(experts.is_gated_mlp, modules)) and expert_lora.use_factored_adapters(model)
    if grouped or adapted:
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
    rope_type = (getattr(model.config.get_text_config(), "rope_parameters", None) or {}).get("rope_type")
    builders: list[Callable[[Any], nn.Module | None]] = [lambda module: _norm(module, device, dtype)]
    if mlp_chunk or gated.is_fused(device):
        builders.append(lambda module: _mlp(module, mlp_chunk))
    if packing and rope.is_fused(device, rope_type):
        builders.append(_attention)
    for build in reversed(builders):
        for path, module in list(model.named_modules()):
            with references_only():
                ours = build(module)
            if ours is not None:
                model.set_submodule(path, ours.train(module.training))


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


def _tiny_copy(module: nn.Module, shapes: dict[str, tuple[int, int]]) -> Any:
    """A copy in training mode, with fixed random weights. `shapes` gives its linear layers' (in, out) features."""
    memo: dict[int, Any] = {id(x): nn.Parameter(_fixed_randn(*x.shape)) for x in module.parameters() if x.ndim == 1}
    for number, (name, shape) in enumerate(shapes.items()):
        layer = memo[id(getattr(module, name))] = nn.Linear(*shape, bias=False, device="meta")
        layer.weight = nn.Parameter(_fixed_randn(shape[1] + number, shape[0])[number:] / 4)
    return copy.deepcopy(module, memo).train()


def _norm(module: Any, device: torch.device, dtype: torch.dtype) -> nn.Module | None:
    """Gemma's norm and the gated norms are also called RMSNorm, but compute something else."""
    eps, weight = getattr(module, "variance_epsilon", None), getattr(module, "weight", None)
    if not (eps and isinstance(weight, nn.Parameter) and norm.RmsNorm.supports(weight, device, dtype)):
        return None
    if not len(inspect.signature(module.forward).parameters) == len(module.state_dict()) == 1:
        return None
    theirs = _tiny_copy(module, {})
    agree = _agree(norm.RmsNorm(theirs.weight, eps), theirs, _fixed_randn(1, 2, len(weight)) + 1)
    return norm.RmsNorm(weight, eps) if agree else None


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


class RotaryAttention(nn.Module):
    """A whole attention layer, with optional QK-norm. It exists because transformers has no hook for RoPE alone."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        for name in structure.weighted_members(module):
            self.add_module(name, getattr(module, name))
        self.head_dim, self.layer_idx, self.scaling = module.head_dim, module.layer_idx, module.scaling
        self.window = getattr(module, "sliding_window", None)

    def forward(self, hidden_states: torch.Tensor, position_embeddings: Any, **options: Any) -> tuple[Any, None]:
        layers: Any = self
        heads = [getattr(self, f"{x}_proj")(hidden_states).unflatten(-1, (-1, self.head_dim)) for x in "qkv"]
        for number, name in enumerate(("q_norm", "k_norm")):
            normed = getattr(self, name)(heads[number]) if hasattr(self, name) else heads[number]
            heads[number] = rope.rotate(normed, *(x[:, :, None] for x in position_embeddings))
        options |= {"attention_mask": None, "scaling": self.scaling, "sliding_window": self.window}
        output = forest_attention(self, *(x.transpose(1, 2) for x in heads), **options)[0]
        return layers.o_proj(output.flatten(2)), None


def _attention(module: Any) -> nn.Module | None:
    if not all(hasattr(module, name) for name in ("q_proj", "head_dim", "layer_idx", "scaling")):
        return None
    size = module.head_dim
    shapes = {"q_proj": (4, 2 * size), "k_proj": (4, size), "v_proj": (4, size), "o_proj": (2 * size, 4)}
    if set(structure.weighted_members(module)) - {"q_norm", "k_norm"} != shapes.keys():
        return None

    def fake_attention(query: Any, key: Any, value: Any, _: Any, params: Any) -> torch.Tensor:
        """A cheap stand-in whose result depends on all its arguments, so that any difference in them shows."""
        values = (params.scale, params.window, params.softcap, params.dropout)
        return (query * key + value) * (1 + sum((x or 0) ** 0.5 for x in values))

    theirs, angles = _tiny_copy(module, shapes), _fixed_randn(1, 3, size // 2).repeat(1, 1, 2)
    partial_rope = (getattr(module.config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1) != 1
    options = {"position_embeddings": (angles.cos(), angles.sin()), "attention_mask": None, "attention": fake_attention}
    agree = _agree(RotaryAttention(theirs), theirs, _fixed_randn(1, 3, 4), forest=Forest([Segment(0, 3)]), **options)
    return RotaryAttention(module) if agree and not partial_rope else None
