"""New LoRA adapters, through peft. It adapts the model in place; its wrapper is kept only to save the adapter."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn

from skylift.config import LoraConfig
from skylift.errors import SkyliftError, first_line
from skylift.models import mtp
from skylift.models.hf_compat import PEFT_PREFIX, Conv1D, strip_peft_wrappers
from skylift.models.load import seed_for
from skylift.models.source import read_json
from skylift.models.structure import component_of, expert_modules

MAGNITUDE = ".lora_magnitude_vector."
_ROUTERS = ("gate", "router")
_WITHOUT_GRADIENT = ("indexer", "vision", "visual", "audio", "projector")  # parts of those layers' paths


@contextmanager
def without_peft_warnings() -> Iterator[None]:
    """Silence peft's warnings about things that we handle ourselves: tied embeddings, and the base model's name."""
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", ".*(tie_word_embeddings|base_model_name_or_path|ensure_weight_tying)", module="peft"
        )
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # when loading into a meta model
        yield


@without_peft_warnings()
def add(model: Any, options: LoraConfig, base: str, is_reward: bool, seed: int, frozen: tuple[str, ...] = ()) -> Any:
    """Add a new adapter to `model`, except in the `frozen` components, and return peft's wrapper."""
    component = component_of(model)
    modules, parameters = ([x for x in paths if component(x) not in frozen] for paths in _targets(model, options))
    if frozen and not (modules or parameters):
        raise SkyliftError("--media.freeze leaves no layer to adapt. Name some of the other parts in --lora.targets.")
    for name in options.full:
        parts = {component(path) for path, _ in model.named_modules() if matches(path, name)}
        if not parts:
            raise SkyliftError(f"--lora.full: the model has no module named {name!r}.")
        if parts.intersection(frozen):
            raise SkyliftError(f"--lora.full {name} is in a part that --media.freeze names. Drop one of them.")
    if parameters and options.dropout:
        raise SkyliftError("peft has no --lora.dropout on fused experts. Drop it, or leave them out of --lora.targets.")
    if options.dora and (parameters or any(isinstance(model.get_submodule(x), nn.Embedding) for x in modules)):
        raise SkyliftError(
            "--lora.dora is for linear layers, not fused experts or embeddings. Name those in --lora.targets."
        )
    config = peft.LoraConfig(
        use_rslora=options.rslora,
        use_dora=options.dora,
        r=options.rank,
        lora_alpha=options.alpha,
        lora_dropout=options.dropout,
        target_modules=modules,
        target_parameters=parameters or None,
        modules_to_save=list(options.full) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="SEQ_CLS" if is_reward else "CAUSAL_LM",
    )
    try:
        wrapper = inject(model, config)
    except (TypeError, ValueError) as error:
        raise SkyliftError(f"peft cannot adapt these layers: {first_line(error)} Set --lora.targets.") from None
    wrapper.peft_config["default"].base_model_name_or_path = base
    if expert_modules(model):
        list_targets_in_full(wrapper, modules)
    for name, parameter in model.named_parameters():
        if ".lora_" in name and not parameter.is_meta:
            if MAGNITUDE in name:
                layer = model.get_submodule(name.partition(MAGNITUDE)[0]).base_layer
                parameter.data = initial_magnitude(layer, layer.weight.detach())
            else:
                parameter.data = initial_value(name, parameter.shape, seed)
    return wrapper


def inject(model: Any, config: Any) -> Any:
    """peft would draw a meta model's adapter in host memory, which for a large MoE is tens of GB on every rank."""
    with torch.device("meta") if model.device.type == "meta" else nullcontext():
        return peft.get_peft_model(model, config)


def list_targets_in_full(wrapper: Any, paths: Iterable[str]) -> None:
    """peft shortens the list to suffixes such as "gate_proj", which on loading would also match the fused experts.

    So would a path in a multi-token-prediction layer, since transformers builds none. Those are left out.
    """
    absent = tuple(mtp.layers(wrapper.get_base_model()))
    wrapper.peft_config["default"].target_modules = {path for path in paths if not path.startswith(absent)}


