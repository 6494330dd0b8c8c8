"""How a stage runs each transformer block: compiled or not, and with full or selective activation checkpointing.

The wrappers belong to the stage. The model keeps its own blocks, so the sampler, which shares them, runs them as they
are, on whatever thread.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from skylift import torch_compat
from skylift.config import MemoryConfig
from skylift.models import structure
from skylift.models.router_logits import RouterLogits
from skylift.ops.compiling import compiled
from skylift.ops.precision import compute_dtype


@dataclass
class CompileSwitch:
    """Shared by the blocks of one model. Unlike `torch.compiler.set_stance`, it affects nothing else in the process."""

    on: bool
    routers: RouterLogits
    async_tp: bool = False


class BlockWrapper(nn.Module):
    """A wrapper around a block. It forwards attribute lookups, because transformers' layer loops read some."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def __getattr__(self, name: str) -> Any:
        block = torch_compat.child_modules(self)["block"]
        return block if name == "block" else getattr(block, name)


class _Checkpointed(BlockWrapper):
    """Keeps only the module's inputs, and runs it again in the backward pass."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.block(*args, **kwargs)
        return checkpoint(self.block, *args, use_reentrant=False, **kwargs)


class StageBlock(BlockWrapper):
    """Also runs several joined micro-batches one by one, so that they share one FSDP all-gather of the block.

    Selective checkpointing covers whole feed-forward modules, which hold most of a block's activations. torch's own
    picks ops by name, which needs the very same ops in both passes, and cannot see into a compiled graph.
    """

    def __init__(self, block: nn.Module, recompute: str, compile_switch: CompileSwitch | None) -> None:
        parts = structure.feed_forward_modules(block) if recompute == "selective" else []
        for part in parts:
            block = torch_compat.with_replaced(block, part, _Checkpointed(part))
        super().__init__(block)
        self._checkpoint_whole, self._switch = recompute != "none" and not parts, compile_switch

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parts = getattr(kwargs.get("forest"), "parts", None)
        if not parts:
            return self._run(args, kwargs)
        ends = list(accumulate(part.tokens for part in parts))
        outputs = []
        for part, end in zip(parts, ends, strict=True):
            cut = partial(_slice_tokens, ends[-1], slice(end - part.tokens, end))
            outputs.append(self._run(cut(args), {name: cut(x) for name, x in kwargs.items()} | {"forest": part}))
        if isinstance(outputs[0], tuple):  # GLM-5's blocks also return the tokens that their indexer chose.
            return tuple(None if x[0] is None else torch.cat(x, dim=1) for x in zip(*outputs, strict=True))
        return torch.cat(outputs, dim=1)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The checkpoint is outside the compiled code, since one graph break within it would leave it all eager."""
        call: Any = _call
        if self._switch and self._switch.on:
            args, kwargs = structure.map_hidden_input(as_compiled_residual, args, kwargs)
            found = self._switch.routers.found
            call = partial(_call_compiled, self._switch, [found], found is not None)
        if self._checkpoint_whole and torch.is_grad_enabled():
            return checkpoint(partial(call, self.block, **kwargs), *args, use_reentrant=False)
        return call(self.block, *args, **kwargs)


def as_compiled_residual(hidden: torch.Tensor) -> torch.Tensor:
    """Under bf16 a compiled model's residual stream is bf16, as FSDP makes it. fp32 embeddings would leave it fp32."""
    return hidden.bfloat16() if compute_dtype(hidden) == torch.bfloat16 else hidden


def _call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return block(*args, **kwargs)


def _call_in_graph(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A norm with fp32 weights can make a block's output fp32. Within the graph, the cast back costs no kernel."""
    return structure.map_hidden_output(as_compiled_residual, block(*args, **kwargs))


def _call_compiled(switch: CompileSwitch, pending: list[Any], wanted: bool, /, *args: Any, **kwargs: Any) -> Any:
    """The block adds its router logits to an empty list, from which they go to the model's list in `pending`.

    A graph depends on the length of a list that it appends to, so otherwise each layer would be compiled by itself.
    A recomputation has to run the same graph, and finds `pending` empty.
    """
    with switch.routers.collecting(wanted) as own:
        output = compiled(_call_in_graph, switch.async_tp)(*args, **kwargs)
    if wanted and pending:
        pending.pop().extend(own)
    return output


def _slice_tokens(tokens: int, rows: slice, value: Any) -> Any:
    """Take `rows` from any argument that is shaped [1, tokens, ...], and leave the others as they are."""
    if isinstance(value, tuple):
        return tuple(_slice_tokens(tokens, rows, each) for each in value)
    if isinstance(value, torch.Tensor) and value.shape[1:3] == (1, tokens):  # M-RoPE: [axes, 1, tokens]
        return value[:, :, rows]
    return value[:, rows] if isinstance(value, torch.Tensor) and value.shape[:2] == (1, tokens) else value


def wrap_blocks(blocks: Any, options: MemoryConfig, compile_switch: CompileSwitch | None = None) -> list[nn.Module]:
    """The blocks, with a `StageBlock` around each that needs one."""
    count = 0 if options.recompute in ("auto", "none") else options.recompute_layers or len(blocks)
    return [
        StageBlock(block, options.recompute if index < count else "none", compile_switch)
        if index < count or options.batches_per_gather > 1 or (compile_switch and compile_switch.on)
        else block
        for index, block in enumerate(blocks)
    ]
