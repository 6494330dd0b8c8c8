"""A multimodal model's encoders and projectors, run by the family's own forward.

That forward runs on a shallow copy of the model in which a stub replaces the language model and captures its inputs:
embeddings, position ids and, for Qwen3-VL, the DeepStack features that are added after the first layers. So this file
needs no knowledge of how a family calls its vision or audio tower, or of how it counts positions.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from skylift.errors import SkyliftError
from skylift.models import hf_compat, structure
from skylift.torch_compat import child_modules, with_children
from skylift.types import MEDIA_KINDS, MediaItem

_SUPPORTED = {"inputs_embeds", "position_ids", "visual_pos_masks", "deepstack_visual_embeds", "return_dict"}
# These run each block of a tower once for any input, so FSDP can gather the blocks one by one. Others may not:
# DeepSeek-OCR 2 runs its tower a second time if an image has tiles.
_FIXED_PASS = frozenset(
    "qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen2_5_omni_thinker qwen3_omni_moe_thinker "  # noqa: SIM905
    "glm4v glm4v_moe kimi_k25 internvl idefics3 smolvlm mistral3 gemma3 qwen2_audio qwen3_asr".split()
)
_BLOCKS = re.compile(r"\.(blocks|layers?)$")


def deepstack_layers(model: Any) -> int:
    """How many of the first layers have visual features added to their output (DeepStack)."""
    return len(getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", None) or ())


def tower_blocks(model: Any) -> list[nn.ModuleList]:
    """The list of transformer blocks of each encoder."""
    component, found = structure.component_of(model), dict[str, nn.ModuleList]()
    for path, module in model.named_modules():
        is_outermost = not any(path.startswith(f"{outer}.") for outer in found)
        if isinstance(module, nn.ModuleList) and _BLOCKS.search(path) and is_outermost and component(path) == "encoder":
            found[path] = module
    return list(found.values())


class _Captured(Exception):
    """Aborts the family's forward, and carries the language model's arguments."""


class _LanguageModelStub(nn.Module):
    gradient_checkpointing = False

    def __init__(self, config: Any, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self._width, self._dtype = config, width, dtype

    def get_input_embeddings(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda ids: ids.new_ones((*ids.shape, self._width), dtype=self._dtype)

    def forward(self, input_ids: Any = None, **arguments: Any) -> None:
        raise _Captured(arguments)


class MediaEncoders(nn.Module):
    """The towers, as a root module for FSDP."""

    def __init__(self, model: Any, no_packing_reason: str | None = None) -> None:
        super().__init__()
        base, language = structure.without_head(model), structure.body(model)
        embedding = hf_compat.unwrap_peft(model.get_input_embeddings()).weight
        stub = _LanguageModelStub(language.config, embedding.shape[1], embedding.dtype)
        self.view = with_children(base, {name: stub for name, x in child_modules(base).items() if x is language})
        self.blocks = tower_blocks(model)  # In a plain list, so that they do not become children a second time.
        self.width, self.depth = embedding.shape[1], 1 + deepstack_layers(model)
        self.family, self.bidirectional = model.config.model_type, structure.has_bidirectional_images(model.config)
        self.can_shard_blocks, self._no_packing_reason = self.family in _FIXED_PASS, no_packing_reason
        ids = (getattr(model.config, f"{kind}_token_id", None) for kind in MEDIA_KINDS)
        self._placeholder_ids, self._checked = [x for x in ids if x is not None], set[str]()
        component = structure.component_of(model)
        trained = {component(name) for name, x in model.named_parameters() if x.requires_grad}
        self.learns, self.encoder_learns = bool(trained - {"language"}), "encoder" in trained

    def placeholder_offsets(self, item: MediaItem) -> np.ndarray:
        """Which of the item's tokens get features. The rest are ordinary tokens, such as the markers around a tile."""
        return np.flatnonzero(np.isin(item.tokens, self._placeholder_ids))

    def forward(self, work: Callable[[], Any]) -> Any:
        """Run `work`, which uses the towers' weights, within a call that FSDP's hooks surround."""
        return work()

    def encode(self, media: list[MediaItem], inputs: dict[str, Any]) -> tuple[torch.Tensor, list[np.ndarray]]:
        """`inputs` is the processor's output for a text that has `media`.

        Returns the features, [the items' placeholder tokens in order, width * (1 + DeepStack layers)], and for each
        item its `positions`.
        """
        offsets = np.concatenate([item.start + self.placeholder_offsets(item) for item in media])
        rows, arguments = torch.from_numpy(offsets).to(inputs["input_ids"].device), self.language_inputs(inputs)
        if media[0].kind not in self._checked:
            self._check(arguments, rows, media[0].kind)
        features = torch.cat(
            [arguments["inputs_embeds"][0, rows], *(arguments.get("deepstack_visual_embeds") or ())], 1
        )
        missing = self.width * self.depth - features.shape[1]  # Audio adds nothing to the DeepStack layers.
        return F.pad(features, (0, missing)) if missing else features, self.positions(media, arguments)

    def positions(self, media: list[MediaItem], arguments: dict[str, Any]) -> list[np.ndarray]:
        """Each item's position ids [axes, tokens + 1], counted from its start. The last is for the text after it."""
        given, tokens = arguments.get("position_ids"), arguments["inputs_embeds"].shape[1]
        positions = np.arange(tokens)[None] if given is None else given.flatten(0, -2)[-3:].cpu().numpy()
        return [positions[:, x.start : x.end + 1] - positions[0, x.start - 1] - 1 for x in media]

    def language_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """What the family's forward pass hands its language model."""
        try:
            self.view(**inputs, use_cache=False)
        except _Captured as captured:
            return captured.args[0]
        raise SkyliftError(f"this {self.family} model cannot be trained on media: it never calls its language model.")

    def _check(self, arguments: dict[str, Any], rows: torch.Tensor, kind: str) -> None:
        """Refuse a family whose media reach the language model in some way that we would drop."""
        if self.bidirectional and self._no_packing_reason:
            raise SkyliftError(
                f"this {self.family} model's image tokens see each other, which needs sequence packing. That is off, "
                f"because {self._no_packing_reason}. Lower --max-length, or change --model-config."
            )
        if "token_type_ids" in inspect.signature(self.view.forward).parameters and not self.bidirectional:
            raise SkyliftError(f"this {self.family} model cannot be trained on {kind}: it has a mask of its own.")
        mask, changed = arguments.get("attention_mask"), (arguments["inputs_embeds"][0] != 1).any(dim=1)
        knows_mask = self.bidirectional or getattr(mask, "ndim", 0) == 2
        others = [name for name, x in arguments.items() if name not in _SUPPORTED and x is not None and x is not False]
        others = [name for name in others if not (name == "attention_mask" and knows_mask)]
        if others or changed.nonzero()[:, 0].tolist() != rows.tolist():
            what = f"hands its language model {others[0]}" if others else "changes other tokens than the placeholders"
            raise SkyliftError(f"this {self.family} model cannot be trained on {kind}: it {what}.")
        self._checked.add(kind)
