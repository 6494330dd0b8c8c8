"""MoE load balancing, by the family's own rule.

A router with a correction bias (auxiliary-loss-free balancing, arXiv:2408.15664) has it updated once a step, from the
token counts of the whole step. Other routers get the Switch auxiliary loss (arXiv:2101.03961) as transformers computes
it, but for each sequence: it is a product of two means, so over a pack it would depend on the packing. Under both
rules, a token of a shared prefix counts once for each sequence that has it.

Two more losses are on request, both as Megatron has them and summed over the layers: DeepSeek-V3's sequence-wise loss
(arXiv:2412.19437, equations 17 to 20), and the router z-loss (arXiv:2202.08906).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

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


def has_routers(model: Any) -> bool:
    """Whether it has routers whose logits can be had."""
    return bool(expert_modules(model)) and hf_compat.outputs_router_logits(model)


def resolve_balancing(model: Any, aux_weight: float | None, bias_rate: float | None, lora: bool) -> tuple[Any, Any]:
    """Resolve (auxiliary loss weight, bias update rate). Each is None if this model does not balance that way."""
    biased = bool(_biased_layers(model))
    default_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    has_loss = has_routers(model) and not biased and default_weight is not None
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


@dataclass(frozen=True)
class RouterLosses:
    """The losses on the routers' logits. A micro-batch's `load` is added up over its stages and its ranks first."""

    weights: dict[str, float]  # by the losses' names in the metrics. None is zero.
    experts: int = 0
    top_k: int = 0
    is_sigmoid: bool = False  # whether a router scores by sigmoids, and not by a softmax

    @classmethod
    def of(cls, model: Any, aux: float, seq_aux: float, z: float) -> "RouterLosses":
        weights = {name: x for name, x in (("aux_loss", aux), ("seq_aux_loss", seq_aux), ("z_loss", z)) if x}
        if not weights:
            return cls({})
        first, config = expert_modules(model)[0], model.config.get_text_config()
        is_sigmoid = bool(_biased_layers(model)) or config.model_type == "lfm2_moe"
        return cls(weights, getattr(first, "num_experts", len(first.down_proj)), config.num_experts_per_tok, is_sigmoid)

    def load_shape(self, sequences: int) -> tuple[int, int]:
        return max(sequences, 1), 2 * self.experts + 2

    def load(self, router_logits: list[Tensor], batch: Batch, sequences: int, all_reduce: Any) -> Tensor:
        """For each sequence: its summed router probabilities, its token counts, and its part of the other two losses.

        `router_logits` has [tokens, experts] for each layer. `all_reduce` sums over the ranks that share the batch.
        """
        rows, width = self.load_shape(sequences)
        if not router_logits:
            return torch.zeros(rows, width, device=batch.tokens.device)
        logits = torch.stack(router_logits, dim=1).float()  # [tokens, layers, experts]

        def by_sequence(x: Tensor) -> Tensor:
            return x.new_zeros(rows, *x.shape[1:]).index_add(0, batch.sequence_indices, x[batch.token_indices])

        def hits(scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).scatter(2, scores.topk(self.top_k).indices, 1.0)

        switch, seq_aux, z = logits.new_zeros(rows, width - 2), logits.new_zeros(rows), logits.new_zeros(rows)
        if "aux_loss" in self.weights:
            probs = logits.softmax(dim=-1)
            switch = by_sequence(torch.cat([probs.sum(dim=1), hits(probs).sum(dim=1)], dim=1))
        if "seq_aux_loss" in self.weights:
            scores = logits.sigmoid() if self.is_sigmoid else logits.softmax(dim=-1)
            counts = all_reduce(by_sequence(hits(scores)))
            tokens = (counts.sum(dim=2, keepdim=True) / self.top_k).clamp(min=1)
            shares = by_sequence(scores / (scores.sum(dim=-1, keepdim=True) + 1e-20)) / tokens
            seq_aux = (counts / tokens * shares).sum(dim=(1, 2)) * self.experts / self.top_k
        if "z_loss" in self.weights:
            z = by_sequence(logits.logsumexp(dim=-1).square().sum(dim=1))
        return torch.cat([switch, seq_aux[:, None], z[:, None]], dim=1)

    def losses(self, load: Tensor, sequences: int, tokens: int) -> dict[str, Tensor]:
        """A micro-batch's part of each loss, in a step of so many sequences and tokens."""
        probs, hits, seq_aux, z = load.split([self.experts, self.experts, 1, 1], dim=1)
        rows = (hits.detach().sum(dim=1, keepdim=True) / self.top_k).clamp(min=1)
        switch = self.experts * (probs / rows * hits.detach() / rows).sum()
        values = {"aux_loss": switch / sequences, "seq_aux_loss": seq_aux.sum() / sequences, "z_loss": z.sum() / tokens}
        return {name: values[name] for name in self.weights}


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
