"""The part of the model that one pipeline stage runs. Without a pipeline, that is all of it.

A stage runs transformers' own forward, on a shallow copy of the model's body that lists only the stage's blocks, so
masks and RoPE are exactly the model's. Hidden states are swapped where they enter the first block and leave the last.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from skylift import torch_compat
from skylift.data.batching.batch import Batch
from skylift.distributed.blocks import BlockWrapper
from skylift.distributed.context_parallel import ContextAttention
from skylift.distributed.mesh import Mesh
from skylift.distributed.tensor_parallel import VocabParallelEmbedding
from skylift.models import structure
from skylift.models.decoder import Decoder, concat_tokens
from skylift.models.hf_compat import unwrap_peft

RouterLoad = torch.Tensor | None  # the expert loads of the stages so far, for the load-balancing loss
SECOND_EMBEDDING = "mtp_embedding"  # the model attribute that holds the last stage's copy of the embedding, for MTP


@dataclass(frozen=True)
class PassHooks:
    """The micro-batches of one pass, and the callbacks that a stage makes for each."""

    batches: list[Batch]
    context: Callable[[Batch], Any]  # a context manager for the forward pass, such as autocast
    load_shape: tuple[int, ...] | None  # the shape of a RouterLoad, or None if none is wanted
    after_stage: Callable[[Batch, list[torch.Tensor]], RouterLoad]  # called on every stage, with its router logits
    # The loss, on the last stage, from the hidden states [tokens, hidden] of the batch and of each MTP depth.
    compute_loss: Callable[[Batch, list[torch.Tensor], RouterLoad], torch.Tensor]


class Stage(nn.Module):
    def __init__(self, decoder: Decoder, mesh: Mesh, blocks: list[nn.Module], layers: range) -> None:
        """`blocks` has all of the model's blocks, perhaps wrapped, and `layers` says which belong to this stage."""
        super().__init__()
        self._decoder, self._tp = decoder, mesh.tp
        self._attention = ContextAttention(mesh.ring, mesh.ulysses, mesh.context) if mesh.context.size > 1 else None
        self.first, self.last = layers.start == 0, layers.stop == len(blocks)
        self.blocks, original = blocks[layers.start : layers.stop], structure.block_list(decoder.model)[1]
        mtp_start = len(blocks) - decoder.mtp_layers
        if mesh.pp.size > 1 or mesh.tp.size > 1:
            self.body: Any = self._view(range(layers.start, min(layers.stop, mtp_start)))
        else:
            self.body = decoder.body if blocks == list(original) else _replaced(decoder.body, original, self.blocks)
        self.head: Any = _HeadUnit(decoder.head.layer) if self.last else None
        self.mtp_bodies = nn.ModuleList(map(self._mtp_body, blocks[mtp_start:] if self.last else ()))
        if self.mtp_bodies and self.first:
            self.embedding = self.body.get_input_embeddings()
        elif self.mtp_bodies:
            second = getattr(decoder.model, SECOND_EMBEDDING)
            self.embedding = VocabParallelEmbedding(second, self._tp) if self._tp.size > 1 else second
        self._hooks: PassHooks
        self._batches: Iterator[Batch]
        self._padded = 0
        self._received: list[torch.Tensor] = []
        self._to_send: list[torch.Tensor] = []

    def _view(self, layers: range) -> nn.Module:
        """A shallow copy of the body with only `layers`, and with stubs for the modules that other stages hold."""
        model, body = self._decoder.model, self._decoder.body
        blocks, embedding = structure.block_list(model)[1], model.get_input_embeddings()
        table = unwrap_peft(embedding).weight
        self.width, self.dtype = table.shape[1], table.dtype  # of the hidden states
        own = self.blocks[: len(layers)]
        own[0] = _Boundary(own[0], enter=self._enter)
        own[-1] = _Boundary(own[-1], leave=self._leave)
        view = _replaced(body, blocks, own)
        view.config, depth = copy.copy(body.config), len(blocks) - self._decoder.mtp_layers
        for name, value in vars(body.config).items():
            if name.endswith("_types") and isinstance(value, list) and len(value) == depth:  # such as layer_types
                setattr(view.config, name, value[layers.start : layers.stop])
        children, before = torch_compat.child_modules(view), True
        for name, child in body.named_children():
            if child is blocks:
                before = False
            elif any(True for _ in child.parameters()) and not (self.first if before else self.last):
                is_table = isinstance(unwrap_peft(child), nn.Embedding)
                children[name] = _EmbeddingStub(self.width, self.dtype) if is_table else nn.Identity()
            elif child is embedding and self._tp.size > 1:
                children[name] = VocabParallelEmbedding(child, self._tp)
        return view

    def _mtp_body(self, block: nn.Module) -> nn.Module:
        """A shallow copy of the body with just one multi-token prediction (MTP) block, which has its own final norm."""
        boundary = _Boundary(block, lambda x: self._tp.local_chunk(x, 1), lambda x: self._tp.all_gather(x, 1))
        view = _replaced(self._decoder.body, structure.block_list(self._decoder.model)[1], [boundary])
        return torch_compat.with_children(view, {"embed_tokens": None, "norm": nn.Identity()})

    def _run_mtp(self, hidden: torch.Tensor, batch: Batch) -> list[torch.Tensor]:
        """`hidden` [tokens, hidden], followed by the hidden states of each MTP depth."""
        states = [hidden]
        if not self.mtp_bodies:
            return states
        # Embed all depths in one call and join them to `hidden`: zero-bubble schedules cannot use a weight twice.
        embedded = self.embedding(torch.cat([shifted.tokens for shifted in batch.mtp]))
        states[0], *embeddings = torch.cat([hidden, embedded]).chunk(1 + len(batch.mtp))
        for body, shifted, embedded in zip(self.mtp_bodies, batch.mtp, embeddings, strict=True):
            with self._hooks.context(shifted):
                both = torch.cat([embedded, states[-1]], dim=-1)
                states.append(concat_tokens(self._forward(body, shifted, False, both)[0]))
            self._hooks.after_stage(shifted, [])
        return states

    def _forward(self, body: nn.Module, batch: Batch, with_routers: bool, embeddings: Any = None) -> Any:
        return self._decoder.forward(body, batch, with_routers, self._attention, self._tp.local_chunk, embeddings)

    def _enter(self, embedded: torch.Tensor) -> torch.Tensor:
        self._embedded = embedded.detach()
        return (self._tp.local_chunk(embedded, 1) if self.first else self._received.pop(0)[None]).to(self.dtype)

    def _leave(self, hidden: torch.Tensor) -> torch.Tensor:
        embedded, self._embedded = self._embedded, hidden.new_empty(0)
        if self.last:
            return self._tp.all_gather(hidden, 1)
        self._to_send.append(hidden)
        return embedded  # a placeholder of the shape that the rest of the body expects

    def begin(self, hooks: PassHooks, padded: int = 0) -> None:
        """Start a pass: `forward` now takes its micro-batches in order, and pads what it sends to `padded` tokens."""
        self._hooks, self._batches, self._padded = hooks, iter(hooks.batches), padded

    def forward(self, incoming: torch.Tensor | None = None, load: RouterLoad = None) -> Any:
        """Return the next micro-batch's loss or, before the last stage, its hidden states [padded, hidden]."""
        hooks, batch = self._hooks, next(self._batches)
        if not self.first:
            assert incoming is not None
            runs: Any = batch.forest.segments if self._decoder.no_packing_reason else [batch.tokens]
            lengths = [len(run) // self._tp.size for run in runs]
            self._received = list(incoming[: sum(lengths)].split(lengths))
            batch = replace(batch, media_embeds=None)
        with hooks.context(batch):
            states, routers = self._forward(self.body, batch, bool(hooks.load_shape))
        own = hooks.after_stage(batch, routers)
        load = own if load is None or own is None else load + own
        if self.last:
            return hooks.compute_loss(batch, self._run_mtp(self.head(concat_tokens(states)), batch), load)
        hidden, self._to_send = concat_tokens(self._to_send).to(self.dtype), []
        hidden = torch.cat([hidden, hidden.new_zeros(self._padded - len(hidden), self.width)])
        return hidden if load is None else (hidden, load)


def _replaced(module: Any, blocks: nn.Module, others: list[nn.Module]) -> Any:
    """A shallow copy of `module` with `others` in place of its `blocks`."""
    return torch_compat.with_replaced(module, blocks, nn.ModuleList(others))


class _Boundary(BlockWrapper):
    """A block with a function applied to the hidden states that enter it, or to those that leave it."""

    def __init__(self, block: nn.Module, enter: Any = None, leave: Any = None) -> None:
        super().__init__(block)
        self._functions = enter, leave

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        enter, leave = self._functions
        args, kwargs = structure.map_hidden_input(enter, args, kwargs) if enter else (args, kwargs)
        output = self.block(*args, **kwargs)
        return structure.map_hidden_output(leave, output) if leave else output


class _HeadUnit(nn.Module):
    """Holds the head, which the loss runs in chunks. Hidden states pass through it, so FSDP can gather it by itself."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.clone() if isinstance(self, FSDPModule) else hidden  # FSDP's hooks cannot go on a view.


class _EmbeddingStub(nn.Module):
    """A stub for an embedding that another stage holds. It returns NaN, so that any real use of it is noticed."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._width, self._dtype = width, dtype

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.new_full((), torch.nan, dtype=self._dtype).expand(*ids.shape, self._width)
