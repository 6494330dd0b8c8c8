"""Checkpoints in integers, written by each format's own library. Each returns the weights as that reads them."""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file

OLD_LIBRARIES = Path(sys.prefix, "quantisers")  # `make test-slow` installs AutoAWQ and AutoGPTQ there


def rewrite(folder, quantise, scheme, only="_proj"):
    """Replace the weights whose names have `only` by the tensors that `quantise` gives. Returns all, dequantised."""
    plain, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        if (
            only in name
            and name.endswith(".weight")
            and weight.ndim == 2
            and "vision" not in name
            and "mm_" not in name
        ):
            parts, plain[name] = quantise(weight)
            stored |= {name.removesuffix("weight") + part: x.contiguous() for part, x in parts.items()}
        else:
            stored[name] = weight.clone()
    save_file(stored, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["quantization_config"] = scheme  # where Kimi-K2.5 has it
    (folder / "config.json").write_text(json.dumps(config))
    return plain


def by_compressed_tensors(folder, only="_proj", dtype=torch.bfloat16, **arguments):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    options = QuantizationArgs(**{"num_bits": 4, "strategy": "group", "group_size": 32} | arguments)
    scheme = QuantizationScheme(targets=[f"re:.*{only}.*"], weights=options)

    def quantise(weight):
        groups = weight.to(dtype).unflatten(1, (-1, options.group_size or weight.shape[1]))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), options)
        state = {"weight": weight.to(dtype), "weight_scale": scale.to(dtype), "weight_zero_point": zero}
        parts = Compressor.compress(state, scheme)
        return parts, Compressor.decompress(dict(parts), scheme)["weight"]

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format="pack-quantized", quantization_status="compressed"
    )
    return rewrite(folder, quantise, config.model_dump(mode="json"), only)


def _old_module(patch, name):
    """One module of a package whose `__init__` files import what transformers no longer has."""
    if not (OLD_LIBRARIES / "awq").is_dir():
        pytest.skip("`make test-slow` installs AutoAWQ and AutoGPTQ")
    words = name.split(".")
    for end in range(1, len(words)):
        package = ModuleType(".".join(words[:end]))
        package.__path__ = [str(OLD_LIBRARIES.joinpath(*words[:end]))]
        patch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module(name)


def _rounded(weight, bits, group_of):
    """A layer with the weight on an asymmetric grid, and that grid's scales and zeros [out, groups]."""
    groups = torch.stack([weight[:, group_of == index] for index in range(group_of.max() + 1)], dim=1)
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half().float()
    zeros = (-groups.amin(2) / scales).round().clamp(1, 2**bits - 1)
    codes = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = (codes - zeros[:, group_of]) * scales[:, group_of]
    return layer, scales, zeros


def by_awq(folder, patch):
    gemm = _old_module(patch, "awq.modules.linear.gemm")

    def quantise(weight):
        layer, scales, zeros = _rounded(weight, 4, torch.arange(weight.shape[1]) // 32)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        return packed.state_dict(), gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T

    return rewrite(folder, quantise, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"})


def by_gptq(folder, patch, bits=4, desc_act=False):
    module = _old_module(patch, "auto_gptq.nn_modules.qlinear.qlinear_cuda")

    def quantise(weight):
        rows, columns = weight.shape
        group_of = (torch.randperm(columns) if desc_act else torch.arange(columns)).int() // 32
        packed = module.QuantLinear(bits, 32, columns, rows, bias=False)
        packed.pack(*_rounded(weight, bits, group_of), group_of)
        packed.scales = packed.scales.half()
        return packed.state_dict(), packed(torch.eye(columns).half()).T

    return rewrite(folder, quantise, {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": desc_act})
