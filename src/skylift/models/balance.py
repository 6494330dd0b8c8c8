"""Keeping a mixture of experts balanced, by the family's own rule.

A router with a correction bias (DeepSeek-V3, arXiv:2408.15664) has it moved once a step, against the counts of the
whole step. Other routers get the Switch loss (arXiv:2101.03961) as transformers computes it, one sequence at a time:
over a pack it would be a product of two means, and so depend on the packing. Under both rules a shared token counts
once for each sequence that has it.
"""

from functools import partial
from typing import Any

import torch

from skylift.batching.batch import Batch
from skylift.errors import SkyliftError
from skylift.models.seams import expert_modules
from skylift.ops.experts import count

BIAS = "e_score_correction_bias"


def _biased_layers(model: Any) -> list[tuple[Any, Any]]:
    """(experts, the module that holds their router's bias) for each layer that has both."""
    layers = []
    for block in model.modules():
        if hasattr(block, "experts") and (experts := expert_modules(block.experts)):
            layers += [(experts[0], module) for module in block.modules() if hasattr(module, BIAS)]
    return layers


def resolved_rule(model: Any, aux_weight: float | None, bias_rate: float | None, lora: bool) -> tuple[Any, Any]:
    """The two strengths, each None if this model has no such rule."""
    biased = bool(_biased_layers(model))
    own_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    recorded = any("router_logits" in (getattr(x, "_can_record_outputs", None) or ()) for x in model.modules())
    has_loss = not biased and own_weight is not None and recorded and bool(expert_modules(model))
    if aux_weight is not None and not has_loss:
        raise SkyliftError("--moe.aux-weight has no effect here: this model has no auxiliary balancing loss.")
    if bias_rate is not None and not biased:
        raise SkyliftError("--moe.bias-rate has no effect here: this model's routers have no balancing bias.")
    if bias_rate and lora:
        raise SkyliftError("--moe.bias-rate cannot be used with LoRA: an adapter does not store the routers' bias.")
    if has_loss and aux_weight is None:
        aux_weight = own_weight
    if biased and bias_rate is None:
        bias_rate = 0.0 if lora else 0.001
    return aux_weight, bias_rate


def auxiliary_loss(router_logits: list[torch.Tensor], batch: Batch, top_k: int) -> torch.Tensor:
    """The sum, over the batch's sequences, of each one's balancing loss."""
    experts = router_logits[0].shape[-1]
    chances = votes = router_logits[0].new_zeros((len(batch.tokens), experts), dtype=torch.float32)
    for logits in router_logits:
        layer = logits.float().softmax(dim=-1)
        choices = layer.topk(top_k, dim=-1).indices
        chances, votes = chances + layer, votes.scatter_add(1, choices, torch.ones_like(layer))

    def per_sequence(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(len(batch.sequences), x.shape[1]).index_add(0, batch.owners, x[batch.places])

    rows = per_sequence(torch.ones_like(votes[:, :1])) * len(router_logits)
    return experts * (per_sequence(chances) / rows * per_sequence(votes) / rows).sum()


class BiasBalancer:
    def __init__(self, model: Any, rate: float) -> None:
        self._rate = rate
        self._layers = _biased_layers(model) if rate else []
        self.counts = [
            torch.zeros_like(getattr(holder, BIAS), dtype=torch.int64).flatten() for _, holder in self._layers
        ]
        self._choices: list[list[torch.Tensor]] = [[] for _ in self._layers]
        for (experts, _), seen in zip(self._layers, self._choices, strict=True):
            experts.register_forward_pre_hook(partial(_record, seen))

    def count(self, batch: Batch) -> None:
        """Add the choices that the training pass on `batch` has just made to this step's counts."""
        if self._layers:
            repeats = count(batch.places[:, None], len(batch.tokens))
            for counts, seen in zip(self.counts, self._choices, strict=True):
                counts += count(torch.cat(seen), len(counts), repeats)
                seen.clear()

    @torch.no_grad()
    def step(self, skipped: torch.Tensor) -> None:
        for (_, holder), counts in zip(self._layers, self.counts, strict=True):
            bias = getattr(holder, BIAS)
            direction = torch.sign(counts.sum() - counts * len(counts))  # mean - count, in whole numbers
            bias += (direction * ~skipped * self._rate).view_as(bias)
            counts.zero_()


@torch.compiler.disable
def _record(seen: list[torch.Tensor], _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    if torch.is_grad_enabled():
        seen.append(inputs[1].flatten(0, -2))
