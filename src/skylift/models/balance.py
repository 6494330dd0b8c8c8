"""MoE load balancing, by the family's own rule.

A router with a correction bias (auxiliary-loss-free balancing, arXiv:2408.15664) has it updated once a step, from the
token counts of the whole step. Other routers get the Switch auxiliary loss (arXiv:2101.03961) as transformers computes
it, but for each sequence: it is a product of two means, so over a pack it would depend on the packing. Under both
rules, a token of a shared prefix counts once for each sequence that has it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from skylift.data.batching.batch import Batch
from skylift.errors import SkyliftError
from skylift.models import hf_compat
from skylift.models.structure import expert_modules
from skylift.ops.experts import tokens_per_expert

BIAS = "e_score_correction_bias"


def _biased_layers(model: Any) -> list[tuple[Any, Any]]:
    """(experts, the module that holds their router's bias) for each layer that has both."""
    layers = []
    for block in model.modules():
        if hasattr(block, "experts") and (experts := expert_modules(block.experts)):
            layers += [(experts[0], module) for module in block.modules() if hasattr(module, BIAS)]
    return layers


def resolve_balancing(model: Any, aux_weight: float | None, bias_rate: float | None, lora: bool) -> tuple[Any, Any]:
    """Resolve (auxiliary loss weight, bias update rate). Each is None if this model does not balance that way."""
    biased = bool(_biased_layers(model))
    default_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    has_routers = bool(expert_modules(model)) and hf_compat.outputs_router_logits(model)
    has_loss = has_routers and not biased and default_weight is not None
    if aux_weight is not None and not has_loss:
        raise SkyliftError("--moe.aux-weight has no effect here: this model has no auxiliary balancing loss.")
    if bias_rate is not None and not biased:
        raise SkyliftError("--moe.bias-rate has no effect here: this model's routers have no balancing bias.")
    if bias_rate and lora:
        raise SkyliftError("--moe.bias-rate cannot be used with LoRA: an adapter does not store the routers' bias.")
    if has_loss and aux_weight is None:
        aux_weight = default_weight
    if biased and bias_rate is None:
        bias_rate = 0.0 if lora else 0.001
    return aux_weight, bias_rate


def router_biases(model: Any) -> list[tuple[str, torch.Tensor]]:
    """The buffers that balancing changes, by name."""
    return [(name, x) for name, x in model.named_buffers() if name.endswith(BIAS)]


def router_load_shape(model: Any, sequences: int) -> tuple[int, ...]:
    return max(sequences, 1), 2, getattr(first := expert_modules(model)[0], "num_experts", len(first.down_proj))


def router_load(router_logits: list[torch.Tensor], batch: Batch, top_k: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Each sequence's summed router probabilities and token counts, [sequences, 2, experts].

    `router_logits` has [tokens, experts] for each layer. Results add up across context-parallel ranks and stages.
    """
    total = torch.zeros(shape, device=batch.tokens.device)
    layers = [logits.float().softmax(dim=-1) for logits in router_logits]
    if not layers:
        return total
    choices = torch.cat([layer.topk(top_k, dim=-1).indices for layer in layers], dim=1)
    hits = torch.zeros_like(layers[0]).scatter_add(1, choices, torch.ones_like(choices, dtype=torch.float32))
    return total.index_add(
        0, batch.sequence_indices, torch.stack([sum(layers[1:], layers[0]), hits], dim=1)[batch.token_indices]
    )


def auxiliary_loss(loads: torch.Tensor, top_k: int) -> torch.Tensor:
    """The sum of the sequences' balancing losses, from their `router_load`."""
    probs, hits = loads[:, 0], loads[:, 1].detach()
    rows = hits.sum(dim=1, keepdim=True) / top_k
    return loads.shape[-1] * (probs / rows * hits / rows).sum()


class BiasBalancer:
    def __init__(self, model: Any, rate: float) -> None:
        self._rate = rate
        self._layers = _biased_layers(model) if rate else []
        self.counts = [torch.zeros_like(getattr(x, BIAS), dtype=torch.int64).flatten() for _, x in self._layers]
        self._choices: list[list[torch.Tensor]] = [[] for _ in self._layers]
        for (experts, _), recorded in zip(self._layers, self._choices, strict=True):
            experts.register_forward_pre_hook(partial(_record, recorded))

    @contextmanager
    def recording_choices(self) -> Iterator[None]:
        """Wrap a forward pass. This drops the choices that activation checkpointing has recorded a second time."""
        for recorded in self._choices:
            recorded.clear()
        yield

    def reset_counts(self) -> None:
        for counts in self.counts:
            counts.zero_()

    def count(self, batch: Batch) -> None:
        """Add the routers' choices in the forward pass just run on `batch` to this step's token counts."""
        for counts, recorded in zip(self.counts, self._choices, strict=True):
            if recorded:
                counts += tokens_per_expert(torch.cat(recorded)[batch.token_indices], len(counts))
                recorded.clear()

    @torch.no_grad()
    def step(self, skipped: torch.Tensor, all_reduce: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> None:
        totals = all_reduce(torch.stack(self.counts)) if self.counts else ()
        for (_, router), total in zip(self._layers, totals, strict=True):
            bias = getattr(router, BIAS)
            direction = torch.sign(total.sum() - total * len(total))  # the sign of mean - count, exact in integers
            bias += (direction * ~skipped * self._rate).view_as(bias)
        self.reset_counts()


@torch.compiler.disable
def _record(recorded: list[torch.Tensor], _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    if torch.is_grad_enabled():
        recorded.append(inputs[1].flatten(0, -2))
