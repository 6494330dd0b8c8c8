"""Building the transformers model: from a checkpoint, with random weights, or as a meta model."""

import copy
import hashlib
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import nn

from skylift.console import say
from skylift.devices import Device
from skylift.errors import SkyliftError, first_line
from skylift.models import hf_compat, integer_weights, mtp, structure, support, vocabulary
from skylift.models.overrides import apply_overrides
from skylift.models.source import ModelSource
from skylift.models.stored_names import StoredModel
from skylift.models.weights import StoredWeights
from skylift.region import Region

_DEQUANTISERS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def model_class(source: ModelSource, is_reward: bool, mtp_layers: int = 0) -> Any:
    """The family's language model class or, for a reward model, its sequence classifier."""
    config = structure.without_talker(source.config)
    if is_reward and config is not source.config:
        raise SkyliftError(f"transformers could not load a {source.config.model_type} model as a reward model.")
    causal = None if source.with_media else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    causal = causal or transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    if not is_reward:
        return mtp.model_class(causal, mtp_layers) if mtp_layers else causal
    classifier = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    return classifier or hf_compat.sequence_classifier_class(causal)


def configure_reward_model(source: ModelSource) -> None:
    """Set one label, and give the tokenizer and the model the same padding token so that padding changes no score."""
    tokenizer = source.tokenizer
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    for part in (source.config, source.text_config):
        part.num_labels, part.pad_token_id = 1, tokenizer.pad_token_id


def config_for_class(cls: Any, config: Any) -> Any:
    """The config that `cls` takes. A multimodal checkpoint's language model takes only the text part."""
    config = structure.without_talker(config)
    text = config.get_text_config()
    if text is config or cls.config_class is not type(text):
        return config
    if hasattr(config, "quantization_config"):
        text.quantization_config = config.quantization_config
    return text


def build_meta_model(cls: Any, config: Any, dtype: torch.dtype | None = None) -> Any:
    """The model on the meta device, where tensors have shapes but no memory."""
    try:
        with torch.device("meta"):
            model = hf_compat.from_config(cls, config_for_class(cls, config), **({"dtype": dtype} if dtype else {}))
    except (ArithmeticError, KeyError, RuntimeError, ValueError) as error:
        raise SkyliftError(f"no {cls.__name__} can be built from this config: {first_line(error)}") from None
    for name, tensor in model.state_dict(keep_vars=True).items():
        if hf_compat.stays_fp32(model, name):
            tensor.data = tensor.data.float()
    return model


def materialise(tensor: torch.Tensor, device: torch.device) -> None:
    """Give `tensor` uninitialised memory on `device`. It stays the same object, so tied weights stay tied."""
    empty = torch.empty_like(tensor, device=device)
    if type(tensor) is nn.Parameter:
        empty = nn.Parameter(empty, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, empty)


def build_probe_model(meta_model: Any, config: Any, device: Device) -> Any:
    """A random model for `support.probe`: the same family and width, a small vocabulary, and few layers."""
    config = structure.without_talker(config)
    text, blocks = config.get_text_config(), structure.block_list(meta_model)[1]
    types = getattr(text, "layer_types", None) or [None] * len(blocks)
    kinds = [(label, *(name for name, _ in x.named_parameters())) for label, x in zip(types, blocks, strict=False)]
    # A tested family needs only its head probed. Any other keeps enough layers to have one of each type.
    depth = 0 if structure.family(meta_model) in support.TESTED else 1 + max(map(kinds.index, kinds), default=0)
    changes = {text.attribute_map.get("num_hidden_layers", "num_hidden_layers"): depth}
    changes["vocab_size"] = min(text.vocab_size, 512)
    if (getattr(text, "pad_token_id", None) or 0) >= changes["vocab_size"]:
        changes["pad_token_id"] = 0
    config = apply_overrides(config, changes)
    for tower in (getattr(config, name, None) for name in ("vision_config", "audio_config")):
        for name in {"depth", "num_hidden_layers", "encoder_layers"}.intersection(vars(tower) if tower else ()):
            setattr(tower, name, 1)
    with device.torch_device:
        return from_random(type(meta_model), config, 0)


