"""Linear layers in fewer bits: fp8 matmuls, fake quantisation to train for an integer export, and a 4-bit base."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from skylift.console import say
from skylift.devices import Device
from skylift.devices.kinds import FP8_DEVICES
from skylift.errors import SkyliftError, require_extra
from skylift.models import structure
from skylift.models.options import ModelOptions
from skylift.ops import nf4
from skylift.ops.mxfp8 import MxLinear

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


def check(options: ModelOptions, meta_model: Any, device: Device) -> None:
    """Fail unless each option can take effect on this model and device."""
    if options.precision == "fp8" and not device.fp8():
        raise SkyliftError(f"--precision fp8 needs {FP8_DEVICES}, not {device.name()}.")
    wanted = {
        "--precision fp8": (options.precision == "fp8", 16, 16),
        "--quant.aware": (options.quant.aware != "none", GROUP, 1),
        "--quant.export": (options.quant.export != "none", GROUP, 1),
        "--quant.base": (options.quant.base != "none", nf4.BLOCK, 1),
    }
    for flag, (chosen, inputs, outputs) in wanted.items():
        if chosen and not linears(meta_model, inputs, outputs):
            raise SkyliftError(f"{flag} has no effect here: no linear layer has a multiple of {inputs} inputs.")
    stacks = [size for x in structure.expert_modules(meta_model) for size in x.down_proj.shape[1:] if size % GROUP]
    if options.quant.export != "none" and stacks:
        raise SkyliftError(f"--quant.export needs experts whose sizes are multiples of {GROUP}, and not {stacks[0]}.")
    if options.quant.aware != "none" or (options.precision == "fp8" and device.fp8() != "mx"):
        require_extra("torchao", "--quant.aware" if options.quant.aware != "none" else "--precision fp8", "quant")


def convert(model: Any, options: ModelOptions, device: Device) -> None:
    if options.precision == "fp8":
        _replace(
            model, linears(model, 16, 16), _fp8(device), "run in fp8" + ", emulated" * (device.fp8() == "emulated")
        )
    if options.quant.aware != "none":
        _replace(model, linears(model, GROUP), _fake_quantiser(options.quant.aware), f"train as {options.quant.aware}")


def shrink_base(model: Any, options: ModelOptions) -> None:
    """Before the model goes to the device, which then never holds the 16-bit weights."""
    if options.quant.base != "none":
        frozen = {path: layer for path, layer in linears(model, nf4.BLOCK).items() if not layer.weight.requires_grad}
        _replace(model, frozen, nf4.Nf4Linear, "are kept in NF4")


def _replace(model: Any, layers: dict[str, nn.Linear], make: Callable[[nn.Linear], nn.Module], what: str) -> None:
    say(f"{len(layers)} linear layers {what}{'; the experts do not' * bool(structure.expert_modules(model))}.")
    while layers:  # let go of each one as it is replaced
        path, layer = layers.popitem()
        model.set_submodule(path, make(layer))


def _fp8(device: Device) -> Callable[[nn.Linear], nn.Module]:
    if device.fp8() == "mx":
        return MxLinear
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    options = Float8LinearConfig(pad_inner_dim=True, emulate=device.fp8() == "emulated")  # any number of tokens
    return lambda layer: Float8Linear.from_float(layer, options)


def _fake_quantiser(kind: str) -> Callable[[nn.Linear], nn.Module]:
    from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig

    options = IntxFakeQuantizeConfig(getattr(torch, kind), group_size=GROUP, is_symmetric=True)

    def make(layer: nn.Linear) -> nn.Module:
        fake = FakeQuantizedLinear(layer.in_features, layer.out_features, weight_config=options, device="meta")
        fake.weight, fake.bias = layer.weight, layer.bias
        return fake

    return make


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
