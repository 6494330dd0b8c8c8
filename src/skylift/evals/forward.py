"""Scoring on a whole model. A span's last token is never run, so choices of one token cost nothing but a look-up."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from skylift.config import MemoryConfig
from skylift.data.batching.batch import Batch
from skylift.data.batching.microbatches import assign_microbatches
from skylift.data.batching.pack import TokenBudget
from skylift.data.batching.tree import PrefixSharing
from skylift.devices import Device
from skylift.engine import memory
from skylift.evals.eval_model import Score, Span
from skylift.models.decoder import Decoder, concat_tokens
from skylift.ops.head_reference import CHUNK_LOGITS
from skylift.ops.precision import autocast_to
from skylift.types import Sequence

_ENOUGH = 4  # times a training micro-batch: nothing is kept for a backward pass, and each cut repeats the prefix


@dataclass(frozen=True)
class Forward:
    decoder: Decoder
    device: Device
    dtype: torch.dtype
    micro_tokens: int | None
    share_prefixes: bool

    def _budget(self) -> TokenBudget:
        text, dtype = self.decoder.config, self.dtype
        fits = memory.micro_tokens(text, dtype, MemoryConfig(recompute="full"), self.device.free_bytes())
        sharing = (
            PrefixSharing(memory.key_cost(text)) if self.share_prefixes and self.decoder.can_share_prefixes else None
        )
        return TokenBudget(
            self.micro_tokens or min(fits, memory.MAX_MICRO_TOKENS), sharing, _ENOUGH * self.device.saturation_tokens
        )

    @torch.no_grad()
    def __call__(self, spans: list[Span]) -> list[Score]:
        by_input: dict[bytes, list[int]] = defaultdict(list)
        for index, span in enumerate(spans):
            by_input[np.concatenate([span.context, span.targets[:-1]]).astype(np.int32).tobytes()].append(index)
        inputs = ((np.frombuffer(key, np.int32), indices) for key, indices in by_input.items())
        groups = [(Sequence(tokens, np.zeros(len(tokens), bool), metadata=indices),) for tokens, indices in inputs]
        scores: dict[int, Score] = {}
        for batch in assign_microbatches(list(groups), self._budget()):
            paths = np.split(batch.token_indices.numpy(), np.cumsum(list(map(len, batch.sequences)))[:-1])
            wanted = {index: path for x, path in zip(batch.sequences, paths, strict=True) for index in x.metadata}
            targets = [spans[index].targets for index in wanted]
            rows = [path[-len(own) :] for path, own in zip(wanted.values(), targets, strict=True)]
            logprobs, greedy = self._read(batch, np.concatenate(rows), np.concatenate(targets))
            starts = np.cumsum([0, *map(len, targets)])[:-1]
            sums, correct = (np.add.reduceat(x, starts).tolist() for x in (logprobs, greedy.astype(int)))
            scores.update(zip(wanted, map(Score, sums, correct), strict=True))
        return [scores[index] for index in range(len(spans))]

    @torch.no_grad()
    def distributions(self, tokens: list[int], count: int) -> np.ndarray:
        """[count, vocabulary] the log-probabilities of what follows each of the last `count` of `tokens`."""
        (batch,) = assign_microbatches([(Sequence(np.array(tokens), np.zeros(len(tokens), bool)),)], self._budget())
        with autocast_to(self.device.torch_device, self.dtype):
            rows = self._hidden(batch)[self.device.put(batch.token_indices[-count:].long())]
            return self.decoder.head.logits(rows).float().log_softmax(dim=-1).cpu().numpy()

    def _hidden(self, batch: Batch) -> torch.Tensor:
        decoder = self.decoder
        return concat_tokens(decoder.forward(decoder.body, batch.moved(self.device.put), False, None, None)[0])

    def _read(self, batch: Batch, rows: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each target's log-probability after its row, and whether it is the likeliest there."""
        decoder, dtype = self.decoder, self.dtype

        def put(array: np.ndarray) -> torch.Tensor:
            return self.device.put(torch.from_numpy(array.astype(np.int64)))

        distinct, slots = np.unique(rows, return_inverse=True)
        logprobs, greedy = np.zeros(len(rows)), np.zeros(len(rows), bool)
        size = max(1, CHUNK_LOGITS // decoder.head.vocabulary)
        with autocast_to(self.device.torch_device, dtype):
            hidden = self._hidden(batch)
            for start in range(0, len(distinct), size):
                table = decoder.head.logits(hidden[put(distinct[start : start + size])]).log_softmax(dim=-1)
                here = np.flatnonzero((slots >= start) & (slots < start + size))
                row, target = put(slots[here] - start), put(targets[here])
                logprobs[here] = table[row, target].cpu().numpy()
                greedy[here] = (table.argmax(dim=-1)[row] == target).cpu().numpy()
        return logprobs, greedy
