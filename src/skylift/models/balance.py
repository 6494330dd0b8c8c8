"""Keeping a mixture of experts balanced, by the family's own rule.

A router with a correction bias (DeepSeek-V3, arXiv:2408.15664) has it moved once a step, against the counts of the
whole step. Other routers get the Switch loss (arXiv:2101.03961) as transformers computes it, one sequence at a time:
over a pack it would be a product of two means, and so depend on the packing. Under both rules a shared token counts
once for each sequence that has it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from skylift.data.batching.batch import Batch
from skylift.errors import SkyliftError
from skylift.models.hf_compat import expert_modules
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


def biases(model: Any) -> list[tuple[str, torch.Tensor]]:
    """The buffers that balancing changes, by name."""
    return [(name, x) for name, x in model.named_buffers() if name.endswith(BIAS)]


def load_shape(model: Any, sequences: int) -> tuple[int, ...]:
    return max(sequences, 1), 2, getattr(first := expert_modules(model)[0], "num_experts", len(first.down_proj))


def load(router_logits: list[torch.Tensor], batch: Batch, top_k: int, shape: tuple[int, ...]) -> torch.Tensor:
    """[sequences, 2, experts] each one's summed probabilities and votes. These add up over tokens and layers."""
    total = torch.zeros(shape, device=batch.tokens.device)
    layers = [logits.float().softmax(dim=-1) for logits in router_logits]
    if not layers:
        return total
    choices = torch.cat([layer.topk(top_k, dim=-1).indices for layer in layers], dim=1)
    votes = torch.zeros_like(layers[0]).scatter_add(1, choices, torch.ones_like(choices, dtype=torch.float32))
    return total.index_add(0, batch.owners, torch.stack([sum(layers[1:], layers[0]), votes], dim=1)[batch.places])


def auxiliary_loss(loads: torch.Tensor, top_k: int) -> torch.Tensor:
    """The sum, over the sequences of `loads`, of each one's balancing loss."""
    chances, votes = loads[:, 0], loads[:, 1].detach()
    rows = votes.sum(dim=1, keepdim=True) / top_k
    return loads.shape[-1] * (chances / rows * votes / rows).sum()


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

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Around a forward pass. What a recomputation has chosen since the last one does not count again."""
        for seen in self._choices:
            seen.clear()
        yield

    def forget(self) -> None:
        for counts in self.counts:
            counts.zero_()

    def count(self, batch: Batch) -> None:
        """Add the choices that the training pass on `batch` has just made to this step's counts."""
        for counts, seen in zip(self.counts, self._choices, strict=True):
            if seen:
                counts += count(torch.cat(seen)[batch.places], len(counts))
                seen.clear()

    @torch.no_grad()
    def step(self, skipped: torch.Tensor, over_ranks: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> None:
        totals = over_ranks(torch.stack(self.counts)) if self.counts else ()
        for (_, holder), total in zip(self._layers, totals, strict=True):
            bias = getattr(holder, BIAS)
            direction = torch.sign(total.sum() - total * len(total))  # mean - count, in whole numbers
            bias += (direction * ~skipped * self._rate).view_as(bias)
        self.forget()


@torch.compiler.disable
def _record(seen: list[torch.Tensor], _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    if torch.is_grad_enabled():
        seen.append(inputs[1].flatten(0, -2))
