"""From a batch's hidden states to what objectives ask for. Every rank that shares the batch gets the whole answer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from skylift.data.batching.batch import Batch, Picks
from skylift.devices import Device
from skylift.distributed.mesh import Mesh
from skylift.ops import head as head_ops
from skylift.ops.head_plain import Head, partial_logits
from skylift.ops.precision import exact
from skylift.region import even_spans
from skylift.types import Sequence


@dataclass(frozen=True)
class BatchOutputs:
    batch: Batch
    hidden: torch.Tensor  # [tokens, hidden]
    head: Head
    device: Device
    mesh: Mesh
    mtp: tuple["BatchOutputs", ...] = ()  # those of each layer of multi-token prediction

    @property
    def sequences(self) -> list[Sequence]:
        return self.batch.sequences

    def total_logprob(self) -> torch.Tensor:
        batch, picks = self.batch, self.batch.predicted
        uses = torch.ones_like(batch.uses, dtype=torch.float32)
        weights = uses.new_zeros(picks.count).index_add_(0, batch.uses, uses)[picks.slots]
        if self.mesh.tp.size > 1:
            return self.mesh.context.sum((weights * self._own_logprobs()).sum())
        return self.mesh.context.sum(head_ops.summed_logprobs(self.head, self._rows(picks), batch.targets, weights))

    def logprobs(self) -> torch.Tensor:
        return torch.stack([part.sum() for part in self.token_logprobs()])

    def token_logprobs(self) -> list[torch.Tensor]:
        distinct = self._from_all(self._own_logprobs(), self.batch.predicted)
        return list(distinct[self.batch.uses].split([int(sequence.mask.sum()) for sequence in self.sequences]))

    def with_entropies(self) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs, entropies = (self._from_all(x, self.batch.predicted) for x in self._from_parts(means=True))
        return logprobs[self.batch.uses], entropies[self.batch.uses]

    def scores(self) -> torch.Tensor:
        hidden = self._rows(self.batch.scored)
        with exact(hidden):
            scores = self.head.logits(hidden.to(self.head.layer.weight.dtype))  # type: ignore[arg-type]
        return self._from_all(scores[:, 0], self.batch.scored)

    def constant(self, values: Iterable[float]) -> torch.Tensor:
        return self.device.put(
            torch.from_numpy(np.array(values if isinstance(values, np.ndarray) else list(values), np.float32))
        )

    def _rows(self, picks: Picks) -> torch.Tensor:
        return self.hidden.index_select(0, picks.rows)

    def _own_logprobs(self) -> torch.Tensor:
        if self.mesh.tp.size == 1:
            return head_ops.logprobs(self.head, self._rows(self.batch.predicted), self.batch.targets)
        return self._from_parts(means=False)[0]

    def _from_parts(self, means: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Log-probabilities, and entropies if `means` are computed, from each rank's part of the vocabulary."""
        hidden, tp = self._rows(self.batch.predicted), self.mesh.tp
        span = even_spans(self.head.vocabulary, tp.size)[tp.index]
        head, targets = replace(self.head, vocabulary=len(span)), self.batch.targets - span.start
        totals, chosen, expected = tp.gather(partial_logits(head, hidden, targets, means)[None]).unbind(dim=1)
        total = totals.logsumexp(dim=0)
        return chosen.sum(dim=0) - total, total - (totals.softmax(dim=0) * expected).sum(dim=0)

    def _from_all(self, values: torch.Tensor, picks: Picks) -> torch.Tensor:
        if self.mesh.context.size == 1:
            return values
        return self.mesh.context.sum(values.new_zeros(picks.count).index_copy(0, picks.slots, values))
