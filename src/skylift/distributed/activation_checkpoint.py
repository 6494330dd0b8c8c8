"""A block in its place in a stage: with its activations kept or computed again, on one micro-batch or on several."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from skylift.config import MemoryConfig
from skylift.ops import attention

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def _worth_keeping(_: Any, op: Any, *args: Any, **__: Any) -> CheckpointPolicy:
    """Attention, whose cost grows with the length, and the matmuls whose result is no wider than their input."""
    attends = any(word in str(op) for word in attention.OP_NAMES)
    keep = attends or (op in _MATMULS and args[-1].shape[1] <= args[-1].shape[0])
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


class Wrapped(nn.Module):
    """Stands for a block in a family's own loop, which may ask it for the block's attributes."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def __getattr__(self, name: str) -> Any:
        block = self._modules["block"]
        return block if name == "block" else getattr(block, name)


class CheckpointWrapper(Wrapped):
    def __init__(self, block: nn.Module, recompute: str) -> None:
        super().__init__(block)
        selective = partial(create_selective_checkpoint_contexts, _worth_keeping)
        self._contexts: Any = {"full": noop_context_fn, "selective": selective}.get(recompute)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parts = getattr(kwargs.get("forest"), "parts", None)
        if not parts:
            return self._run(args, kwargs)
        # FSDP has gathered the block once, around this call.
        ends = list(accumulate(part.tokens for part in parts))
        outputs = []
        for part, end in zip(parts, ends, strict=True):
            own = partial(_rows, ends[-1], slice(end - part.tokens, end))
            outputs.append(self._run(own(args), {name: own(x) for name, x in kwargs.items()} | {"forest": part}))
        if isinstance(outputs[0], tuple):
            return torch.cat([output[0] for output in outputs], dim=1), *outputs[0][1:]
        return torch.cat(outputs, dim=1)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self._contexts and torch.is_grad_enabled()):
            return self.block(*args, **kwargs)
        return checkpoint(partial(self.block, **kwargs), *args, use_reentrant=False, context_fn=self._contexts)


def _rows(tokens: int, rows: slice, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_rows(tokens, rows, each) for each in value)
    if isinstance(value, torch.Tensor) and value.shape[1:3] == (1, tokens):  # positions on several axes
        return value[:, :, rows]
    return value[:, rows] if isinstance(value, torch.Tensor) and value.shape[:2] == (1, tokens) else value


def wrap_blocks(blocks: Any, options: MemoryConfig) -> list[nn.Module]:
    """The blocks, each in a slot if it needs one."""
    count = 0 if options.recompute in ("auto", "none") else options.recompute_layers or len(blocks)
    return [
        CheckpointWrapper(block, options.recompute if index < count else "none")
        if index < count or options.batches_per_gather > 1
        else block
        for index, block in enumerate(blocks)
    ]
