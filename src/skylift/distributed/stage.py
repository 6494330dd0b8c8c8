"""The part of the model that one pipeline stage runs. Without a pipeline, that is all of it.

A stage runs the family's own forward, on a shallow copy of the body that lists only the stage's blocks. So masks and
RoPE come out as the family makes them. What enters the first block and leaves the last is swapped at those two points.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from skylift.data.batching.batch import Batch
from skylift.distributed.activation_checkpoint import Wrapped
from skylift.distributed.context_parallel import ContextAttention
from skylift.distributed.mesh import Mesh
from skylift.distributed.tensor_parallel import VocabularyPart
from skylift.models import hf_compat
from skylift.models.decoder import Decoder, joined
from skylift.models.lora import unwrapped

RouterLoad = torch.Tensor | None  # what the routers of the stages so far have chosen, for the balancing loss
SECOND_EMBEDDING = "mtp_embedding"  # the model's attribute for the one that the last of several stages has


@dataclass(frozen=True)
class PassHooks:
    """What is to be done with each micro-batch."""

    batches: list[Batch]
    context: Callable[[Batch], Any]  # around its forward pass, such as autocast
    load_shape: tuple[int, ...] | None  # None if no Load is wanted
    tally: Callable[[Batch, list[torch.Tensor]], RouterLoad]  # after every stage, with its routers' logits
    # After the last, with the hidden states for the batch and for each of its `ahead`: the loss.
    finish: Callable[[Batch, list[torch.Tensor], RouterLoad], torch.Tensor]


class Stage(nn.Module):
    def __init__(self, decoder: Decoder, mesh: Mesh, blocks: list[nn.Module], layers: range) -> None:
        """`blocks` stand for all of the model's, and `layers` says which of them are this stage's."""
        super().__init__()
        self._decoder, self._tp = decoder, mesh.tp
        self._attention = ContextAttention(mesh.ring, mesh.ulysses) if mesh.context.size > 1 else None
        self.first, self.last = layers.start == 0, layers.stop == len(blocks)
        self.blocks, theirs = blocks[layers.start : layers.stop], hf_compat.block_list(decoder.model)[1]
        if mesh.pp.size > 1 or mesh.tp.size > 1:
            self.body: Any = self._view(range(layers.start, min(layers.stop, len(blocks) - decoder.mtp_layers)))
        else:
            self.body = decoder.body if blocks == list(theirs) else _replaced(decoder.body, theirs, self.blocks)
        self.head = decoder.head.layer if self.last else None
        self.predictors = nn.ModuleList(
            map(self._predictor, blocks[len(blocks) - decoder.mtp_layers :] if self.last else ())
        )
        if self.predictors and self.first:
            self.embedding = self.body.get_input_embeddings()
        elif self.predictors:
            second = getattr(decoder.model, SECOND_EMBEDDING)
            self.embedding = VocabularyPart(second, self._tp) if self._tp.size > 1 else second
        self._task: PassHooks
        self._batches: Iterator[Batch]
        self._wire = 0
        self._arriving: list[torch.Tensor] = []
        self._leaving: list[torch.Tensor] = []

    def _view(self, layers: range) -> nn.Module:
        model, body = self._decoder.model, self._decoder.body
        blocks, embedding = hf_compat.block_list(model)[1], model.get_input_embeddings()
        table = unwrapped(embedding).weight
        self.width, self.dtype = table.shape[1], table.dtype  # of the hidden states
        own = self.blocks[: len(layers)]
        own[0] = _Edge(own[0], enter=self._enter)
        own[-1] = _Edge(own[-1], leave=self._leave)
        view = _replaced(body, blocks, own)
        view.config = copy.copy(body.config)
        for name, value in vars(body.config).items():
            if (
                isinstance(value, list)
                and len(value) == len(blocks) - self._decoder.mtp_layers
                and name.endswith("_types")
            ):
                setattr(view.config, name, value[layers.start : layers.stop])
        before = True
        for name, child in body.named_children():
            if child is blocks:
                before = False
            elif any(True for _ in child.parameters()) and not (self.first if before else self.last):
                is_table = isinstance(unwrapped(child), nn.Embedding)
                view._modules[name] = _Blank(self.width, self.dtype) if is_table else nn.Identity()
            elif child is embedding and self._tp.size > 1:
                view._modules[name] = VocabularyPart(child, self._tp)
        return view

    def _predictor(self, block: nn.Module) -> nn.Module:
        """The body with nothing in it but one layer of multi-token prediction, which has a final norm of its own."""
        edge = _Edge(block, lambda x: self._tp.own(x, 1), lambda x: self._tp.gather(x, 1))
        view = _replaced(self._decoder.body, hf_compat.block_list(self._decoder.model)[1], [edge])
        view._modules |= {"embed_tokens": None, "norm": nn.Identity()}
        return view

    def _predict(self, hidden: torch.Tensor, batch: Batch) -> list[torch.Tensor]:
        states = [hidden]
        if not self.predictors:
            return states
        # All join the hidden states at one point: a pipeline that splits the backward pass cannot take a weight twice.
        embedded = self.embedding(torch.cat([later.tokens for later in batch.mtp]))
        states[0], *embeddings = torch.cat([hidden, embedded]).chunk(1 + len(batch.mtp))
        for body, later, embedded in zip(self.predictors, batch.mtp, embeddings, strict=True):
            with self._task.context(later):
                both = torch.cat([embedded, states[-1]], dim=-1)
                states.append(joined(self._decoder.forward(body, later, False, self._attention, self._tp.own, both)[0]))
            self._task.tally(later, [])
        return states

    def _enter(self, embedded: torch.Tensor) -> torch.Tensor:
        self._embedded = embedded.detach()
        return (self._tp.own(embedded, 1) if self.first else self._arriving.pop(0)[None]).to(self.dtype)

    def _leave(self, hidden: torch.Tensor) -> torch.Tensor:
        embedded, self._embedded = self._embedded, hidden.new_empty(0)
        if self.last:
            return self._tp.gather(hidden, 1)
        self._leaving.append(hidden)
        return embedded  # of the shape that the rest of the body expects

    def begin(self, task: PassHooks, wire: int = 0) -> None:
        """`forward` will now take the task's micro-batches in order. Between stages each is padded to `wire` rows."""
        self._task, self._batches, self._wire = task, iter(task.batches), wire

    def forward(self, incoming: torch.Tensor | None = None, load: RouterLoad = None) -> Any:
        """The micro-batch's loss or, before the last stage, what the next one takes."""
        task, batch = self._task, next(self._batches)
        if not self.first:
            assert incoming is not None
            lengths = (
                [len(x) for x in batch.forest.segments] if self._decoder.no_packing_reason else [len(batch.tokens)]
            )
            lengths = [length // self._tp.size for length in lengths]
            self._arriving = list(incoming[: sum(lengths)].split(lengths))
            batch = replace(batch, shown=None)
        with task.context(batch):
            wanted = bool(task.load_shape)
            states, routers = self._decoder.forward(self.body, batch, wanted, self._attention, self._tp.own)
        own = task.tally(batch, routers)
        load = own if load is None or own is None else load + own
        if self.last:
            return task.finish(batch, self._predict(joined(states), batch), load)
        hidden, self._leaving = joined(self._leaving).to(self.dtype), []
        hidden = torch.cat([hidden, hidden.new_zeros(self._wire - len(hidden), self.width)])
        return hidden if load is None else (hidden, load)


def _replaced(module: Any, blocks: nn.Module, others: list[nn.Module]) -> Any:
    """`module` with `others` in place of its `blocks`. Only the modules on the way to those are copied, shallowly."""
    if module is blocks:
        return nn.ModuleList(others)
    if module is None or not any(inner is blocks for inner in module.modules()):
        return module
    view = copy.copy(module)
    view._modules = {name: _replaced(child, blocks, others) for name, child in module._modules.items()}
    return view


class _Edge(Wrapped):
    """A block, with a change to the hidden states that enter or leave it."""

    def __init__(self, block: nn.Module, enter: Any = None, leave: Any = None) -> None:
        super().__init__(block)
        self._changes = enter, leave

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        enter, leave = self._changes
        args, kwargs = hf_compat.with_hidden(enter, args, kwargs) if enter else (args, kwargs)
        output = self.block(*args, **kwargs)
        return hf_compat.with_result(leave, output) if leave else output


class _Blank(nn.Module):
    """An embedding that another stage holds. It gives NaN, so that a family that uses it after all cannot pass."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._width, self._dtype = width, dtype

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.new_full((), torch.nan, dtype=self._dtype).expand(*ids.shape, self._width)
