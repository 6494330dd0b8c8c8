"""How much activation checkpointing each chunk of media needs in its encoder.

One image may be many tiles of a thousand patches each, so its few tokens say little about its memory. The encoder is
traced on the first chunk of each kind, and that is scaled by tokens.
"""

from dataclasses import dataclass
from typing import Any

from skylift.data.media.processor import MediaBatch
from skylift.engine import activations
from skylift.engine.activations import Activations, Pass
from skylift.models import structure
from skylift.models.options import ModelOptions

KEPT_SHARE = 0.2  # of the memory for activations: what the encoders may hold while the language model runs
_MOST_BYTES = 32  # for each token and weight of an encoder. Far more than any takes, it spares small ones a trace.
_FRAGMENTATION = 1.2


@dataclass(frozen=True)
class Recompute:
    whole: bool = False  # Nothing of the chunk is kept, and its backward pass begins with a forward pass.
    blocks: bool = False  # Each block keeps only its input.


class TowerMemory:
    def __init__(self, meta_model: Any, options: ModelOptions, spare_bytes: float) -> None:
        self._model, self._options, self._spare = meta_model, options, spare_bytes
        component = structure.component_of(meta_model)
        self._weights = sum(x.numel() for name, x in meta_model.named_parameters() if component(name) != "language")
        self._traces: dict[tuple[str, str], Activations | None] = {}

    def choose(self, chunks: list[MediaBatch], always_recompute: bool) -> list[Recompute]:
        """For the chunks of one step. The language model's activations are gone before any of them runs backward."""
        to_keep, to_work = KEPT_SHARE * self._spare * (not always_recompute), (1 - KEPT_SHARE) * self._spare
        choices = []
        for chunk in chunks:
            kept: float = _MOST_BYTES * self._weights * chunk.tokens
            if kept <= (to_work if always_recompute else to_keep):
                blocks = False
            else:
                kept, working = self._bytes(chunk, "none")
                if blocks := kept + working > to_work:
                    kept = self._bytes(chunk, "full")[0]
            choices.append(Recompute(kept > to_keep, blocks))
            to_keep -= 0 if choices[-1].whole else kept
        return choices

    def _bytes(self, chunk: MediaBatch, recompute: str) -> tuple[float, float]:
        """(kept, working). An encoder that cannot be traced is taken not to fit."""
        if (key := (chunk.media[0].kind, recompute)) not in self._traces:
            try:
                how = Pass(self._options, recompute, self._options.base_dtype)
                self._traces[key] = activations.trace_towers(self._model, how, chunk)
            except Exception:  # A family's code may need the values of its tensors, which a trace does not have.
                self._traces[key] = None
        kept, working = traced.bytes(chunk.tokens, 0) if (traced := self._traces[key]) else (float("inf"),) * 2
        return _FRAGMENTATION * kept, _FRAGMENTATION * working
