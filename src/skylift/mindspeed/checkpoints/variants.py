"""Converts between the canonical state dict and its variants: Transformer Engine, grouped GEMM, MTP and LoRA.

The canonical form, the only one that `rules` knows, is megatron-core's local layer with a module for each expert.
"""

import re
from math import prod

import torch

from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints.pickles import LazyTensor, StateDict
from skylift.mindspeed.checkpoints.rules import EXPERT, FINAL_NORM

_ALIASES = [
    (r"^final_layernorm\.weight$", FINAL_NORM),  # MindSpeed moves it under multi-token prediction
    (r"^mtp\.final_layernorms\.(\d+)\.", r"mtp.layers.\1.final_layernorm."),
    (r"\.(transformer_layer|mtp_model_layer)\.", "."),
    # Transformer Engine keeps a norm in the linear layer that follows it, and all experts in one module.
    (r"self_attention\.linear_qkv\.layer_norm_", "input_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    (r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm."),
    (r"mlp\.experts\.(linear_fc\d)\.weight(\d+)$", rf"{EXPERT}\2.\1.weight"),
]
_ALIASED = re.compile("|".join(pattern for pattern, _ in _ALIASES))
_GROUPED = re.compile(r"(.*\.)mlp\.experts\.weight([12])")
_EXPERT = re.compile(rf"(.*\.){re.escape(EXPERT)}(\d+)\.linear_fc([12])\.weight")
Tensors = dict[str, torch.Tensor]


def to_canonical(state: StateDict, hidden: int, ffn: int) -> StateDict:
    """`ffn` is the intermediate size of an expert's shard on this rank."""
    result = {}
    for name, tensor in state.items():
        for pattern, replacement in _ALIASES if _ALIASED.search(name) else ():
            name = re.sub(pattern, replacement, name)
        if match := _GROUPED.fullmatch(name):
            shape = (2 * ffn, hidden) if match[2] == "1" else (hidden, ffn)
            count, rest = divmod(prod(tensor.shape), prod(shape) or prod(tensor.shape) + 1)
            if rest:
                raise SkyliftError(f"{name} has shape {list(tensor.shape)}, which the config's experts do not fill.")
            for expert in range(count):
                result[f"{match[1]}{EXPERT}{expert}.linear_fc{match[2]}.weight"] = _expert_matrix(tensor, expert, shape)
        else:
            result[name] = tensor
    return result


def _expert_matrix(grouped: LazyTensor, expert: int, shape: tuple[int, int]) -> LazyTensor:
    """Whatever its own shape, a grouped tensor is each expert's transposed matrix in turn."""
    return LazyTensor(shape, grouped.dtype, lambda: grouped.read().reshape(-1, *shape[::-1])[expert].T)


def from_canonical(state: Tensors, grouped: bool, transformer_engine: bool) -> Tensors:
    """As MindSpeed builds the model, with or without --moe-grouped-gemm and Transformer Engine. Empties `state`."""
    result: Tensors = {}
    stacks: dict[str, list[torch.Tensor]] = {}
    has_mtp, dense = any(x.startswith("mtp.") for x in state), {x for x in state if x.endswith("mlp.linear_fc1.weight")}
    for name in list(state):
        tensor, layer = state.pop(name), name.removesuffix("pre_mlp_layernorm.weight")
        if transformer_engine:
            name = f"{layer}mlp.linear_fc1.layer_norm_weight" if f"{layer}mlp.linear_fc1.weight" in dense else name
            name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        if has_mtp:
            name = "final_layernorm.weight" if name == FINAL_NORM else name
            name = re.sub(r"^mtp\.layers\.(\d+)\.final_layernorm\.", r"mtp.final_layernorms.\1.", name)
            name = re.sub(r"^(mtp\.layers\.\d+\.)(?!enorm|hnorm|eh_proj)", r"\1transformer_layer.", name)
        if not (grouped and (match := _EXPERT.fullmatch(name))):
            result[name] = tensor
        elif transformer_engine:
            result[f"{match[1]}mlp.experts.linear_fc{match[3]}.weight{match[2]}"] = tensor
        else:
            stacks.setdefault(f"{match[1]}mlp.experts.weight{match[3]}", []).append(tensor.T)
    for name in list(stacks):
        stack = torch.stack(stacks.pop(name))
        result[name] = stack.view(stack.shape[1], -1) if name.endswith("1") else stack.flatten(0, 1)
    return result


def merge_lora(state: StateDict, alpha: float, rank: int) -> StateDict:
    """One of LoRA's A and B is sharded as the weight is and the other is whole, so each rank can merge its shard."""
    state = {re.sub(r"\.(base_layer|original_module)\.", ".", name): x for name, x in state.items()}
    for name in list(state):
        if ".modules_to_save.default." in name:
            state[name.replace(".modules_to_save.default.", ".")] = state.pop(name)
    for name in list(state):
        if match := re.fullmatch(r"(.*\.)lora_([Aa])\.default\.weight", name):
            base, other = f"{match[1]}weight", f"{match[1]}lora_{'B' if match[2] == 'A' else 'b'}.default.weight"
        elif name.endswith("_lora_a"):
            base, other = name.removesuffix("_lora_a"), f"{name[:-1]}b"
        else:
            continue
        if base not in state or other not in state:
            raise SkyliftError(
                f"the checkpoint has {name} but no {other if base in state else base}. "
                "If it holds only an adapter, give it as --lora, and the checkpoint that it was trained on as --model."
            )
        a, b = state.pop(name), state.pop(other)
        weight = state[base]
        state[base] = _merge_linear(weight, a, b, alpha) if match else _merge_grouped(weight, a, b, alpha, rank)
    return state


def _merge_linear(base: LazyTensor, a: LazyTensor, b: LazyTensor, alpha: float) -> LazyTensor:
    if (b.shape[0], a.shape[1]) != base.shape or b.shape[1] != a.shape[0]:
        raise SkyliftError("the adapter does not fit the weights. Both must be of one model, in the same layout.")

    def read() -> torch.Tensor:
        return torch.addmm(base.read().float(), b.read().float(), a.read().float(), alpha=alpha / a.shape[0])

    return LazyTensor(base.shape, base.dtype, lambda: read().to(base.dtype))


def _merge_grouped(base: LazyTensor, a: LazyTensor, b: LazyTensor, alpha: float, rank: int) -> LazyTensor:
    """Whatever their stored shapes, `base` is [experts, in, out], `a` [experts, in, r] and `b` [experts, r, out]."""
    count = prod(a.shape) * prod(b.shape) // prod(base.shape) // rank**2

    def read() -> torch.Tensor:
        product = a.read().float().reshape(count, -1, rank) @ b.read().float().reshape(count, rank, -1)
        return (base.read().float() + alpha / rank * product.view(base.shape)).to(base.dtype)

    return LazyTensor(base.shape, base.dtype, read)
