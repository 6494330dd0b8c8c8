"""Our ops in a transformers model: through its own interfaces, or by replacing a module of this one instance."""

import inspect
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ExpertsInterface

from skylift.ops import experts
from skylift.ops.attention import attend
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest
from skylift.ops.norm import RmsNorm

NAME = "skylift"


class Unsupported(Exception):
    """The model calls attention in a way that a forest cannot express."""


@torch.compiler.disable  # the forest differs in every micro-batch, which must not recompile the block
def _attention(
    module: Any,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    forest: Forest | None = None,
    windows_seen: set[int | None] | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if forest is None or attention_mask is not None or (len(key), key.shape[2]) != (1, forest.tokens):
        raise Unsupported
    window = kwargs.get("sliding_window")
    if windows_seen is not None:
        windows_seen.add(window)
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, window, kwargs.get("softcap"), kwargs.get("s_aux"), dropout)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attend(query, key, value, forest, scoring).unsqueeze(0), None


def body(model: Any) -> Any:
    """The model without its head. Llama 4's `base_model` looks under the wrong name, and finds the whole."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def use_forest_attention(model: Any) -> None:
    transformers.AttentionInterface.register(NAME, _attention)
    model.set_attn_implementation(NAME)


def use_own_attention(model: Any) -> None:
    """transformers' SDPA form leaves out soft caps, so a model that has them gets the eager one."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    model.set_attn_implementation("sdpa" if model._supports_sdpa and not capped else "eager")


@torch.no_grad()
def use_fast_norms(model: Any, dtype: torch.dtype) -> None:
    """Replace each norm that behaves as the plain RMSNorm does. Gemma's and the gated ones share only its name."""
    for path, module in list(model.named_modules()):
        eps, weight = getattr(module, "variance_epsilon", None), getattr(module, "weight", None)
        if not (eps and isinstance(weight, torch.nn.Parameter) and RmsNorm.supports(weight, dtype)):
            continue
        if len(inspect.signature(module.forward).parameters) == len(module.state_dict()) == 1:
            ours, probe = RmsNorm(weight, eps), torch.linspace(-1, 3, 2 * len(weight)).view(1, 2, -1)
            if weight.any() and torch.allclose(ours(probe), module(probe), rtol=1e-5, atol=0):
                model.set_submodule(path, ours)


def expert_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "is_transposed") and hasattr(module, "has_gate")]


def use_grouped_experts(model: Any, dtype: torch.dtype) -> bool:
    """Whether the model's experts, if any, now run as grouped matmuls. If not, they run in the family's own loop."""
    modules = expert_modules(model)
    grouped = all(experts.supports(module, dtype) for module in modules)
    if modules:
        ExpertsInterface.register(NAME, experts.mix)
        model.set_experts_implementation(NAME if grouped else "eager")
    return grouped
