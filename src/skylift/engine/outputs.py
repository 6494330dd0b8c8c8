"""What a loss sees of a micro-batch. It is the same under every layout: each rank that shares it gets all values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from skylift.data.batching.batch import Batch, TokenSelection
from skylift.devices import Device
from skylift.distributed.mesh import Mesh
from skylift.errors import SkyliftError
from skylift.ops import head as head_ops
from skylift.ops.head_reference import Head, vocab_shard_stats
from skylift.ops.head_sum import common_vocabulary, summed_over_logits
from skylift.ops.precision import no_autocast
from skylift.region import even_spans
from skylift.types import Sequence


class ModelOutput:
    """The model's results on one micro-batch, each computed when it is first asked for.

    Per-token values are flat fp32 tensors with one entry for each supervised token, in the order of `sequences`. A
    sample's sequences are neighbours, with the chosen answer of a pair first, unless `keep_together` was turned off.
    """

    def __init__(
        self,
        batch: Batch,
        hidden: torch.Tensor,  # [this rank's tokens, hidden size]
        head: Head,
        device: Device,
        mesh: Mesh,
        teacher: tuple[Head, torch.Tensor] | None = None,  # its unsharded head, and what that takes for each target
    ) -> None:
        self._batch, self._hidden, self._head, self._teacher = batch, hidden, head, teacher
        self._device, self._mesh = device, mesh
        self._lengths = [sequence.num_supervised for sequence in batch.sequences]

    @property
    def sequences(self) -> list[Sequence]:
        """The sequences in this micro-batch."""
        return self._batch.sequences

    @cached_property
    def logprobs(self) -> torch.Tensor:
        """[tokens] the log-probability of each supervised token."""
        return self._per_token(self._local_logprobs())

    @cached_property
    def entropy(self) -> torch.Tensor:
        """[tokens] the entropy of the distribution that predicts each. Ask for it first to get `logprobs` for free."""
        logprobs, entropy = map(self._per_token, self._from_vocabulary_shards(with_entropy=True))
        vars(self).setdefault("logprobs", logprobs)
        return entropy

    @cached_property
    def scores(self) -> torch.Tensor:
        """[tokens] the output of a score head at each supervised position."""
        if self._head.vocabulary != 1:
            raise SkyliftError('out.scores needs a model with a score head. Load it with head="score".')
        hidden = self._hidden.index_select(0, self._batch.scored.rows)
        with no_autocast(hidden):
            scores = self._head.logits(hidden.to(self._head.layer.weight.dtype))  # type: ignore[arg-type]
        return self._from_context_ranks(scores[:, 0], self._batch.scored)

    @cached_property
    def inputs(self) -> Mapping[str, torch.Tensor]:
        """[tokens] each value given to `with_inputs`. The number of a sample or sequence is repeated for its tokens."""
        return _Inputs(self.sequences, self._device, per_token=True)

    @cached_property
    def sequence_inputs(self) -> Mapping[str, torch.Tensor]:
        """[sequences] each input that was given as one number for a sample or a sequence."""
        return _Inputs(self.sequences, self._device, per_token=False)

    @cached_property
    def lengths(self) -> torch.Tensor:
        """[sequences] how many supervised tokens each has."""
        return self._device.put(torch.tensor(self._lengths))

    def sum_by_sequence(self, values: torch.Tensor) -> torch.Tensor:
        """[tokens] to [sequences]."""
        return torch.stack([part.sum() for part in values.split(self._lengths)])

    def repeat_by_token(self, values: torch.Tensor) -> torch.Tensor:
        """[sequences] to [tokens]."""
        return values.repeat_interleave(self.lengths, output_size=sum(self._lengths))

    def total_logprob(self, weights: torch.Tensor | None = None) -> torch.Tensor:
        """`(weights * logprobs).sum()`, fused: the head takes three matmuls where `logprobs` takes four."""
        batch, picks = self._batch, self._batch.predicted
        weights = torch.ones_like(batch.target_indices, dtype=torch.float32) if weights is None else weights.float()
        if weights.requires_grad or "logprobs" in vars(self):
            return (weights * self.logprobs).sum()
        weights = weights.new_zeros(picks.count).index_add_(0, batch.target_indices, weights)[picks.slots]
        if self._mesh.tp.size > 1:
            return self._mesh.context.all_reduce((weights * self._local_logprobs()).sum())
        return self._mesh.context.all_reduce(
            head_ops.summed_logprobs(self._head, self._predictors(), batch.targets, weights)
        )

    def map_logits(self, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        """[tokens] `function(logits)`, or `function(logits, teacher_logits)` if the step was given a `teacher`.

        It maps [rows, vocabulary] to [rows], a chunk of rows at a time, so the logits never exist in full.
        """
        if not self._teacher:
            return self._per_token(self._in_chunks(function, self._predictors()))
        head, rows = self._teacher
        return self._per_token(
            self._in_chunks(lambda x, y: function(*common_vocabulary(x, head.logits(y))), self._predictors(), rows)
        )

    def total_over_logits(self, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        """`map_logits(function).sum()`, fused: each chunk's gradient is taken at once, so no logits are made twice."""
        batch, picks = self._batch, self._batch.predicted
        if self._mesh.tp.size > 1 or not torch.is_grad_enabled():
            return self.map_logits(function).sum()
        ones = torch.ones_like(batch.target_indices, dtype=torch.float32)
        counts = ones.new_zeros(picks.count).index_add_(0, batch.target_indices, ones)[picks.slots]
        total = summed_over_logits(function, self._head, self._predictors(), counts, self._teacher)
        return self._mesh.context.all_reduce(total)

    @cached_property
    def is_correct(self) -> torch.Tensor:
        """[tokens] 1 where the likeliest token is the supervised one, else 0. Ask first to get `logprobs` for free."""

        def compare(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            own = logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(dim=1)
            return torch.stack([own, logits.argmax(dim=1) == targets], dim=1)

        logprobs, correct = self._per_token(self._in_chunks(compare, self._predictors(), self._batch.targets)).unbind(1)
        vars(self).setdefault("logprobs", logprobs)
        return correct.detach()

    def top_logprobs(self, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        """[tokens, k] the log-probabilities of the likeliest tokens at each supervised position, and those tokens."""

        def top(logits: torch.Tensor) -> torch.Tensor:
            values, tokens = logits.topk(k)
            return torch.cat([values - logits.logsumexp(dim=1, keepdim=True), tokens], dim=1)

        values, tokens = self._per_token(self._in_chunks(top, self._predictors())).chunk(2, dim=1)
        return values, tokens.long()

    def logprobs_of(self, tokens: torch.Tensor) -> torch.Tensor:
        """[tokens, k] the log-probabilities of other `tokens` [tokens, k] in the place of each supervised one."""
        picks, rows, tokens = self._batch.predicted, self._batch.target_indices, tokens.long()
        own = TokenSelection(rows, torch.arange(len(rows), device=rows.device), len(rows))
        if self._mesh.context.size > 1:
            numbers = torch.arange(len(picks.slots), device=rows.device)
            rows = rows.new_full([picks.count], -1).index_copy_(0, picks.slots, numbers)[rows]
            held = (rows >= 0).nonzero()[:, 0]
            own = TokenSelection(rows[held], held, len(rows))

        def pick(logits: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
            return logits.gather(1, wanted) - logits.logsumexp(dim=1, keepdim=True)

        return self._from_context_ranks(self._in_chunks(pick, self._predictors()[own.rows], tokens[own.slots]), own)

    def _in_chunks(
        self, function: Callable[..., torch.Tensor], hidden: torch.Tensor, *more: torch.Tensor
    ) -> torch.Tensor:
        """`function(logits, *more)` on chunks of rows, with the whole vocabulary. Backward computes each again."""
        tp = self._mesh.tp
        sizes = [len(span) for span in even_spans(self._head.vocabulary, tp.size)]

        def chunk(rows: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
            logits = self._head.logits(rows)
            if tp.size > 1:  # the shards of the vocabulary may differ in size by one
                shards = tp.all_gather(F.pad(logits, (0, max(sizes) - logits.shape[1]))[None])
                logits = torch.cat([shard[:, :size] for shard, size in zip(shards, sizes, strict=True)], dim=1)
            return function(logits, *others)

        chunks = zip(*(x.chunk(self._head.chunks(len(x))) for x in (hidden, *more)), strict=True)
        return torch.cat([checkpoint(chunk, *rows, use_reentrant=False) for rows in chunks]).float()

    def _predictors(self) -> torch.Tensor:
        """The hidden state before each distinct target. A target that several sequences share is computed once."""
        if self._head.vocabulary == 1:
            raise SkyliftError('this model has a score head, so use out.scores. For tokens, load it with head="lm".')
        return self._hidden.index_select(0, self._batch.predicted.rows)

    def _per_token(self, local: torch.Tensor) -> torch.Tensor:
        return self._from_context_ranks(local, self._batch.predicted)[self._batch.target_indices]

    def _local_logprobs(self) -> torch.Tensor:
        if self._mesh.tp.size == 1:
            return head_ops.logprobs(self._head, self._predictors(), self._batch.targets)
        return self._from_vocabulary_shards(with_entropy=False)[0]

    def _from_vocabulary_shards(self, with_entropy: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Log-probabilities and entropies, from the sums that each tensor-parallel rank makes over its own shard."""
        hidden, tp = self._predictors(), self._mesh.tp
        span = even_spans(self._head.vocabulary, tp.size)[tp.index]
        head, targets = replace(self._head, vocabulary=len(span)), self._batch.targets - span.start
        totals, chosen, expected = tp.all_gather(vocab_shard_stats(head, hidden, targets, with_entropy)[None]).unbind(
            dim=1
        )
        total = totals.logsumexp(dim=0)
        return chosen.sum(dim=0) - total, total - (totals.softmax(dim=0) * expected).sum(dim=0)

    def _from_context_ranks(self, values: torch.Tensor, picks: TokenSelection) -> torch.Tensor:
        if self._mesh.context.size == 1:
            return values
        return self._mesh.context.all_reduce(
            values.new_zeros(picks.count, *values.shape[1:]).index_copy(0, picks.slots, values)
        )


class _Inputs(Mapping[str, torch.Tensor]):
    def __init__(self, sequences: list[Sequence], device: Device, per_token: bool) -> None:
        self._sequences, self._device, self._per_token = sequences, device, per_token

    def __getitem__(self, name: str) -> torch.Tensor:
        if not all(name in sequence.loss_inputs for sequence in self._sequences):
            raise SkyliftError(f"the loss reads the input {name!r}, which a sample lacks. Add it with `with_inputs`.")
        values = [sequence.loss_inputs[name] for sequence in self._sequences]
        if self._per_token:
            values = [
                np.broadcast_to(x, (y.num_supervised, *x.shape[1:]))
                for x, y in zip(values, self._sequences, strict=True)
            ]
        elif any(value.size != 1 for value in values):
            raise SkyliftError(f"the input {name!r} has a value for each token, so read it from out.inputs.")
        return self._device.put(torch.from_numpy(np.concatenate(values) if self._per_token else np.hstack(values)))

    def __contains__(self, name: object) -> bool:
        return any(name in sequence.loss_inputs for sequence in self._sequences)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for sequence in self._sequences for name in sequence.loss_inputs))

    def __len__(self) -> int:
        return len(list(iter(self)))
