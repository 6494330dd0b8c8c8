"""A transformers model, set up to run a Batch."""

from typing import Any

import torch
from torch import nn

from skylift.batching.batch import Batch
from skylift.console import say
from skylift.devices import Device
from skylift.errors import SkyliftError
from skylift.models import seams, support
from skylift.ops.head_plain import Head


class Decoder:
    """Chooses the fastest path that is exact for this model, and says so when that is a slower one."""

    def __init__(
        self, model: Any, device: Device, dtype: torch.dtype, max_length: int, scorer: bool, dropout: bool
    ) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self._body = seams.body(model)
        model.eval()  # the probes compare two forwards, so dropout must be off
        if not seams.use_grouped_experts(model, dtype):
            say("The experts run one after another: the grouped matmul does not take their shape or type here.")
        seams.use_fast_norms(model, dtype)
        seams.use_own_attention(model)
        self.obstacle = support.config_obstacle(self.config, max_length)
        head = self._score_head() if scorer else support.probe_head(model, device)
        if head is None:
            self.obstacle = "its head does more than scale and cap the logits"
            self._body, head = model, Head(nn.Identity(), self.config.vocab_size)
        self.head = head
        untested = model.config.model_type not in support.TESTED
        if untested and not self.obstacle:
            self.obstacle = support.probe_obstacle(model, max_length, device)
        model.train()
        if untested and not dropout and support.draws_at_random(model, device):
            model.eval()
        if self.obstacle:
            say(f"This {self.config.model_type} model runs one sequence at a time, unshared: {self.obstacle}.")
        else:
            seams.use_forest_attention(model)

    def _score_head(self) -> Head:
        if not hasattr(self.model, "score"):
            raise SkyliftError(f"{type(self.model).__name__} has no plain score layer, so it cannot be a reward model.")
        return Head(self.model.score, 1)

    def blocks(self) -> list[nn.Module]:
        kinds = self.model._no_split_modules or ()
        return [module for module in self.model.modules() if type(module).__name__ in kinds]

    def forward(self, batch: Batch, router_logits: bool = False) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """What the head takes, [tokens, hidden], and on request each router's logits, [tokens, experts]."""
        options: dict[str, Any] = {"use_cache": False} | ({"output_router_logits": True} if router_logits else {})
        if self.obstacle:
            pieces = batch.tokens.split([len(segment) for segment in batch.forest.segments])
            outputs = [self._alone(tokens[None], options) for tokens in pieces]
        else:
            options |= {"position_ids": batch.positions[None], "forest": batch.forest}
            outputs = [self._body(input_ids=batch.tokens[None], **options)]
        states = [output.logits if self._body is self.model else output[0] for output in outputs]
        layers = zip(*(output.router_logits for output in outputs), strict=True) if router_logits else ()
        return _join(states), [_join(list(layer)) for layer in layers]

    def _alone(self, tokens: torch.Tensor, options: dict[str, Any]) -> Any:
        if tokens.shape[1] >= support.rope_limit(self.config):
            # Dynamic RoPE keeps the frequencies of the longest sequence so far, until it sees a short one.
            with torch.no_grad():
                self._body(input_ids=tokens[:, :1], use_cache=False)
        return self._body(input_ids=tokens, **options)


def _join(parts: list[torch.Tensor]) -> torch.Tensor:
    parts = [part.flatten(0, -2) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
