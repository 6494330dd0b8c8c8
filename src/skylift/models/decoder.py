"""A transformers model, set up to run a Batch."""

from itertools import chain, repeat
from typing import Any

import torch
from torch import nn

from skylift.console import say
from skylift.data.batching.batch import Batch
from skylift.errors import SkyliftError
from skylift.models import hf_compat, mtp, support
from skylift.models.lora import unwrapped
from skylift.models.support import ModelTraits
from skylift.models.towers import Towers
from skylift.ops.head_plain import Head


class Decoder:
    """Takes the fastest path that is exact for this model, and says so when that is a slower one."""

    def __init__(self, model: Any, traits: ModelTraits, scorer: bool) -> None:
        self.model, self.no_packing_reason, self._traits = model, traits.no_packing_reason, traits
        self.shares = not (traits.no_packing_reason or traits.carries_state)  # whether sequences may share a prefix
        self.config = model.config.get_text_config()
        self.body = hf_compat.body(model)
        self.mtp_layers = len(mtp.layers(model))  # how many of its last blocks are for multi-token prediction
        self.indexed = False  # whether its indexers learn, and so must be told which tokens are filler
        self.towers: Towers | None = None  # set once the model's modules are final
        self.in_step = False  # whether other ranks count on this one to run the model as often as they do
        if scorer:
            if not hasattr(model, "score"):
                raise SkyliftError(f"{type(model).__name__} has no plain score layer, so it cannot be a reward model.")
            self.head = Head(model.score, 1)
        elif traits.own_head:
            self.body, self.head = model, Head(nn.Identity(), self.config.vocab_size)
        else:
            layer = model.get_output_embeddings()
            size = getattr(unwrapped(layer), "out_features", self.config.vocab_size)
            self.head = Head(layer, size, traits.scale, traits.softcap)
        model.train(not traits.draws_at_random)
        if self.no_packing_reason:
            say(f"This {self.config.model_type} model runs one sequence at a time, unshared: {self.no_packing_reason}.")
            hf_compat.use_own_attention(model)
        else:
            hf_compat.use_forest_attention(model)

    def forward(
        self, body: Any, batch: Batch, router_logits: bool, attention: Any, own: Any, embedded: Any = None
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """What the head takes, [tokens, hidden] for each pass; and on request each router's logits, [tokens, experts].

        `body` is `self.body` or a stage of it. `attention` takes the place of `ops.attention.attend`. `own` picks
        the tokens that this rank has between layers. `embedded`, [tokens, width], takes the place of the tokens.
        """
        options: dict[str, Any] = {"use_cache": False} | ({"output_router_logits": True} if router_logits else {})

        def inputs(span: slice) -> dict[str, Any]:
            tokens, positions = batch.tokens[span], batch.positions[..., None, span]
            given = batch.shown.inputs(body, tokens, span, own) if batch.shown else {"input_ids": tokens[None]}
            given = given if embedded is None else {"inputs_embeds": embedded[None, span]}
            return given | ({} if self.no_packing_reason and positions.ndim == 2 else {"position_ids": positions})

        if self.no_packing_reason:
            spans = [slice(segment.start, segment.end) for segment in batch.forest.segments]
            real = chain(({"real_tokens": len(x)} for x in batch.sequences), repeat({"real_tokens": 0}))
            passes = zip(spans, real if self.indexed else repeat({}), strict=False)
            outputs = [self._alone(body, batch.tokens[None, span], inputs(span) | options | x) for span, x in passes]
        else:
            options |= {"forest": batch.forest, "attention": attention}
            options |= support.boundaries(batch.forest, batch.tokens.device) if self._traits.carries_state else {}
            outputs = [body(**inputs(slice(None)), **options)]
        states = [output.logits if self._traits.own_head else output[0] for output in outputs]
        layers: Any = zip(*(output.router_logits or () for output in outputs), strict=True) if router_logits else ()
        if parts := len(batch.forest.parts or ()):  # each layer has run on them in turn
            calls = [logits for (logits,) in layers]
            layers = [calls[start : start + parts] for start in range(0, len(calls), parts)]
        return states, [joined(list(layer)) for layer in layers]

    def _alone(self, body: Any, tokens: torch.Tensor, options: dict[str, Any]) -> Any:
        if (2**62 if self.in_step else tokens.shape[1]) >= support.rope_limit(self.config):
            # Dynamic RoPE keeps the frequencies of the longest sequence so far, until it sees a short one.
            with torch.no_grad():
                body(input_ids=tokens[:, :1], use_cache=False)
        return body(**options)


def joined(parts: list[torch.Tensor]) -> torch.Tensor:
    parts = [part.flatten(0, -2) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
