"""A transformers model, set up to run a packed `Batch`."""

from typing import Any

import torch
from torch import nn

from skylift.console import say
from skylift.data.batching.batch import Batch
from skylift.errors import SkyliftError
from skylift.models import attention_interface, forest_layers, hf_compat, mtp, structure, support
from skylift.models.media_encoders import MediaEncoders
from skylift.models.router_logits import RouterLogits
from skylift.models.support import ModelCapabilities
from skylift.ops.forest import Forest, Segment
from skylift.ops.head_reference import Head


class Decoder:
    """Uses sequence packing and prefix sharing wherever they are exact for this model, and says so where not."""

    def __init__(self, model: Any, capabilities: ModelCapabilities, is_reward: bool) -> None:
        self.model, self._capabilities, self.no_packing_reason = model, capabilities, capabilities.no_packing_reason
        self.can_share_prefixes = not self.no_packing_reason
        self.config = model.config.get_text_config()
        self.body, self.routers = structure.body(model), RouterLogits(model)
        self.mtp_layers = len(mtp.layers(model))  # how many of the last blocks are for multi-token prediction
        self.indexer_loss: Any = None  # set during a step that trains a sparse indexer
        self.media_encoders: MediaEncoders | None = None  # set once the model's modules are final
        self.in_lockstep = False  # whether collectives require every rank to run the model equally often
        if is_reward:
            if not hasattr(model, "score"):
                raise SkyliftError(f"{type(model).__name__} has no plain score layer, so it cannot be a reward model.")
            self.head = Head(model.score, 1)
        elif capabilities.custom_head:
            self.body, self.head = model, Head(nn.Identity(), self.config.vocab_size)
        else:
            layer = model.get_output_embeddings()
            size = getattr(hf_compat.unwrap_peft(layer), "out_features", self.config.vocab_size)
            self.head = Head(layer, size, capabilities.scale, capabilities.softcap)
        model.train(not capabilities.random_in_train_mode)
        forest_layers.use_forest_layers(model)
        if self.no_packing_reason:
            say(f"This {self.config.model_type} model runs one sequence at a time, unshared: {self.no_packing_reason}.")
            attention_interface.use_stock_attention(model)
        else:
            attention_interface.use_forest_attention(model)

    def forward(
        self, body: Any, batch: Batch, router_logits: bool, attention: Any, local_tokens: Any, embeds: Any = None
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the head's inputs, [tokens, hidden] for each pass, and on request each router's [tokens, experts].

        `body` is `self.body` or a pipeline stage of it. `attention` replaces `ops.attention.attend`. `local_tokens`
        selects this rank's tokens under sequence parallelism. `embeds` [tokens, width] replaces the token ids.
        """
        options: dict[str, Any] = {"use_cache": False}
        outputs, logits = [], []

        def inputs(span: slice) -> dict[str, Any]:
            tokens, positions, media = batch.tokens[span], batch.positions[..., None, span], batch.media_embeds
            given = media.inputs(body, tokens, span, local_tokens) if media else {"input_ids": tokens[None]}
            given = given if embeds is None else {"inputs_embeds": embeds[None, span]}
            return given | ({} if self.no_packing_reason and positions.ndim == 2 else {"position_ids": positions})

        if self.no_packing_reason:
            for segment in batch.forest.segments:
                span = slice(segment.start, segment.end)
                if self.indexer_loss:
                    options |= self._sparse_options(batch, span) | {"forest": Forest([Segment(0, len(segment))])}
                self._reset_rope(body, batch.tokens[None, span])
                with self.routers.collecting(router_logits) as found:
                    outputs.append(body(**inputs(span), **options))
                logits.append(found)
        else:
            options |= {"forest": batch.forest, "attention": attention}
            if self.config.model_type in forest_layers.SPARSE_FAMILIES:
                options |= self._sparse_options(batch, batch.local_indices)
            with self.routers.collecting(router_logits) as found:
                outputs.append(body(**inputs(slice(None)), **options))
            logits.append(found)
        states = [output.logits if self._capabilities.custom_head else output[0] for output in outputs]
        layers: Any = zip(*logits, strict=True)
        if parts := len(batch.forest.parts or ()):  # Each layer has run once for each part.
            calls = [each for (each,) in layers]
            layers = [calls[start : start + parts] for start in range(0, len(calls), parts)]
        return states, [concat_tokens(list(layer)) for layer in layers]

    def _sparse_options(self, batch: Batch, tokens: Any) -> dict[str, Any]:
        if not self.indexer_loss:
            return {"sees_all": batch.forest.longest_path <= self.config.index_topk}
        counts = torch.from_numpy(batch.sharers[tokens]).to(batch.tokens.device, non_blocking=True)
        return {"indexer_loss": self.indexer_loss, "token_counts": counts[None]}

    def _reset_rope(self, body: Any, tokens: torch.Tensor) -> None:
        if (2**62 if self.in_lockstep else tokens.shape[1]) >= support.rope_limit(self.config):
            # Dynamic RoPE keeps the frequencies of the longest sequence so far, until a short one resets them.
            with torch.no_grad():
                body(input_ids=tokens[:, :1], use_cache=False)


def concat_tokens(parts: list[torch.Tensor]) -> torch.Tensor:
    """Join tensors of shape [..., width] into one of shape [tokens, width]."""
    parts = [part.flatten(0, -2) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
