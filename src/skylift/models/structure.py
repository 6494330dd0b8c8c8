"""Finding the parts of any transformers model, and their sizes, without a table of model families."""

import re
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

_PROJECTOR = re.compile(r"merger|projector|connector|audio_tower\.proj")
_FEED_FORWARD = re.compile(r"(shared_)?mlp|feed_forward|ffn|shared_experts?")


def without_head(model: Any) -> Any:
    """The base model. Llama 4's `base_model` looks under the wrong name, and so returns the whole model."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def is_composite(config: Any) -> bool:
    """Whether the model is multimodal, with a language model that runs without the encoders. Gemma 3n's does not."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    text = config.get_text_config()
    multimodal = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING and not config.is_encoder_decoder
    runs_alone = causal is None or causal.config_class is type(text) or has_bidirectional_images(config)
    return multimodal and text is not config and runs_alone


def has_bidirectional_images(config: Any) -> bool:
    """Whether, in the language model, each token of an image attends to all the tokens of that image."""
    return config.model_type == "gemma3"


def body(model: Any) -> Any:
    """The language model's backbone: its embedding, blocks and final norm, without the head or any media encoder."""
    base = without_head(model)
    names = ("language_model", "text_model") if is_composite(model.config) else ()
    return next((getattr(base, name) for name in names if hasattr(base, name)), base)


def language_model(model: Any) -> Any:
    """The model itself or, if it is composite, its `body`."""
    return model if body(model) is without_head(model) else body(model)


def family(model: Any) -> str:
    return body(model).config.model_type


def component_of(model: Any) -> Callable[[str], str]:
    """A function from the name of a weight or a module to "encoder", "projector" or "language"."""
    base, language = without_head(model), body(model)
    path = next(name for name, module in model.named_modules() if module is base)
    others = [] if base is language else [x for x in weighted_members(base) if getattr(base, x) is not language]
    prefixes = tuple(f"{path}.{name}." for name in others)
    return lambda name: (
        "language" if not f"{name}.".startswith(prefixes) else "projector" if _PROJECTOR.search(name) else "encoder"
    )


def block_list(model: Any) -> tuple[str, Any]:
    """The path of the ModuleList that holds the transformer blocks, and that list."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    inside = set(language_model(model).modules())
    lists = [(path, x) for path, x in model.named_modules() if isinstance(x, nn.ModuleList) and x in inside]
    return next((pair for pair in lists if len(pair[1]) == depth), next(iter(lists), ("", nn.ModuleList())))


def weighted_members(module: nn.Module) -> list[str]:
    """The names of the module's own parameters, and of its children that have parameters."""
    return list(dict.fromkeys(name.partition(".")[0] for name, _ in module.named_parameters()))


def expert_modules(model: Any) -> list[Any]:
    """The modules that each hold the stacked weights of one MoE layer's experts."""
    return [module for module in model.modules() if hasattr(module, "is_transposed") and hasattr(module, "has_gate")]


def has_experts(module: Any) -> bool:
    """Whether the module is an MoE layer: a router and stacked experts, which LoRA may have wrapped."""
    return hasattr(module, "experts") and bool(expert_modules(module.experts))


def feed_forward_modules(module: nn.Module) -> list[nn.Module]:
    """The MLPs within a block. For an MoE layer, its experts and any shared ones, but not its router."""
    found: list[nn.Module] = []
    for name, child in module.named_children():
        is_routed = any(hasattr(inner, "experts") for inner in child.modules())
        is_stack = name == "experts" and has_experts(module)
        is_mlp = _FEED_FORWARD.fullmatch(name) and not is_routed and not isinstance(child, nn.ModuleList)
        found += [child] if is_stack or is_mlp else feed_forward_modules(child)
    return found


def layer_config(config: Any) -> Any:
    """A config that has a layer's sizes. Where the layers differ (Gemma 4), it is that of the last one."""
    return config.per_layer_config[-1] if getattr(config, "is_heterogeneous", False) else config


def head_size(config: Any) -> int:
    config = layer_config(config)
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return size or config.hidden_size // config.num_attention_heads


def kv_size_per_token(config: Any) -> int:
    """How many numbers one token adds to one layer's KV cache."""
    layer = layer_config(config)
    if getattr(layer, "index_topk", None) and hasattr(layer, "kv_lora_rank"):  # Sparse attention keeps the latent.
        return layer.kv_lora_rank + layer.qk_rope_head_dim + layer.index_head_dim
    if not hasattr(layer, "num_attention_heads"):
        return 0
    return 2 * (getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads) * head_size(config)


def without_talker(config: Any) -> Any:
    """Qwen-Omni's config without the part that generates speech. Any other config is returned as it is."""
    return getattr(config, "thinker_config", config)


def active_parameters(module: Any, config: Any) -> float:
    """How many of the module's parameters one token uses, which leaves out the experts that it is not routed to."""
    inactive = 0.0
    for experts in expert_modules(module):
        fraction = (getattr(config, "num_experts_per_tok", None) or 1) / len(experts.down_proj)
        inactive += (1 - fraction) * sum(x.numel() for x in experts.parameters())
    return sum(x.numel() for x in module.parameters()) - inactive


def map_hidden_input(function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A layer's arguments, with `function` applied to the hidden states among them."""
    if args:
        return (function(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": function(kwargs["hidden_states"])}


def map_hidden_output(function: Callable[[Any], Any], output: Any) -> Any:
    """A layer's output, with `function` applied to the hidden states in it."""
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)
