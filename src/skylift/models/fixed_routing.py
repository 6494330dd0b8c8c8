"""`--moe.fix-router`: every expert gets the same load, so that a benchmark does not depend on what a router has learnt.

As in MindSpeed-LLM, consecutive tokens take the experts in turn, k each. The router still runs, and an expert keeps the
weight that it gave, which is 0 unless it chose that expert too. MindSpeed counts a rank's tokens. Here a token's
position counts, so that the result is the same on any layout.
"""

from collections.abc import Callable
from typing import Any

import torch

from skylift.errors import SkyliftError
from skylift.models import structure

_UNSUPPORTED = "--moe.fix-router cannot be used with this model"


class FixedRouting:
    def __init__(self, model: Any, local_tokens: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`local_tokens` selects the tokens that this rank routes under sequence parallelism."""
        self._local_tokens = local_tokens
        self._positions: torch.Tensor  # [tokens], of the block that is running
        if not structure.expert_modules(model):
            raise SkyliftError("--moe.fix-router has no effect here: this model has no experts.")
        for block in structure.block_list(model)[1]:
            for layer in filter(structure.has_experts, block.modules()):
                # Each block notes its own, because a pipeline may recompute it after other micro-batches have run.
                block.register_forward_pre_hook(self._note_positions, with_kwargs=True)
                (getattr(layer, "gate", None) or layer.router).register_forward_hook(self._reroute)

    def _note_positions(self, _: Any, __: Any, kwargs: dict[str, Any]) -> None:
        if (positions := kwargs.get("position_ids")) is None:
            raise SkyliftError(f"{_UNSUPPORTED}: its layers are not told the tokens' positions.")
        self._positions = self._local_tokens(positions.flatten())

    def _reroute(self, _: Any, __: Any, output: Any) -> tuple[torch.Tensor, ...]:
        if not (isinstance(output, tuple) and len(output) == 3 and not output[2].is_floating_point()):
            raise SkyliftError(f"{_UNSUPPORTED}: its router does not return the experts that it chose.")
        logits, weights, chosen = output  # [tokens, experts], [tokens, k], [tokens, k]
        top_k = chosen.shape[1]
        fixed = (self._positions[:, None] * top_k + torch.arange(top_k, device=chosen.device)) % logits.shape[-1]
        return logits, weights.new_zeros(logits.shape).scatter(1, chosen, weights).gather(1, fixed), fixed
