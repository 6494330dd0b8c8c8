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
        if weights.requires_grad:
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
        tp, hidden = self._mesh.tp, [self._predictors(), *(self._teacher or ())[1:]]
        sizes = [len(span) for span in even_spans(self._head.vocabulary, tp.size)]

        def chunk(rows: torch.Tensor, *teacher_rows: torch.Tensor) -> torch.Tensor:
            logits = self._head.logits(rows)
            if tp.size > 1:  # the shards of the vocabulary may differ in size by one
                shards = tp.all_gather(F.pad(logits, (0, max(sizes) - logits.shape[1]))[None])
                logits = torch.cat([shard[:, :size] for shard, size in zip(shards, sizes, strict=True)], dim=1)
            return function(logits, *([self._teacher[0].logits(*teacher_rows)] if self._teacher else []))

        chunks = zip(*(x.chunk(self._head.chunks(len(x))) for x in hidden), strict=True)
        return self._per_token(torch.cat([checkpoint(chunk, *rows, use_reentrant=False) for rows in chunks]).float())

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
        return self._mesh.context.all_reduce(values.new_zeros(picks.count).index_copy(0, picks.slots, values))


class _Inputs(Mapping[str, torch.Tensor]):
    def __init__(self, sequences: list[Sequence], device: Device, per_token: bool) -> None:
        self._sequences, self._device, self._per_token = sequences, device, per_token

    def __getitem__(self, name: str) -> torch.Tensor:
        if not all(name in sequence.loss_inputs for sequence in self._sequences):
            raise SkyliftError(f"the loss reads the input {name!r}, which a sample lacks. Add it with `with_inputs`.")
        values = [sequence.loss_inputs[name] for sequence in self._sequences]
        if self._per_token:
            values = [np.broadcast_to(x.loss_inputs[name], x.num_supervised) for x in self._sequences]
        elif any(value.size != 1 for value in values):
            raise SkyliftError(f"the input {name!r} has a value for each token, so read it from out.inputs.")
        return self._device.put(torch.from_numpy(np.hstack(values)))

    def __contains__(self, name: object) -> bool:
        return any(name in sequence.loss_inputs for sequence in self._sequences)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for sequence in self._sequences for name in sequence.loss_inputs))

    def __len__(self) -> int:
        return len(list(iter(self)))
