"""Our ops in a transformers model: through its own interfaces; and where its parts are."""

import re
from collections.abc import Callable
from typing import Any

import torch
import transformers

from skylift.ops import experts
from skylift.ops.attention import attend
from skylift.ops.attention_plain import Scoring
from skylift.ops.forest import Forest

NAME = "skylift"
_LANGUAGE = ("language_model", "text_model")
_PROJECTOR = re.compile(r"merger|projector|connector|audio_tower\.proj")


class Unsupported(Exception):
    """The model calls attention in a way that a forest cannot express."""


@torch.compiler.disable  # the forest differs in every micro-batch, which must not recompile the block
def forest_attention(
    module: Any,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    forest: Forest | None = None,
    attention: Callable[..., torch.Tensor] | None = None,  # for a rank that has only some of the forest's tokens
    windows_seen: set[int | None] | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if (
        forest is None
        or attention_mask is not None
        or len(key) != 1
        or (not attention and key.shape[2] != forest.tokens)
    ):
        raise Unsupported
    window = kwargs.get("sliding_window")
    if windows_seen is not None:
        windows_seen.add(window)
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, window, kwargs.get("softcap"), kwargs.get("s_aux"), dropout)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return (attention or attend)(query, key, value, forest, scoring).unsqueeze(0), None


def headless(model: Any) -> Any:
    """Llama 4's `base_model` looks under the wrong name, and finds the whole."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def is_composite(config: Any) -> bool:
    """Whether it describes towers around a language model that runs without them. Gemma 3's is only run whole."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    text = config.get_text_config()
    whole = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING and not config.is_encoder_decoder
    return whole and text is not config and (causal is None or causal.config_class is type(text))


def body(model: Any) -> Any:
    """The language model without its head."""
    whole = headless(model)
    names = _LANGUAGE if is_composite(model.config) else ()
    return next((getattr(whole, name) for name in names if hasattr(whole, name)), whole)


def family(model: Any) -> str:
    return body(model).config.model_type


def part_of(model: Any) -> Callable[[str], str]:
    """From the name of a weight or a module to "encoder", "projector" or "language"."""
    whole, language = headless(model), body(model)
    path = next(name for name, module in model.named_modules() if module is whole)
    others = [] if whole is language else [name for name in weighted(whole) if getattr(whole, name) is not language]
    towers = tuple(f"{path}.{name}." for name in others)
    return lambda name: (
        "language" if not f"{name}.".startswith(towers) else "projector" if _PROJECTOR.search(name) else "encoder"
    )


def _language(model: Any) -> Any:
    """The towers keep the attention that they were loaded with."""
    return model if body(model) is headless(model) else body(model)


def block_list(model: Any) -> tuple[str, Any]:
    """The path of the list of the model's layers, and that list."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    inside = set(_language(model).modules())
    lists = [(path, x) for path, x in model.named_modules() if isinstance(x, torch.nn.ModuleList) and x in inside]
    return next((pair for pair in lists if len(pair[1]) == depth), next(iter(lists), ("", torch.nn.ModuleList())))


def weighted(module: torch.nn.Module) -> list[str]:
    """The names of its own parameters, and of its children that have any."""
    return list(dict.fromkeys(name.partition(".")[0] for name, _ in module.named_parameters()))


def a_layer(config: Any) -> Any:
    """Where layers differ in size (Gemma 4), the config answers only for one at a time."""
    return config.per_layer_config[-1] if getattr(config, "is_heterogeneous", False) else config


def head_size(config: Any) -> int:
    config = a_layer(config)
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return size or config.hidden_size // config.num_attention_heads


def key_floats(config: Any) -> int:
    """In one token's key and value of one layer."""
    layer = a_layer(config)
    return 2 * (getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads) * head_size(config)


def thinker(config: Any) -> Any:
    """Qwen-Omni without the part that speaks, and any other config as it is."""
    return getattr(config, "thinker_config", config)


def active_weights(module: Any, config: Any) -> float:
    """How many of the module's weights one token is multiplied by."""
    idle = 0.0
    for stack in expert_modules(module):
        share = (getattr(config, "num_experts_per_tok", None) or 1) / len(stack.down_proj)
        idle += (1 - share) * sum(x.numel() for x in stack.parameters())
    return sum(x.numel() for x in module.parameters()) - idle


def with_hidden(change: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A layer's arguments, with `change` applied to the hidden states among them."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}


def with_result(change: Callable[[Any], Any], output: Any) -> Any:
    """A layer's result, with `change` applied to the hidden states in it."""
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


def use_forest_attention(model: Any) -> None:
    transformers.AttentionInterface.register(NAME, forest_attention)
    _language(model).set_attn_implementation(NAME)


def use_own_attention(model: Any) -> None:
    """transformers' SDPA form leaves out soft caps, so a model that has them gets the eager one."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    _language(model).set_attn_implementation("sdpa" if model._supports_sdpa and not capped else "eager")


def expert_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "is_transposed") and hasattr(module, "has_gate")]


def has_experts(module: Any) -> bool:
    """Whether it is a mixture: a router, and a stack of experts with whatever LoRA has put around that."""
    return hasattr(module, "experts") and bool(expert_modules(module.experts))


def takes_grouped_experts(model: Any, device: torch.device, dtype: torch.dtype) -> bool:
    return all(experts.supports(module, device, dtype) for module in expert_modules(model))
