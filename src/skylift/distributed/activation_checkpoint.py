"""Activation checkpointing (`--memory.recompute`): full or selective, for each transformer block."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from skylift import torch_compat
from skylift.config import MemoryConfig
from skylift.ops import attention

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def _selective_policy(_: Any, op: Any, *args: Any, **__: Any) -> CheckpointPolicy:
    """Save attention, which is costly to recompute, and the matmuls whose output is no wider than their input."""
    attends = any(word in str(op) for word in attention.OP_NAMES)
    keep = attends or (op in _MATMULS and args[-1].shape[1] <= args[-1].shape[0])
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


class BlockWrapper(nn.Module):
    """A wrapper around a block. It forwards attribute lookups, because transformers' layer loops read some."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def __getattr__(self, name: str) -> Any:
        block = torch_compat.child_modules(self)["block"]
        return block if name == "block" else getattr(block, name)


class CheckpointWrapper(BlockWrapper):
    """Also runs several joined micro-batches one by one, so that they share one FSDP all-gather of the block."""

    def __init__(self, block: nn.Module, recompute: str) -> None:
        super().__init__(block)
        selective = partial(create_selective_checkpoint_contexts, _selective_policy)
        self._contexts: Any = {"full": noop_context_fn, "selective": selective}.get(recompute)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parts = getattr(kwargs.get("forest"), "parts", None)
        if not parts:
            return self._run(args, kwargs)
        ends = list(accumulate(part.tokens for part in parts))
        outputs = []
        for part, end in zip(parts, ends, strict=True):
            cut = partial(_slice_tokens, ends[-1], slice(end - part.tokens, end))
            outputs.append(self._run(cut(args), {name: cut(x) for name, x in kwargs.items()} | {"forest": part}))
        if isinstance(outputs[0], tuple):
            return torch.cat([output[0] for output in outputs], dim=1), *outputs[0][1:]
        return torch.cat(outputs, dim=1)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self._contexts and torch.is_grad_enabled()):
            return self.block(*args, **kwargs)
        return checkpoint(partial(self.block, **kwargs), *args, use_reentrant=False, context_fn=self._contexts)


def _slice_tokens(tokens: int, rows: slice, value: Any) -> Any:
    """Take `rows` from any argument that is shaped [1, tokens, ...], and leave the others as they are."""
    if isinstance(value, tuple):
        return tuple(_slice_tokens(tokens, rows, each) for each in value)
    if isinstance(value, torch.Tensor) and value.shape[1:3] == (1, tokens):  # M-RoPE: [axes, 1, tokens]
        return value[:, :, rows]
    return value[:, rows] if isinstance(value, torch.Tensor) and value.shape[:2] == (1, tokens) else value


def wrap_blocks(blocks: Any, options: MemoryConfig) -> list[nn.Module]:
    """The blocks, with a `CheckpointWrapper` around each that needs one."""
    count = 0 if options.recompute in ("auto", "none") else options.recompute_layers or len(blocks)
    return [
        CheckpointWrapper(block, options.recompute if index < count else "none")
        if index < count or options.batches_per_gather > 1
        else block
        for index, block in enumerate(blocks)
    ]
