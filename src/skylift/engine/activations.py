"""What a model's activations take, from a forward and backward pass on fake tensors, which have no memory.

The pass runs the family's own code with Skylift's attention, experts, adapters and activation checkpointing. Only one
block of each kind runs, on a few hundred tokens, and the result is scaled to all the blocks and to any length.
"""

import copy
import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from skylift.config import MemoryConfig
from skylift.data.batching.batch import build_batch
from skylift.data.batching.tree import build_tree
from skylift.data.media.processor import MediaBatch
from skylift.distributed.blocks import BlockWrapper, as_compiled_residual, wrap_blocks
from skylift.engine.allocations import Tape
from skylift.models import attention_interface, lora, replacements, structure
from skylift.models.decoder import Decoder
from skylift.models.media_encoders import MediaEncoders, tower_blocks
from skylift.models.options import ModelOptions
from skylift.models.support import ModelCapabilities
from skylift.ops.precision import autocast_to
from skylift.torch_compat import fake_tensor_maker
from skylift.types import Sequence

TOKENS = 509  # A prime, so no weight's size is a multiple of it; and nearly a multiple of any recurrent layer's chunk.
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Activations:
    """Each size is three numbers of bytes: a constant, those for each token, and those for each token and key."""

    kept: np.ndarray  # [3] from the forward pass until the backward pass
    working: np.ndarray  # [moments, 3] what is in memory beyond that, at each moment of a pass

    def bytes(self, tokens: float, length: int, weight_share: float = 1.0) -> tuple[float, float]:
        """(kept, the most that is working) for `tokens` in sequences of `length`, with a share of each weight."""
        scale = np.array([weight_share, tokens, tokens * length])
        return float(self.kept @ scale), float((self.working @ scale).max())


@dataclass(frozen=True)
class Pass:
    """How the model runs."""

    model: ModelOptions = field(compare=False)
    recompute: str
    weights: torch.dtype  # as the blocks see them
    compiled: bool = False
    packed: bool = True
    mlp_chunk: int = 0  # out of TOKENS


def trace_language(meta_model: Any, how: Pass) -> Activations:
    """It raises whatever the family's code does if that needs a tensor's values."""
    return _on_own_thread(partial(_trace_language, meta_model, how))


def trace_towers(meta_model: Any, how: Pass, chunk: MediaBatch) -> Activations:
    """For each token of `chunk`. Its pixels and masks are real, so the family's code may look at them."""
    return _on_own_thread(partial(_trace_towers, meta_model, how, chunk))