def from_random(cls: Any, config: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    model = hf_compat.from_config(cls, config_for_class(cls, config), dtype=torch.float32)
    initialise(model, seed)
    return model


def from_stored(
    cls: Any, config: Any, source: ModelSource, weights: StoredWeights, dtype: torch.dtype, seed: int
) -> Any:
    config = config_for_class(cls, config)
    if source.base_vocab_size:
        (config := copy.deepcopy(config)).get_text_config().vocab_size = source.base_vocab_size
    options = dequantisation_options(source, weights)
    if source.quantisation.get("quant_method") in integer_weights.METHODS:
        config = copy.deepcopy(config)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        options = {"state_dict": {name: weights.read(name) for name in weights.plain_names()}}
    torch.manual_seed(seed)
    model, report = cls.from_pretrained(
        None if "state_dict" in options else weights.folder,
        config=config,
        dtype=dtype,
        use_safetensors=not weights.pickled,
        output_loading_info=True,
        use_kernels=False,  # By default transformers would download kernels from the Hub, and run them.
        ignore_mismatched_sizes=True,  # check_shape reports them, with a fix.
        **options,
    )
    for name, stored, expected in sorted(report["mismatched_keys"]):
        check_shape(name, stored, expected, source)
    missing = set(report["missing_keys"])
    if mtp.layers(model) and mtp.is_stored_apart(config):  # transformers skips such layers.
        missing -= _read_missing(model, missing, source, weights)
    check_missing(missing - mtp.absent_layer_tensors(model, missing), source)
    for name, parameter in model.named_parameters():
        hf_compat.mark_initialised(parameter, name not in missing)
        if options and parameter.dtype != torch.float32:  # A dequantiser picks its own dtype.
            parameter.data = parameter.data.to(dtype)
        if parameter.data_ptr() % 16:  # It is memory-mapped at an offset that some kernels cannot read.
            parameter.data = parameter.data.clone()
    if options:
        StoredModel(model, weights)  # Resets the conversions, or transformers 5.17 would quantise the export.
    initialise(model, seed, only=missing)
    if source.base_vocab_size:
        vocabulary.resize(model, source.text_config.vocab_size)
    return model


@torch.no_grad()
def _read_missing(model: Any, missing: set[str], source: ModelSource, weights: StoredWeights) -> set[str]:
    """Load those of the `missing` tensors that are stored under names that only Skylift knows. Returns them."""
    files, state = StoredModel(model, weights), model.state_dict()
    for name in (found := {name for name in missing if name in files}):
        check_shape(name, files.shape(name), state[name].shape, source)
        state[name].copy_(files.read(name, Region.whole(state[name].shape)))
    return found


def check_shape(name: str, stored: Iterable[int], expected: Iterable[int], source: ModelSource) -> None:
    if list(stored) != list(expected):
        raise SkyliftError(
            f"{name} has shape {list(stored)} in {source.base}, but the config asks for {list(expected)}. "
            "Only a model trained from random weights can change its width."
        )


def check_missing(missing: set[str], source: ModelSource) -> None:
    """New tensors are expected only where the user changed the config, and in a reward model's head."""
    unexpected = sorted(missing - {"score.weight"})
    if unexpected and not source.overrides:
        raise SkyliftError(
            f"{source.base} lacks {len(unexpected)} of its model's tensors, such as {unexpected[0]}. "
            "Download it again, or check that it is a language model and that config.json belongs to it."
        )
    if unexpected:
        say(f"{len(unexpected)} tensors that --model-config adds, such as {unexpected[0]}, start from random values.")


def seed_for(seed: int, name: str) -> int:
    """A seed that depends only on `seed` and `name`, and so is the same on every rank and in every layout."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:7], "big")


@torch.no_grad()
def initialise(model: Any, seed: int, only: set[str] | None = None, prefix: str = "", owner: Any = None) -> None:
    """Initialise weights by the family's own rule, with a separate seed for each module's name.

    `only` limits this to the modules that hold the named tensors, and loaded tensors are always skipped. If `model` is
    just the submodule at `prefix`, `owner` is the transformers model whose rule applies.
    """

    def visit(module: nn.Module, name: str, owner: Any) -> None:
        owner = module if isinstance(module, transformers.PreTrainedModel) else owner
        for child_name, child in module.named_children():
            visit(child, f"{name}{child_name}.", owner)
        if only is None or any(key.startswith(name) for key in only):
            torch.manual_seed(seed_for(seed, name))
            hf_compat.init_weights(owner, module)

    visit(model, prefix, owner)


def dequantisation_options(source: ModelSource, weights: StoredWeights) -> dict[str, Any]:
    """The options for `from_pretrained` that dequantise an fp8 or MXFP4 checkpoint. Fails if it cannot be read."""
    if not (scheme := source.quantisation):
        if scales := [name for name in weights if name.endswith(("_scale_inv", ".weight_scale", ".qzeros"))]:
            raise SkyliftError(
                f"{weights.folder} holds quantised weights ({scales[0]}), but its config.json has no "
                "quantization_config, so they would load without their scales. Restore the published config.json."
            )
        return {}
    method = scheme.get("quant_method")
    if method in integer_weights.METHODS:
        integer_weights.check(scheme)
        return {}
    if method not in _DEQUANTISERS:
        raise SkyliftError(
            f"weights quantised by {method} cannot be trained. "
            "Use the model's bf16 or fp8 release, or one by compressed-tensors, AWQ or GPTQ."
        )
    return {"quantization_config": getattr(transformers, _DEQUANTISERS[method])(dequantize=True)}
