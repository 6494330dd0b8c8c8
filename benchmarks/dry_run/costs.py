"""The bytes that an ATen op moves and the FLOPs that it does. Each tensor is read or written once."""

import math

import torch
from torch.nn.attention import current_flash_attention_impl
from torch.utils._pytree import tree_leaves

from dry_run import values
from dry_run.timeline import Launch

_NO_KERNEL = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "empty_permuted"}
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "normal_", "uniform_", "exponential_"}
_GATHERS = {"index", "index_select", "embedding", "gather", "take"}
_SCATTERS = {"index_put_", "index_copy_", "index_add_", "index_fill_", "scatter_", "scatter_add_", "scatter_reduce_"}
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm", "_scaled_mm", "_scaled_mm_v2"}
_UNITS = {1: "fp8", 2: "bf16", 4: "fp32"}


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def size_of(tree):
    """The bytes of the device tensors. A broadcast dimension counts once."""
    return sum(
        x.itemsize * math.prod(size if step else min(size, 1) for size, step in zip(x.shape, x.stride(), strict=True))
        for x in tensors_in(tree)
        if x.is_cuda
    )


def launch_of(op, arguments, result):
    """`arguments` are by name. None if the op starts no kernel."""
    name, schema = op.overloadpacket.__name__, op._schema
    if name in _NO_KERNEL:
        return None
    mutated = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    unread = {x.name for x in schema.arguments if x.is_out} | ({"self"} if name in _OVERWRITES else set())
    if name.endswith("_like") or name.startswith("new_"):
        unread.add("self")
    if name.startswith("_fused_adam"):  # It writes the gradients only to unscale them.
        mutated = [x for x in mutated if x != "grads" or arguments.get("grad_scale") is not None]
    read = size_of([value for key, value in arguments.items() if key not in unread])
    written = size_of([arguments[key] for key in mutated] if mutated else result)
    if name in _GATHERS:
        read = min(read, written)
    elif name in _SCATTERS:
        read = written = read - written
    if name in _MATMULS:
        left, right = (arguments[key] for key in _factors(arguments))
        rows = left.numel() if name != "_grouped_mm" or right.ndim == 3 or left.ndim == 2 else left[0].numel()
        return Launch(name, read + written, 2 * rows * right.shape[-1], _UNITS[left.itemsize])
    if "attention" in name and "query" in arguments:
        fast = "cudnn" in name or current_flash_attention_impl()
        return Launch(name, read + written, _attention_flops(name, arguments), "cudnn" if fast else "flash-2")
    return Launch(name, read + written) if read + written else None


def _factors(arguments):
    return ("batch1", "batch2") if "batch1" in arguments else ("mat1" if "mat1" in arguments else "self", "mat2")


def attended_pairs(queries, keys, causal, window=None):
    """How many scores are not masked, with the causal mask aligned at the bottom right."""
    if not causal and not window:
        return queries * keys
    first, widest = max(keys - queries, 0), min(window or keys, keys)
    growing = max(widest - first, 0)
    return growing * (first + 1 + widest) // 2 + (keys - first - growing) * widest


def _attention_flops(name, arguments):
    query, key, left = arguments["query"], arguments["key"], arguments.get("window_size_left")
    causal = arguments.get("is_causal") or arguments.get("window_size_right") == 0
    window = left + 1 if left is not None and left >= 0 else None
    if query.ndim == 3:  # [tokens, heads, size], of packed sequences
        heads = query.shape[1]
        queries, keys = (values.known(arguments[x]).diff().tolist() for x in ("cum_seq_q", "cum_seq_k"))
    else:
        tokens_at = 1 if name.startswith("_flash") else 2
        heads, queries, keys = len(query) * query.shape[3 - tokens_at], [query.shape[tokens_at]], [key.shape[tokens_at]]
    pairs = sum(attended_pairs(*lengths, causal, window) for lengths in zip(queries, keys, strict=True))
    return (10 if "backward" in name else 4) * pairs * heads * query.shape[-1]  # five matmuls, or two