def initial_value(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """peft's own initialisation, seeded by the parameter's name so that it does not depend on the layout."""
    generator, tensor = torch.Generator().manual_seed(seed_for(seed, name)), torch.zeros(shape)
    if ".lora_A." in name:
        return nn.init.kaiming_uniform_(tensor, a=5**0.5, generator=generator)
    return tensor.normal_(generator=generator) if ".lora_embedding_B." in name else tensor


def initial_magnitude(layer: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """DoRA starts from the length of each output's weights."""
    return weight.float().norm(dim=0 if isinstance(layer, Conv1D) else 1)


def stored_options(adapter: Path) -> dict[str, Any]:
    stored = read_json(adapter / "adapter_config.json")
    if stored.get("peft_type") != "LORA" or not (adapter / "adapter_model.safetensors").exists():
        raise SkyliftError(f"{adapter} is not a LoRA adapter in safetensors. Merge it into its model with peft first.")
    return stored


def matches(path: str, name: str) -> bool:
    """Whether the dotted `path` ends with `name`, which is how peft matches target modules."""
    return f".{path}".endswith(f".{name}")


def adaptable_layers(model: Any) -> list[str]:
    return [path for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D | nn.Embedding)]


def _targets(model: Any, options: LoraConfig) -> tuple[list[str], list[str]]:
    """Names of the linear layers and of the fused expert matrices to adapt."""
    layers = adaptable_layers(model)
    experts = expert_modules(model)
    fused = [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if module in experts
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    ]
    if options.targets:
        for name in options.targets:
            if not any(matches(path, name) for path in layers + fused):
                known = ", ".join(sorted({path.rpartition(".")[2] for path in layers + fused}))
                raise SkyliftError(f"--lora.targets: the model has no layer named {name!r}. It has {known}.")
        layers, fused = ([x for x in xs if any(matches(x, name) for name in options.targets)] for xs in (layers, fused))
    else:
        component = component_of(model)
        layers = [x for x in layers if component(x) == "language" and _adapted_by_default(model, x, options)]
    return layers, fused


def without_gradient(model: Any, with_media: bool) -> dict[str, str]:
    """The adapted model's trainable weights that no loss reaches, each with the reason."""
    component, reasons = component_of(model), {}
    for name in (name for name, x in model.named_parameters() if x.requires_grad):
        if ".indexer." in name:
            reasons[name] = "a sparse indexer gets no gradient from the model's loss"
        elif not with_media and component(name) != "language":
            reasons[name] = "the data has no media for the encoders to learn from"
    return reasons


def adapter_size(model: Any, options: LoraConfig) -> int:
    """How many weights `add` would give `model` to train."""
    layers, fused = _targets(model, options)
    shapes = [*(model.get_submodule(x).weight.shape for x in layers), *(model.get_parameter(x).shape for x in fused)]
    whole = (x for path, x in model.named_modules() if any(matches(path, name) for name in options.full))
    factors = sum(options.rank * shape[:-2].numel() * sum(shape[-2:]) for shape in shapes)
    return factors + sum(x.numel() for module in whole for x in module.parameters())


def adapted_modules(keys: Iterable[str]) -> set[str]:
    """The paths of the modules that a stored adapter with these keys adapts."""
    return {strip_peft_wrappers(x).partition(".lora_")[0].removeprefix(PEFT_PREFIX) for x in keys if ".lora_" in x}


def _adapted_by_default(model: Any, path: str, options: LoraConfig) -> bool:
    parent, _, name = path.rpartition(".")
    return (
        path != "score"
        and model.get_submodule(path) is not model.get_output_embeddings()
        and not isinstance(model.get_submodule(path), nn.Embedding)
        and name not in _ROUTERS
        and not any(word in path for word in _WITHOUT_GRADIENT)
        # Mamba's fused kernels read this layer's weight, and so would bypass an adapter.
        and not (name == "out_proj" and parent.endswith(("mixer", "mamba")))
        and not any(f".{full}." in f".{path}." for full in options.full)
    )
