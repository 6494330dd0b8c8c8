"""Every private or undocumented name of transformers and peft that Skylift uses, so that an upgrade breaks only here.

tests/unit/test_compat.py exercises each one, and fails if another file uses such a name.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import jinja2.meta
import torch
import transformers
from transformers import conversion_mapping
from transformers import core_model_loading as loading
from transformers.audio_utils import mel_filter_bank as mel_filter_bank
from transformers.convert_slow_tokenizer import bytes_to_unicode as bytes_to_unicode  # byte-level BPE's alphabet
from transformers.integrations.moe import ExpertsInterface
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.pytorch_utils import Conv1D as Conv1D  # GPT-2's linear layer, whose weight is transposed
from transformers.utils.chat_parsing import parse_response as parse_response
from transformers.utils.chat_template_utils import _compile_jinja_template
from transformers.utils.chat_template_utils import render_jinja_template as render_jinja_template

from skylift.torch_compat import child_modules

PEFT_PREFIX = "base_model.model."  # of every key in a stored adapter
# With this key in generation_config.json, transformers may build it again from config.json.
FROM_MODEL_CONFIG = "_from_model_config"
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.default)(?=\.)")

# transformers' rules for converting between a checkpoint's tensors and a model's, which it renames, stacks and joins.
get_model_conversion_mapping = conversion_mapping.get_model_conversion_mapping
WeightRenaming, WeightConverter = loading.WeightRenaming, loading.WeightConverter
MergeModulelist, Concatenate = loading.MergeModulelist, loading.Concatenate
rename_source_key, dot_natural_key = loading.rename_source_key, loading.dot_natural_key
revert_weight_conversion = loading.revert_weight_conversion


@cache
def template_variables(source: str) -> frozenset[str]:
    """The variables that a chat template reads. It takes transformers' own Jinja environment to parse one."""
    return frozenset(jinja2.meta.find_undeclared_variables(_compile_jinja_template(source).environment.parse(source)))


def set_weight_conversions(model: Any, conversions: list[Any]) -> None:
    """Record the conversions that loading applied, for `revert_weight_conversion` to undo."""
    model._weight_conversions = conversions


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    return model_class._from_config(config, **options)


def sequence_classifier_class(causal_lm: Any) -> Any:
    """A sequence classifier for a family that has none, made from the two bases that transformers uses for most."""
    base = next(x for x in causal_lm.__mro__ if x.__name__.endswith("PreTrainedModel"))
    name = re.sub("For(CausalLM|ConditionalGeneration)", "ForSequenceClassification", causal_lm.__name__)
    if renamings := conversion_mapping.get_checkpoint_conversion_mapping(causal_lm.__name__):  # for older checkpoints
        conversion_mapping.register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    fields = {"base_model_prefix": causal_lm.base_model_prefix, "__module__": __name__}
    return type(name, (GenericForSequenceClassification, base), fields)


def init_weights(model: Any, module: torch.nn.Module) -> None:
    """Initialise the module's own tensors by the model's rule, except those that `mark_initialised` has marked."""
    model._init_weights(module)


def mark_initialised(parameter: Any, initialised: bool) -> None:
    parameter._is_hf_initialized = initialised


def stays_fp32(model: Any, name: str) -> bool:
    """Whether the family keeps the tensor `name` in fp32, whatever dtype the model is loaded in."""
    return any(re.search(rf"(^|\.){word}", name) for word in model._keep_in_fp32_modules_strict or ())


def tied_weights(model: Any) -> dict[str, str]:
    """Map the name of each weight that may be tied to the name of the weight that it is tied to."""
    return getattr(model, "_tied_weights_keys", None) or {}


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def outputs_router_logits(model: Any) -> bool:
    return any("router_logits" in (getattr(x, "_can_record_outputs", None) or ()) for x in model.modules())


