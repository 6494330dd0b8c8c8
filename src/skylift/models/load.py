"""Building the transformers model, from stored weights or from random ones."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import nn
from transformers import conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification

from skylift.console import say
from skylift.devices import Device
from skylift.errors import SkyliftError, first_line
from skylift.models import hf_compat, mtp, support
from skylift.models.overrides import overridden
from skylift.models.source import ModelSource
from skylift.models.stored_names import StoredModel
from skylift.models.weights import StoredWeights

_DEQUANTISERS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def model_class(source: ModelSource, scorer: bool, mtp_layers: int = 0) -> Any:
    """The family's language model or, as a `scorer`, its classifier."""
    config = hf_compat.thinker(source.config)
    if scorer and config is not source.config:
        raise SkyliftError(f"transformers could not load a {source.config.model_type} model as a reward model.")
    causal = None if source.with_media else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    causal = causal or transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    if not scorer:
        return mtp.model_class(causal, mtp_layers) if mtp_layers else causal
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    # transformers makes most classifiers from just these two bases.
    family = next(base for base in causal.__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = re.sub("For(CausalLM|ConditionalGeneration)", "ForSequenceClassification", causal.__name__)
    if renamings := conversion_mapping.get_checkpoint_conversion_mapping(causal.__name__):  # of older checkpoints
        conversion_mapping.register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    fields = {"base_model_prefix": causal.base_model_prefix, "__module__": __name__}
    return type(name, (GenericForSequenceClassification, family), fields)


def as_scorer(source: ModelSource) -> None:
    """One output, and one padding token for the tokenizer and the model, so that padded batches score the same."""
    tokenizer = source.tokenizer
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    for part in (source.config, source.text_config):
        part.num_labels, part.pad_token_id = 1, tokenizer.pad_token_id


def own_config(kind: Any, config: Any) -> Any:
    """The language model of a multimodal checkpoint takes only the text part of its config."""
    config = hf_compat.thinker(config)
    text = config.get_text_config()
    if text is config or kind.config_class is not type(text):
        return config
    if hasattr(config, "quantization_config"):
        text.quantization_config = config.quantization_config
    return text


def build_meta_model(kind: Any, config: Any, dtype: torch.dtype | None = None) -> Any:
    """The model with no memory behind its tensors."""
    try:
        with torch.device("meta"):
            model = kind._from_config(own_config(kind, config), **({"dtype": dtype} if dtype else {}))
    except (ArithmeticError, KeyError, RuntimeError, ValueError) as error:
        raise SkyliftError(f"no {kind.__name__} can be built from this config: {first_line(error)}") from None
    for name, tensor in model.state_dict(keep_vars=True).items():
        if stays_fp32(model, name):
            tensor.data = tensor.data.float()
    return model


def stays_fp32(model: Any, name: str) -> bool:
    return any(re.search(rf"(^|\.){word}", name) for word in model._keep_in_fp32_modules_strict or ())


def materialise(tensor: torch.Tensor, device: torch.device) -> None:
    """Give `tensor` new, unwritten memory. It stays the same object, so a tie holds."""
    empty = torch.empty_like(tensor, device=device)
    torch.utils.swap_tensors(
        tensor, nn.Parameter(empty, tensor.requires_grad) if type(tensor) is nn.Parameter else empty
    )


def probe_model(meta_model: Any, config: Any, device: Device) -> Any:
    """A random model of the same family and width to probe: a small vocabulary, and only a layer of each kind."""
    config = hf_compat.thinker(config)
    text, blocks = config.get_text_config(), hf_compat.block_list(meta_model)[1]
    types = getattr(text, "layer_types", None) or [None] * len(blocks)
    kinds = [(kind, *(name for name, _ in x.named_parameters())) for kind, x in zip(types, blocks, strict=False)]
    depth = 0 if hf_compat.family(meta_model) in support.KNOWN else 1 + max(map(kinds.index, kinds), default=0)
    depth = max(depth, support.may_pack_state(text))
    changes = {text.attribute_map.get("num_hidden_layers", "num_hidden_layers"): depth}
    changes["vocab_size"] = min(text.vocab_size, 512)
    if (getattr(text, "pad_token_id", None) or 0) >= changes["vocab_size"]:
        changes["pad_token_id"] = 0
    config = overridden(config, changes)
    for tower in (getattr(config, name, None) for name in ("vision_config", "audio_config")):
        for name in {"depth", "num_hidden_layers", "encoder_layers"}.intersection(vars(tower) if tower else ()):
            setattr(tower, name, 1)
    with device.torch_device:
        return from_random(type(meta_model), config, 0)


def from_random(kind: Any, config: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    model = kind._from_config(own_config(kind, config), dtype=torch.float32)
    initialise(model, seed)
    return model


def from_stored(
    kind: Any, config: Any, source: ModelSource, weights: StoredWeights, dtype: torch.dtype, seed: int
) -> Any:
    config = own_config(kind, config)
    options = dequantising(config, weights)
    torch.manual_seed(seed)
    model, report = kind.from_pretrained(
        weights.folder,
        config=config,
        dtype=dtype,
        use_safetensors=not weights.pickled,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below, in our words
        **options,
    )
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        check_shape(name, stored, wanted, source)
    missing = set(report["missing_keys"])
    check_missing(missing - mtp.unstored(model, missing), source)
    for name, parameter in model.named_parameters():
        parameter._is_hf_initialized = name not in missing
        if options and parameter.dtype != torch.float32:  # a dequantiser picks its own type
            parameter.data = parameter.data.to(dtype)
        if parameter.data_ptr() % 16:  # mapped from its file, where kernels cannot always read it
            parameter.data = parameter.data.clone()
    if options:
        StoredModel(model, weights)  # or transformers 5.17 would quantise the export again
    initialise(model, seed, only=missing)
    return model


def check_shape(name: str, stored: Iterable[int], wanted: Iterable[int], source: ModelSource) -> None:
    if list(stored) != list(wanted):
        raise SkyliftError(
            f"{name} has shape {list(stored)} in {source.base}, but the config asks for {list(wanted)}. "
            "Only a model trained from random weights can change its width."
        )


def check_missing(missing: set[str], source: ModelSource) -> None:
    """New tensors are expected only where the user changed the config, and in a reward model's head."""
    surprising = sorted(missing - {"score.weight"})
    if surprising and not source.overrides:
        raise SkyliftError(
            f"{source.base} lacks {len(surprising)} of its model's tensors, such as {surprising[0]}. "
            "Download it again, or check that it is a language model and that config.json belongs to it."
        )
    if surprising:
        say(f"{len(surprising)} tensors that --model-config adds, such as {surprising[0]}, start from random values.")


def seed_for(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:7], "big")


@torch.no_grad()
def initialise(model: Any, seed: int, only: set[str] | None = None, prefix: str = "", owner: Any = None) -> None:
    """Draw weights by the family's own rule, each module from a seed that depends on `seed` and its name alone.

    transformers' initialisers pass over the tensors that it has loaded. If `model` is only the part of a model at
    `prefix`, the rule is that of `owner`.
    """

    def visit(module: nn.Module, name: str, owner: Any) -> None:
        owner = module if isinstance(module, transformers.PreTrainedModel) else owner
        for child_name, child in module.named_children():
            visit(child, f"{name}{child_name}.", owner)
        if only is None or any(key.startswith(name) for key in only):
            torch.manual_seed(seed_for(seed, name))
            owner._init_weights(module)

    visit(model, prefix, owner)


def dequantising(config: Any, weights: StoredWeights) -> dict[str, Any]:
    """Options that make transformers multiply quantised weights by their scales."""
    scheme = getattr(config, "quantization_config", None)
    if not scheme:
        if scales := [name for name in weights if name.endswith(("_scale_inv", ".weight_scale"))]:
            raise SkyliftError(
                f"{weights.folder} holds quantised weights ({scales[0]}), but its config.json has no "
                "quantization_config, so they would load without their scales. Restore the published config.json."
            )
        return {}
    method = scheme.get("quant_method")
    if method not in _DEQUANTISERS:
        raise SkyliftError(f"weights quantised by {method} cannot be trained. Use the model's bf16 or fp8 release.")
    return {"quantization_config": getattr(transformers, _DEQUANTISERS[method])(dequantize=True)}
