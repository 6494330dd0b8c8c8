"""The loss that trains a sparse indexer (DeepSeek-V3.2, arXiv:2512.02556, its sparse stage).

For each token it is KL(p || softmax(I)) over the tokens selected for it, where p is the attention averaged over heads
and I is the indexer's score. The indexer's inputs are detached, so the loss trains only the indexer.

The gradient is computed with the loss, in chunks of rows, and is injected into the backward pass at the attention's
keys. So no scores are saved, and nothing has to pass between pipeline stages. The queries and the output would not do:
they lie between the two uses of `kv_b_proj`, and a zero-bubble schedule frees what is saved there when it computes that
weight's gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from skylift.distributed.collectives import Axis
from skylift.models.decoder import Decoder
from skylift.ops import sparse_attention
from skylift.ops.sparse_attention import Index, SparseParams


class _InjectGradients(torch.autograd.Function):
    """The identity on `keys`. Its backward pass gives `factors` the precomputed `grads`."""

    @staticmethod
    def forward(ctx: Any, keys: Tensor, grads: list[Tensor], *factors: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return keys.view_as(keys)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, *ctx.saved_tensors


class IndexerLoss:
    def __init__(self, decoder: Decoder, weight: float, tp: Axis) -> None:
        self._decoder, self._weight, self._tp = decoder, weight, tp
        self._grad_scale = 0.0  # The weight of one token's loss in the total.
        self._losses: list[Tensor] = []
        self._counting = False

    @contextmanager
    def train_step(self, tokens: int, loss_scale: float, metrics: dict[str, Tensor]) -> Iterator[None]:
        """Train the indexer for a step of `tokens`, and add this rank's part of its loss to `metrics`."""
        norm = 1 / (max(tokens, 1) * self._tp.size)
        self._grad_scale, self._losses, self._decoder.indexer_loss = self._weight * loss_scale * norm, [], self
        try:
            yield
        finally:
            self._decoder.indexer_loss = None
        if self._losses:
            metrics["indexer_loss"] = torch.stack(self._losses).sum() * norm

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Count the losses of one forward pass. Those of a recomputation by activation checkpointing do not count."""
        self._counting = True
        try:
            yield
        finally:
            self._counting = False

    def __call__(
        self, counts: Tensor, query: Tensor, keys: Tensor, index: Index, chosen: Tensor, params: SparseParams
    ) -> Tensor:
        """`counts` [tokens] says how many sequences have each token. The rest are as in `sparse_attention.attend`."""
        with torch.no_grad():
            loss, grads = self._divergence(
                counts, query, keys, Index(*(x.float() for x in index)), chosen, params.scale
            )
            grads = [(grad * self._grad_scale).to(x.dtype) for grad, x in zip(grads, index, strict=True)]
        if self._counting:
            self._losses.append(loss)
        return _InjectGradients.apply(keys, grads, *index)

    def _divergence(
        self, counts: Tensor, query: Tensor, keys: Tensor, index: Index, chosen: Tensor, scale: float
    ) -> tuple[Tensor, list[Tensor]]:
        """The KL divergence summed over the tokens, and its gradients for `index`."""
        total, grads = index.key.new_zeros(()), Index(*map(torch.zeros_like, index))
        for rows in sparse_attention.chunks(len(query), chosen.shape[1] * keys.shape[1], query.device):
            own, count = chosen[rows], counts[rows, None]
            weights = sparse_attention.probabilities(query[rows], sparse_attention.gather(keys, own), own, scale)
            target = self._tp.all_reduce(weights.sum(dim=1)) / self._decoder.config.num_attention_heads
            index_keys = sparse_attention.gather(index.key, own)
            matches = (index.query[rows] @ index_keys.mT).relu_()  # [rows, index heads, top k]
            logprobs = (index.weight[rows, None] @ matches)[:, 0].masked_fill(own < 0, -torch.inf).log_softmax(dim=-1)
            total += (count * (torch.xlogy(target, target) - target * logprobs.masked_fill(own < 0, 0.0))).sum()
            score_grad = count * (logprobs.exp() - target)
            grads.weight[rows] = (matches @ score_grad[..., None])[..., 0]
            match_grad = score_grad[:, None] * index.weight[rows, :, None] * (matches > 0)
            grads.query[rows] = match_grad @ index_keys
            grads.key.index_add_(
                0, own.clamp(min=0).flatten().long(), (match_grad.mT @ index.query[rows]).flatten(0, 1)
            )
        return total, list(grads)