def routers(model: Any) -> list[tuple[torch.nn.Module, int]]:
    """The modules whose outputs transformers reports as router logits, each with their index in a tuple of outputs."""
    found = {}
    for owner in model.modules():
        recorders = (getattr(owner, "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind: Any = getattr(recorder, "target_class", recorder)
            name = getattr(recorder, "layer_name", None)
            for path, module in owner.named_modules():
                if isinstance(module, kind) and (not name or f".{name.strip('.')}." in f".{path}."):
                    found[module] = getattr(recorder, "index", 1)
    return list(found.items())


def mark_customised(generation_config: Any) -> None:
    setattr(generation_config, FROM_MODEL_CONFIG, False)


def use_experts_function(model: Any, name: str, function: Callable[..., torch.Tensor]) -> None:
    """Make the model's MoE layers call `function(experts, hidden_states, top_k_index, top_k_weights)`."""
    ExpertsInterface.register(name, function)
    model.set_experts_implementation(name)


def apply_gate(experts: Any, gate_up: torch.Tensor) -> torch.Tensor:
    """The family's own activation, from [rows, 2 * width] to [rows, width]."""
    return experts._apply_gate(gate_up)


def dequantise_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors  # Only GPT-OSS needs this module.

    return convert_moe_packed_tensors(blocks, scales)


def param_wrapper_class() -> Any:
    """peft's layer for LoRA on a bare parameter, such as stacked experts."""
    from peft.tuners.lora.layer import ParamWrapper  # peft is slow to import, and reading data does not need it.

    return ParamWrapper


def unwrap_peft(layer: Any) -> Any:
    """The model's own layer, inside whatever peft has wrapped it in."""
    children = child_modules(layer)  # peft's wrappers forward attributes, so `getattr` could skip a level.
    inner = children.get("base_layer") or children.get("original_module") or children.get("token_adapter")
    return layer if inner is None else unwrap_peft(inner)


def mergeable_layer(layer: Any) -> Any:
    """The peft layer whose `merge` would change this layer's weight, if there is one: LoRA or trainable tokens."""
    children = child_modules(layer) if layer is not None else {}
    return layer if "base_layer" in children else children.get("token_adapter")


def shares_trainable_tokens(head: Any) -> bool:
    """Whether peft gives the head the same trained rows as the embedding."""
    return getattr(child_modules(head).get("token_adapter"), "tied_adapter", None) is not None


def separate_tied_adapters(model: Any, config: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Undo the two ways of tying a head's adapter to the embedding's that could not be sharded. No output changes.

    `tensors` has what was loaded, by name, and `config` is peft's. Both are brought up to date.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and shares_trainable_tokens(head):  # They share a container, where a parameter is enough.
        shared = head.token_adapter.trainable_tokens_delta
        head.token_adapter.trainable_tokens_delta = torch.nn.ParameterDict(dict(shared))
    if not (getattr(config, "target_modules_to_tie", None) and hasattr(head, "lora_A")):
        return
    # The head's factors are parameters of their own, on the memory of the embedding's. What is loaded last holds.
    paths = {module: path for path, module in model.named_modules()}
    for own, other in (("lora_A", "lora_embedding_B"), ("lora_B", "lora_embedding_A")):
        names = f"{paths[head]}.{own}.default.weight", f"{paths[embedding]}.{other}.default"
        value = tensors[names[0]] if names[0] in tensors else tensors[names[1]].T
        tensors.update(zip(names, (value.contiguous(), value.T.contiguous()), strict=True))
        factor = model.get_parameter(names[0])
        factor.data = factor.data.clone(memory_format=torch.contiguous_format)
    head.kwargs.pop("tied_adapter", None)  # It holds views of the embedding's factors, which cannot be copied.
    targets = config.target_modules
    config.target_modules = f"{targets}|{paths[head]}" if isinstance(targets, str) else {*targets, paths[head]}
    config.ensure_weight_tying, config.target_modules_to_tie = False, None


def starts_from_weight(method: Any) -> bool:
    """PiSSA and OLoRA take their first adapter out of the weight, and peft does so again whenever it loads one."""
    return str(method).lower().startswith(("pissa", "olora"))


def subtract_initial_adapter(layer: Any, method: str) -> None:
    layer.pissa_init("default", method) if method.startswith("pissa") else layer.olora_init("default")


def strip_peft_wrappers(name: str) -> str:
    """The name that a tensor had before peft wrapped its layer."""
    return _PEFT_WRAPPERS.sub("", name)


def attention_function(config: Any) -> Callable[..., Any] | None:
    """What a layer with this config attends with, or None if that is its family's eager function."""
    return transformers.AttentionInterface().get(config._attn_implementation)


def use_attention_function(config: Any, name: str, function: Callable[..., Any]) -> None:
    """Like `set_attn_implementation`, for a layer that is outside any model."""
    transformers.AttentionInterface.register(name, function)
    config._attn_implementation = name


def lora_linear_class() -> Any:
    """What peft wraps a linear layer in."""
    from peft.tuners.lora.layer import Linear  # peft is slow to import

    return Linear
