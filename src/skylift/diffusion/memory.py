"""Activation checkpointing for a denoiser, and choosing it and the token budget from the free memory."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from skylift.config import Config, MemoryConfig
from skylift.diffusion.denoiser import Denoiser, Root
from skylift.distributed.layout import CONTEXT, FSDP, Layout
from skylift.engine.memory import HEADROOM

# How many times as many tokens fit with each kind of recomputation. They are estimates.
_GAIN = {"none": 1.0, "selective": 1.2, "full": 5.0}
_UNET_POOLING = 4  # Most of a UNet's weights see the picture at half the side of its patches.


class _Recomputed(nn.Module):
    """Stands for a module, whose layers keep their names in it, and runs it again in the backward pass."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._run = module.forward
        for name, child in module.named_children():
            self.add_module(name, child)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._run(*args, **kwargs)
        return checkpoint(self._run, *args, use_reentrant=False, **kwargs)


def recompute(root: Root, options: MemoryConfig) -> None:
    """As for a language model, selective checkpointing covers the feed-forward modules, or a block that has none."""
    whole: set[nn.Module] = set()
    for block in root.blocks[: options.recompute_layers] if options.recompute != "none" else ():
        places = [(parent, name, x) for parent in block.modules() for name, x in parent.named_children()]
        places = [x for x in places if options.recompute == "selective" and type(x[2]).__name__.endswith("FeedForward")]
        for parent, name, module in places:
            parent.register_module(name, _Recomputed(module))
        whole.update(() if places else block.modules())  # A UNet asks for the parts of its blocks one by one.

    def run(module: nn.Module, *args: Any) -> Any:
        return checkpoint(module, *args, use_reentrant=False) if module in whole else module(*args)

    if whole:
        root.model.enable_gradient_checkpointing(run)


def weights_per_token(denoiser: Denoiser) -> float:
    """How many weights a token passes through."""
    model = next(iter(denoiser.roots.values())).model
    count = sum(x.numel() * (2 if name.endswith(".codes") else 1) for name, x in model.named_parameters())
    return count / (_UNET_POOLING if "block_out_channels" in model.config else 1)


def choose(config: Config, denoiser: Denoiser, layout: Layout, largest: int, free: int, enough: int) -> dict[str, Any]:
    """The least recomputation with which `largest` tokens fit into `free` bytes, and a budget of about `enough`.

    A token keeps about three floats for each column of weights that it passes through.
    """
    sizes = next(iter(denoiser.roots.values())).model.config
    width = max(sizes.get("block_out_channels") or [sizes.num_attention_heads * sizes.attention_head_dim])
    trained = 8 + 8 * (not config.memory.offload_optimizer) + 4 * bool(config.diffusion.ema)
    frozen = denoiser.options.dtype.itemsize
    each = (
        (x, trained if x.requires_grad else frozen if x.is_floating_point() else 1) for x in denoiser.model.parameters()
    )
    fixed, ranks = sum(x.numel() * size for x, size in each) // layout.size(FSDP), layout.size(CONTEXT)
    tokens = ranks * max(0, free - fixed) * HEADROOM / (12 * weights_per_token(denoiser) / width)
    kind: str = config.memory.recompute
    if kind == "auto":
        fitting = (name for name, gain in _GAIN.items() if tokens * gain >= largest)
        kind = "full" if config.memory.recompute_layers else next(fitting, "full")
    gain = 1.0 if config.memory.recompute_layers else _GAIN[kind]
    return {
        "micro_tokens": config.micro_tokens or int(min(tokens * gain, ranks * enough)) + 1,
        "memory.recompute": kind,
    }
