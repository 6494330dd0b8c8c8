"""Linear layers and experts in fewer bits: fp8 matmuls, fake quantisation for an integer export, and a packed base."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from skylift.console import say
from skylift.devices import Device
from skylift.devices.kinds import FP8_DEVICES
from skylift.errors import SkyliftError, require_extra
from skylift.models import hf_compat, integer_weights, structure
from skylift.models.options import ModelOptions
from skylift.ops import experts as expert_ops
from skylift.ops import nf4
from skylift.ops.mxfp8 import MxLinear
from skylift.ops.packed import IntegerFormat, PackedLinear, PackedWeight

GROUP = 32  # weights of a row that share one scale, in int8 and int4
_ROUTERS = {"gate", "router", "shared_expert_gate", "indexer"}


def linears(model: Any, inputs: int, outputs: int = 1) -> dict[str, nn.Linear]:
    """The blocks' own linear layers whose sizes are such multiples. Routers and adapters stay as they are."""
    prefix, blocks = structure.block_list(model)
    return {
        path: layer
        for path, layer in blocks.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear)
        and not (layer.in_features % inputs or layer.out_features % outputs or "lora_" in path)
        and not (_ROUTERS & set(path.split(".")) or path.endswith("mixer.out_proj"))  # Mamba reads that one's weight
    }


def stacked_experts(model: Any, multiple: int) -> dict[str, Any]:
    """The modules of stacked experts that our own matmuls run, if their sizes are such multiples."""
    stacks = set(filter(expert_ops.is_gated_mlp, structure.expert_modules(model)))
    found = {path: module for path, module in model.named_modules() if module in stacks}
    return {path: x for path, x in found.items() if not any(size % multiple for size in x.down_proj.shape[1:])}


def check(options: ModelOptions, meta_model: Any, device: Device, method: str | None) -> None:
    """Fail unless each option can take effect on this model and device. `method` quantised its release."""
    if options.precision == "fp8" and not device.fp8():
        raise SkyliftError(f"--precision fp8 needs {FP8_DEVICES}, not {device.name()}.")
    wanted = {
        "--precision fp8": (options.precision == "fp8", 16, 16),
        "--quant.aware": (options.quant.aware != "none", GROUP, 1),
        "--quant.export": (options.quant.export != "none", GROUP, 1),
        "--quant.base": (options.quant.base == "nf4", nf4.BLOCK, 1),
    }
    for flag, (chosen, inputs, outputs) in wanted.items():
        if chosen and not linears(meta_model, inputs, outputs):
            raise SkyliftError(f"{flag} has no effect here: no linear layer has a multiple of {inputs} inputs.")
    if options.quant.base == "packed" and method not in integer_weights.METHODS:
        raise SkyliftError(
            "--quant.base packed keeps the integers of a compressed-tensors, AWQ or GPTQ release, and this model is "
            "none of those. Use --quant.base nf4."
        )
    stacks = [size for x in structure.expert_modules(meta_model) for size in x.down_proj.shape[1:] if size % GROUP]
    if options.quant.export != "none" and stacks:
        raise SkyliftError(f"--quant.export needs experts whose sizes are multiples of {GROUP}, and not {stacks[0]}.")
    if options.quant.aware != "none" or (options.precision == "fp8" and device.fp8() != "mx"):
        require_extra("torchao", "--quant.aware" if options.quant.aware != "none" else "--precision fp8", "quant")


def convert(model: Any, options: ModelOptions, device: Device) -> None:
    if options.precision == "fp8":
        stacks = {} if device.fp8() == "mx" else stacked_experts(model, 16)
        for experts in stacks.values():
            experts.in_fp8 = True
        what = "run in fp8" + ", emulated" * (device.fp8() == "emulated")
        _replace(model, linears(model, 16, 16), _fp8(device), len(stacks), what)
    if (kind := options.quant.aware) != "none":
        stacks = {path: x for path, x in stacked_experts(model, GROUP).items() if not x.is_transposed}
        for experts in stacks.values():  # Not as a child: it has no state, and FSDP and peft need not see it.
            vars(experts)["fake_quantiser"] = _fake_quantised(
                kind, nn.Linear(GROUP, 1, device="meta")
            ).weight_fake_quantizer
        _replace(
            model, linears(model, GROUP), lambda _, layer: _fake_quantised(kind, layer), len(stacks), f"train as {kind}"
        )