def _on_own_thread(trace: Callable[[], Activations]) -> Activations:
    """A new thread is free of the caller's autocast and no_grad. torch would log a traceback for an op that fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
            return thread.submit(trace).result()
    finally:
        logging.disable(level)


def _trace_language(meta_model: Any, how: Pass) -> Activations:
    text, blocks = meta_model.config.get_text_config(), structure.block_list(meta_model)[1]
    # The layers of multi-token prediction come last, and are counted as more of the last kind.
    labels = getattr(text, "layer_types", None) or [None] * len(blocks)
    kinds = [(label, _shapes(x)) for label, x in zip(labels, blocks[: text.num_hidden_layers], strict=False)]
    model = _reduced(meta_model, [(blocks, kinds + kinds[-1:] * (len(blocks) - len(kinds)))], how)
    replacements.use_grouped_experts(model, _CPU, how.model.dtype, quiet=True)
    fused_for = torch.device("meta") if how.compiled else _CPU  # The compiler gets the model's own modules.
    replacements.use_fast_modules(model, fused_for, how.model.dtype, how.packed, how.mlp_chunk)
    model.get_input_embeddings().requires_grad_(False)  # Its gradient is made once the activations are gone.
    sequence = Sequence(np.zeros(TOKENS, np.int32), np.zeros(TOKENS, bool))
    batch = build_batch([sequence], build_tree([sequence.keys], None))

    def forward() -> torch.Tensor:
        if not how.packed:
            attention_interface.use_stock_attention(model)
            return structure.body(model)(input_ids=batch.tokens[None], use_cache=False)[0]
        decoder = Decoder(model, ModelCapabilities(random_in_train_mode=not how.model.any_dropout), how.model.is_reward)
        return decoder.forward(decoder.body, batch, False, None, lambda x: x)[0][0]

    return _measure(model, [structure.block_list(model)[1]], forward, how, TOKENS)


def _trace_towers(meta_model: Any, how: Pass, chunk: MediaBatch) -> Activations:
    lists = [*tower_blocks(meta_model), structure.block_list(meta_model)[1]]
    model = _reduced(meta_model, [(blocks, list(map(_shapes, blocks))) for blocks in lists], how)

    def forward() -> torch.Tensor:
        return MediaEncoders(model).language_inputs(chunk.inputs)["inputs_embeds"]

    whole = _measure(model, tower_blocks(model), forward, how, None)
    scale = np.array([1, 1 / chunk.tokens, 0])
    return Activations(whole.kept * scale, whole.working * scale)


def _shapes(block: nn.Module) -> tuple[Any, ...]:
    return type(block), *((name, x.shape, x.requires_grad) for name, x in block.named_parameters())


class _Repeat(nn.Module):
    """Stands for a block of the same kind as the one at `first` in its list. It passes the hidden states through."""

    def __init__(self, first: int, original: nn.Module) -> None:
        super().__init__()
        self.first, self.outputs = first, [None]
        vars(self).update({k: x for k, x in vars(original).items() if isinstance(x, str | int) and k[0] != "_"})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        return hidden if self.outputs[0] is None else (hidden, *self.outputs[0])


class _Owned(BlockWrapper):
    """Marks what a block allocates, its input included, as belonging to `owner`."""

    def __init__(self, block: nn.Module, tape: Tape, owner: int, learns: bool, compiled: bool) -> None:
        """With `learns`, its input needs a gradient, as that of every block but the first does."""
        super().__init__(block)
        self._tape, self._owner, self._learns, self._compiled = tape, owner, learns, compiled
        self.outputs: list[Any] = [None]  # what the block returns beside its hidden states

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tape = self._tape

        def enter(hidden: torch.Tensor) -> torch.Tensor:
            hidden = as_compiled_residual(hidden) if self._compiled else hidden
            needs_leaf = self._learns and not hidden.requires_grad
            return tape.pin(hidden.detach().requires_grad_() if needs_leaf else hidden)

        tape.owner = self._owner
        args, kwargs = structure.map_hidden_input(enter, args, kwargs)
        output = self.block(*args, **kwargs)
        tape.owner, self.outputs[0] = -1, output[1:] if isinstance(output, tuple) else None
        return structure.map_hidden_output(tape.pin, output)


def _reduced(meta_model: Any, lists: list[tuple[nn.ModuleList, list[Any]]], how: Pass) -> Any:
    """A copy with its adapter, and only the first block of each kind. `lists` has (blocks, their kinds)."""
    repeats: dict[int, Any] = {}
    for blocks, kinds in lists:
        firsts = [kinds.index(kind) for kind in kinds]
        repeats |= {id(x): _Repeat(firsts[index], x) for index, x in enumerate(blocks) if firsts[index] != index}
    model, options = copy.deepcopy(meta_model, repeats), how.model
    if options.lora.rank:
        lora.add(model, options.lora, "", options.is_reward, 0, options.freeze)
    return model.train(options.any_dropout)  # A run sets the rates of dropout to zero, unless it is asked for.


def _measure(
    model: Any, lists: list[Any], forward: Callable[[], torch.Tensor], how: Pass, tokens: int | None
) -> Activations:
    _make_fake(model, how)
    options = MemoryConfig(recompute=how.recompute)  # type: ignore[arg-type]
    tape, counts = Tape(tokens, {x.numel() for x in model.parameters()}), list[int]()
    for blocks in lists:
        repeats = Counter(x.first for x in blocks if isinstance(x, _Repeat))
        for index, block in enumerate(blocks):
            if isinstance(block, _Repeat):
                block.outputs = blocks[block.first].outputs
            else:
                learns = bool(tokens) or any(x.requires_grad for x in block.parameters())
                (wrapped,) = wrap_blocks([block], options)
                blocks[index] = _Owned(wrapped, tape, len(counts), learns, how.compiled and bool(tokens))
                counts.append(1 + repeats[index])
    with tape:
        with autocast_to(_CPU, how.model.dtype, cached=not how.compiled):
            output = forward()
        turn, tape.owner = tape.time + 1, len(counts)
        if output.requires_grad:
            output.backward(torch.empty_like(output))
    alive = tape.bytes_alive(len(counts) + 1, how.compiled)
    kept = alive[:, min(turn, tape.time)]
    scale = np.array([1, tokens or 1, (tokens or 1) ** 2])
    return Activations(np.array([*counts, 0, 1]) @ kept / scale, (alive.sum(axis=0) - kept.sum(axis=0)) / scale)


def _make_fake(model: Any, how: Pass) -> None:
    fake, made = fake_tensor_maker(), {}
    for module in model.modules():
        for name, x in list(module.named_parameters(recurse=False)):
            if x not in made:
                dtype = x.dtype if not x.is_floating_point() else how.weights
                made[x] = nn.Parameter(fake(x.detach().to(dtype)), x.requires_grad)
                if x.requires_grad:  # A new gradient is added to the step's, and freed.
                    made[x].register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
            setattr(module, name, made[x])
        for name, x in list(module.named_buffers(recurse=False)):
            setattr(module, name, fake(x) if x.is_meta else x)
