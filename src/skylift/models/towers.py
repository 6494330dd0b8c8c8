"""A multimodal model's encoders and projectors, run by the family's own forward.

That forward runs on a shallow copy of the model in which a listener stands for the language model. What the listener
is handed is all that a medium means to it: embeddings, positions, and for Qwen3-VL what is added to early layers.
So no family's way of calling its encoder or of counting positions is written down here.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from skylift.errors import SkyliftError
from skylift.models import hf_compat
from skylift.models.lora import unwrapped
from skylift.types import MEDIA_KINDS, MediaItem

_UNDERSTOOD = {"inputs_embeds", "position_ids", "visual_pos_masks", "deepstack_visual_embeds", "return_dict"}


@dataclass(frozen=True)
class Encoded:
    """Some media, one after another."""

    features: torch.Tensor  # [their feature tokens, width for the embedding and for each early layer]
    # For each, [axes, its tokens + 1] from its first token's place. The last column is that of the text after it.
    positions: list[np.ndarray]


def early_layers(model: Any) -> int:
    """After how many of the first layers features are added again."""
    return len(getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", None) or ())


class _Heard(Exception):
    """Ends the family's forward, with the language model's arguments."""


class _Listener(nn.Module):
    gradient_checkpointing = False

    def __init__(self, config: Any, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self._width, self._dtype = config, width, dtype

    def get_input_embeddings(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda ids: ids.new_ones((*ids.shape, self._width), dtype=self._dtype)

    def forward(self, input_ids: Any = None, **arguments: Any) -> None:
        raise _Heard(arguments)


class Towers(nn.Module):
    """To FSDP they are one unit, gathered once in a step by every rank, however many media that rank has."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        wrapper, language = hf_compat.headless(model), hf_compat.body(model)
        table = unwrapped(model.get_input_embeddings()).weight
        listener = _Listener(language.config, table.shape[1], table.dtype)
        self.view = copy.copy(wrapper)
        self.view._modules = {name: listener if x is language else x for name, x in wrapper._modules.items()}
        self.width, self.depth = table.shape[1], 1 + early_layers(model)
        ids = (getattr(model.config, f"{kind}_token_id", None) for kind in MEDIA_KINDS)
        self._feature_ids, self._family = [x for x in ids if x is not None], model.config.model_type
        self._checked: set[str] = set()
        part = hf_compat.part_of(model)
        learning = {part(name) for name, x in model.named_parameters() if x.requires_grad}
        self.learns, self.encoder_learns = bool(learning - {"language"}), "encoder" in learning

    def slots(self, medium: MediaItem) -> np.ndarray:
        """Which of its tokens take features. The others are ordinary tokens, such as those that frame a tile."""
        return np.flatnonzero(np.isin(medium.tokens, self._feature_ids))

    def forward(self, work: Callable[[], Any]) -> Any:
        """`work` may `encode` any number of chunks."""
        return work()

    def encode(self, media: list[MediaItem], inputs: dict[str, Any], recompute: bool = False) -> Encoded:
        """`inputs` is what the processor has made of a text with `media` in it."""
        rows = np.concatenate([medium.start + self.slots(medium) for medium in media])
        run = partial(self._run, inputs, torch.from_numpy(rows).to(inputs["input_ids"].device), media[0].kind)
        features, positions = checkpoint(run, use_reentrant=False) if recompute else run()
        positions = positions.cpu().numpy()
        return Encoded(features, [positions[:, x.start : x.end + 1] - positions[0, x.start - 1] - 1 for x in media])

    def _run(self, inputs: dict[str, Any], rows: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
        try:
            self.view(**inputs, use_cache=False)
        except _Heard as heard:
            arguments = heard.args[0]
        embedded, positions = arguments["inputs_embeds"][0], arguments.get("position_ids")
        if kind not in self._checked:
            self._check(arguments, rows, kind)
        features = torch.cat([embedded[rows], *(arguments.get("deepstack_visual_embeds") or ())], dim=1)
        return features, torch.arange(len(embedded))[None] if positions is None else positions.flatten(0, -2)[-3:]

    def _check(self, arguments: dict[str, Any], rows: torch.Tensor, kind: str) -> None:
        mask, changed = arguments.get("attention_mask"), (arguments["inputs_embeds"][0] != 1).any(dim=1)
        others = [name for name, x in arguments.items() if name not in _UNDERSTOOD and x is not None and x is not False]
        others = [name for name in others if name != "attention_mask" or getattr(mask, "ndim", 0) != 2]
        if others or changed.nonzero()[:, 0].tolist() != rows.tolist():
            what = f"hands its language model {others[0]}" if others else "changes other tokens than the placeholders"
            raise SkyliftError(f"this {self._family} model cannot be trained on {kind}: it {what}.")
        self._checked.add(kind)