def shrink_base(model: Any, options: ModelOptions, format_of: Callable[[str], IntegerFormat | None]) -> None:
    """Pack the frozen weights. `format_of` says how the release has a weight, if it has it in integers."""
    if options.quant.base == "none":
        return
    is_nf4 = options.quant.base == "nf4"

    def integers(name: str) -> IntegerFormat | None:
        return None if is_nf4 else format_of(hf_compat.strip_peft_wrappers(name))

    def packs(name: str) -> bool:
        return not model.get_parameter(name).requires_grad and bool(is_nf4 or integers(name))

    multiple, count = nf4.BLOCK if is_nf4 else 1, 0
    for path, experts in stacked_experts(model, multiple).items():
        names = [name for name in ("gate_up_proj", "down_proj") if packs(f"{path}.{name}")]
        count += bool(names)
        for name in names:
            weight = getattr(experts, name)
            delattr(experts, name)
            experts.add_module(name, PackedWeight(weight, integers(f"{path}.{name}")))
    layers = {path: layer for path, layer in linears(model, multiple).items() if packs(f"{path}.weight")}
    if not (is_nf4 or layers or count):
        raise SkyliftError(
            "--quant.base packed has no effect here: no layer has 4 or 8 bits in groups of neighbouring columns. "
            "Use --quant.base nf4."
        )
    what = "are kept in NF4" if is_nf4 else "stay packed"
    _replace(model, layers, lambda path, layer: PackedLinear(layer, integers(f"{path}.weight")), count, what)


def _replace(model: Any, layers: dict[str, nn.Linear], make: Callable[..., nn.Module], stacks: int, what: str) -> None:
    """`make` takes a layer's path and the layer. `stacks` is how many layers' experts have had the same done."""
    experts = (
        f" and the experts of {stacks} of {total} layers" if (total := len(structure.expert_modules(model))) else ""
    )
    say(f"{len(layers)} linear layers{experts} {what}.")
    while layers:  # let go of each one as it is replaced
        path, layer = layers.popitem()
        model.set_submodule(path, make(path, layer))


def _fp8(device: Device) -> Callable[[str, nn.Linear], nn.Module]:
    if device.fp8() == "mx":
        return lambda _, layer: MxLinear(layer)
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    options = Float8LinearConfig(pad_inner_dim=True, emulate=device.fp8() == "emulated")  # any number of tokens
    return lambda _, layer: Float8Linear.from_float(layer, options)


def _fake_quantised(kind: str, layer: nn.Linear) -> Any:
    from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig

    options = IntxFakeQuantizeConfig(getattr(torch, kind), group_size=GROUP, is_symmetric=True)
    fake = FakeQuantizedLinear(layer.in_features, layer.out_features, weight_config=options, device="meta")
    fake.weight, fake.bias = layer.weight, layer.bias
    return fake


def integer_scheme(model: Any, kind: str) -> dict[str, Any]:
    """The `quantization_config` of an export in the compressed-tensors format, which transformers and vLLM read."""
    weights = {"num_bits": int(kind[3:]), "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    chosen = linears(model, GROUP)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [path for path, x in model.named_modules() if isinstance(x, nn.Linear) and path not in chosen],
    }


def packed(name: str, weight: torch.Tensor, kind: str, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that stand for one weight in that format. It is rounded as torchao's fake quantiser rounds it."""
    bits = int(kind[3:])
    groups, half = weight.float().unflatten(1, (-1, GROUP)), 2 ** (bits - 1)
    scales = (groups.abs().amax(dim=2, keepdim=True) / (half - 0.5)).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (groups * (1 / scales)).round().clamp(-half, half - 1).long().flatten(1) + half
    words = (codes.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(dim=2)
    yield f"{name}_packed", words.to(torch.int32)
    yield f"{name}_scale", scales[..., 0].to(dtype)
    yield f"{name}_shape", torch.tensor(weight.shape)
