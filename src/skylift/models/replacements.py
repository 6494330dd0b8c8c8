"""Our modules in place of a model's own, in this one instance and under the same names.

A module is replaced only if a copy of it with small, known weights gives what ours gives. So no list of families is
kept, and the model may still be on the meta device.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import ExpertsInterface

from skylift.console import say
from skylift.models import hf_compat
from skylift.ops import experts, gated, norm, rope
from skylift.ops.forest import Forest, Segment
from skylift.ops.gated import GatedMlp, plain_swiglu
from skylift.ops.kernels import set_aside


def use_grouped_experts(model: Any, device: torch.device, dtype: torch.dtype, quiet: bool = False) -> None:
    if not (modules := hf_compat.expert_modules(model)):
        return
    ExpertsInterface.register(hf_compat.NAME, experts.mix)
    grouped = hf_compat.takes_grouped_experts(model, device, dtype)
    model.set_experts_implementation(hf_compat.NAME if grouped else "eager")
    if not grouped and not quiet:
        say("The experts run one after another: the grouped matmul does not take their shape or type here.")
    for module in modules if grouped and gated.is_fused(device) else ():
        module.is_swiglu = _agree(module._apply_gate, plain_swiglu, _known(3, 16))


@torch.no_grad()
def use_fast_modules(model: Any, device: torch.device, dtype: torch.dtype, packed: bool, mlp_chunk: int) -> None:
    rope_type = (getattr(model.config.get_text_config(), "rope_parameters", None) or {}).get("rope_type")
    makers: list[Callable[[Any], nn.Module | None]] = [lambda module: _norm(module, device, dtype)]
    if mlp_chunk or gated.is_fused(device):
        makers.append(lambda module: _mlp(module, mlp_chunk))
    if packed and rope.is_fused(device, rope_type):
        makers.append(_attention)
    for make in reversed(makers):
        for path, module in list(model.named_modules()):
            with set_aside():
                ours = make(module)
            if ours is not None:
                model.set_submodule(path, ours.train(module.training))


def has_gated_mlp(model: Any) -> bool:
    with torch.no_grad(), set_aside():
        return any(_mlp(module, 0) for module in model.modules())


def _known(*shape: int) -> torch.Tensor:
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _agree(first: Callable[..., Any], second: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        results = [function(*args, **kwargs) for function in (first, second)]
        ours, theirs = (result[0] if isinstance(result, tuple) else result for result in results)
        return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 1e-5 * theirs.norm())
    except Exception:  # a module that wants something else is not of this kind
        return False


def _miniature(module: nn.Module, shapes: dict[str, tuple[int, int]]) -> Any:
    """A copy in training mode with small layers of these (inputs, outputs), and known values for its other weights."""
    memo: dict[int, Any] = {id(x): nn.Parameter(_known(*x.shape)) for x in module.parameters() if x.ndim == 1}
    for number, (name, shape) in enumerate(shapes.items()):
        layer = memo[id(getattr(module, name))] = nn.Linear(*shape, bias=False, device="meta")
        layer.weight = nn.Parameter(_known(shape[1] + number, shape[0])[number:] / 4)
    return copy.deepcopy(module, memo).train()


def _norm(module: Any, device: torch.device, dtype: torch.dtype) -> nn.Module | None:
    """Gemma's norm and the gated ones share only the name of the plain RMSNorm."""
    eps, weight = getattr(module, "variance_epsilon", None), getattr(module, "weight", None)
    if not (eps and isinstance(weight, nn.Parameter) and norm.RmsNorm.supports(weight, device, dtype)):
        return None
    if not len(inspect.signature(module.forward).parameters) == len(module.state_dict()) == 1:
        return None
    theirs = _miniature(module, {})
    agree = _agree(norm.RmsNorm(theirs.weight, eps), theirs, _known(1, 2, len(weight)) + 1)
    return norm.RmsNorm(weight, eps) if agree else None


def _mlp(module: Any, chunk: int) -> nn.Module | None:
    activation = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
    shapes = {"gate_up_proj": (4, 12)} if hasattr(module, "gate_up_proj") else {"gate_proj": (4, 6), "up_proj": (4, 6)}
    shapes["down_proj"] = (6, 4)
    if (
        not activation
        or set(hf_compat.weighted(module)) != shapes.keys()
        or not isinstance(module.down_proj, nn.Module)
    ):
        return None

    def ours(source: Any) -> GatedMlp:
        is_swiglu = _agree(activation, nn.functional.silu, _known(8))
        return GatedMlp(
            {name: getattr(source, name) for name in hf_compat.weighted(module)}, activation, is_swiglu, chunk
        )

    theirs = _miniature(module, shapes)
    return ours(module) if _agree(ours(theirs), theirs, _known(1, 3, 4) * 4) else None


class RotaryAttention(nn.Module):
    """Projections, optional norms on each head, RoPE and attention. transformers has no seam for RoPE alone."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        for name in hf_compat.weighted(module):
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
        output = hf_compat.forest_attention(self, *(x.transpose(1, 2) for x in heads), **options)[0]
        return layers.o_proj(output.flatten(2)), None


def _attention(module: Any) -> nn.Module | None:
    if not all(hasattr(module, name) for name in ("q_proj", "head_dim", "layer_idx", "scaling")):
        return None
    size = module.head_dim
    shapes = {"q_proj": (4, 2 * size), "k_proj": (4, size), "v_proj": (4, size), "o_proj": (2 * size, 4)}
    if set(hf_compat.weighted(module)) - {"q_norm", "k_norm"} != shapes.keys():
        return None

    def noting(query: Any, key: Any, value: Any, _: Any, scoring: Any) -> torch.Tensor:
        """Stands in for attention, and depends on all that it is given."""
        facts = (scoring.scale, scoring.window, scoring.softcap, scoring.dropout)
        return (query * key + value) * (1 + sum((fact or 0) ** 0.5 for fact in facts))

    theirs, angles = _miniature(module, shapes), _known(1, 3, size // 2).repeat(1, 1, 2)
    partial = (getattr(module.config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1) != 1
    options = {"position_embeddings": (angles.cos(), angles.sin()), "attention_mask": None, "attention": noting}
    agree = _agree(RotaryAttention(theirs), theirs, _known(1, 3, 4), forest=Forest([Segment(0, 3)]), **options)
    return RotaryAttention(module) if agree and not partial else None
