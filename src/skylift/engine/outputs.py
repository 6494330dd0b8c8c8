"""From a batch's hidden states to what objectives ask for."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from skylift.batching.batch import Batch
from skylift.devices import Device
from skylift.ops import head as head_ops
from skylift.ops.head_plain import Head
from skylift.ops.precision import exact
from skylift.sample import Sequence


@dataclass(frozen=True)
class BatchOutputs:
    batch: Batch
    hidden: torch.Tensor  # [tokens, hidden]
    head: Head
    device: Device

    @property
    def sequences(self) -> list[Sequence]:
        return self.batch.sequences

    def total_logprob(self) -> torch.Tensor:
        batch = self.batch
        uses = torch.ones_like(batch.uses, dtype=torch.float32)
        weights = uses.new_zeros(len(batch.rows)).index_add_(0, batch.uses, uses)
        return head_ops.summed_logprobs(self.head, self.hidden.index_select(0, batch.rows), batch.targets, weights)

    def logprobs(self) -> torch.Tensor:
        return torch.stack([part.sum() for part in self.token_logprobs()])

    def token_logprobs(self) -> list[torch.Tensor]:
        batch = self.batch
        distinct = head_ops.logprobs(self.head, self.hidden.index_select(0, batch.rows), batch.targets)
        return list(distinct[batch.uses].split([int(sequence.mask.sum()) for sequence in self.sequences]))

    def scores(self) -> torch.Tensor:
        hidden = self.hidden.index_select(0, self.batch.places[self.batch.marked])
        with exact(hidden):
            return self.head.logits(hidden.float())[:, 0]

    def constant(self, values: Iterable[float]) -> torch.Tensor:
        return self.device.put(torch.tensor([float(value) for value in values], dtype=torch.float32))
