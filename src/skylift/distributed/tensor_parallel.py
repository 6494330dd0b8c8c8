"""Tensor and sequence parallelism (arXiv:1909.08053, 2205.05198), on plain local tensors.

Between blocks each rank has its own tokens. An attention or an MLP gathers all the tokens, computes its own heads or
columns, and reduce-scatters the result. The embedding and the head are divided by vocabulary.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from skylift.distributed.collectives import Axis
from skylift.distributed.layout import ShardSpec
from skylift.distributed.tensor_plans import Plan, plans, sizes
from skylift.errors import SkyliftError
from skylift.models import hf_compat
from skylift.models.lora import unwrapped
from skylift.region import even_spans

Parts = tuple[tuple[range, ...], ...]
Cuts = dict[nn.Parameter, ShardSpec]


def divide(model: Any, axis: Axis, head: nn.Module | None) -> Cuts:
    """Make the model's modules work on their parts, and say which parts those are. No weight changes its shape yet."""
    if any("lora_magnitude" in name for name, _ in model.named_parameters()):
        raise SkyliftError("--parallel.tp cannot divide a DoRA adapter, whose norms span whole rows. Leave it out.")
    specs: Cuts = {}
    for module, plan in plans(model, axis.size).items():
        specs |= _apply(module, plan, axis)
    embedding = model.get_input_embeddings()
    vocabulary = tuple((span,) for span in even_spans(unwrapped(embedding).num_embeddings, axis.size))
    for name, x in embedding.named_parameters():
        if "lora_embedding_B" not in name:
            specs[x] = ShardSpec(tuple(x.shape), int("lora_embedding_A" in name), vocabulary)
    return specs | (_columns(head, vocabulary) if head else {})


def _apply(module: Any, plan: Plan, axis: Axis) -> Cuts:
    specs: Cuts = {}
    share = plan.shares[axis.index]
    for name, sections in plan.columns.items():
        specs |= _columns(getattr(module, name), parts := plan.spans(sections), axis.index)
        if plan.row is None:
            getattr(module, name).register_forward_hook(partial(_gather_columns, axis, [len(x) for (x,) in parts]))
    for name in plan.vectors:
        vector = getattr(module, name)
        specs[vector] = ShardSpec(tuple(vector.shape), 0, plan.spans([len(vector)]))
    for name in plan.counts:
        setattr(module, name, getattr(module, name) * len(share) // plan.units)
    for name, groups in plan.groups.items():
        getattr(module, name).register_forward_hook(partial(_one_group, share.start * groups // plan.units, groups))
        module.num_key_value_groups = len(share)
    if plan.row:
        specs |= _rows(getattr(module, plan.row), plan.spans([sizes(getattr(module, plan.row))[0]]), axis.size)
    module.register_forward_pre_hook(partial(_gather_tokens, axis), with_kwargs=True)
    module.register_forward_hook(partial(_return_tokens, axis.scatter if plan.row else axis.own))
    return specs


def _owned(layer: nn.Module) -> list[tuple[str, Any, nn.Parameter]]:
    """(name, the module that has it, parameter): of the layer and of what LoRA has put around it."""
    return [(name, layer.get_submodule(name.rpartition(".")[0]), x) for name, x in layer.named_parameters()]


def _columns(layer: nn.Module, parts: Parts, index: int = 0) -> Cuts:
    specs = {}
    for name, owner, x in _owned(layer):
        if "lora_A" not in name:
            specs[x] = ShardSpec(tuple(x.shape), x.ndim - 1 if hasattr(owner, "nf") else 0, parts)
        for attribute in {"nf", "in_channels", "out_channels", "groups"} & vars(owner).keys():
            setattr(owner, attribute, sum(map(len, parts[index])))
    return specs


def _rows(layer: nn.Module, parts: Parts, ranks: int) -> Cuts:
    specs = {}
    for path, owner, x in _owned(layer):
        if x.ndim == 1:
            owner.register_forward_pre_hook(partial(_share_bias, ranks))
            owner.register_forward_hook(_restore_bias, always_call=True)
        elif "lora_B" not in path:
            specs[x] = ShardSpec(tuple(x.shape), 0 if hasattr(owner, "nf") else 1, parts)
    return specs


def _share_bias(ranks: int, layer: Any, _: Any) -> None:
    """The outputs of all ranks will be summed. A correction afterwards would use the bias twice, which a pipeline that
    splits its backward pass cannot take."""
    vars(layer)["bias"] = layer._parameters["bias"] / ranks


def _restore_bias(layer: Any, *_: Any) -> None:
    vars(layer).pop("bias", None)


def _gather_tokens(axis: Axis, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return hf_compat.with_hidden(lambda x: axis.gather(x, -2), args, kwargs)


def _return_tokens(divide_tokens: Any, _: Any, __: Any, output: Any) -> Any:
    return hf_compat.with_result(lambda x: divide_tokens(x, -2), output)


def _one_group(group: int, groups: int, _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
    return output.unflatten(-1, (groups, -1))[..., group, :]


def _gather_columns(axis: Axis, widths: list[int], _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
    parts = axis.gather(F.pad(output, (0, max(widths) - output.shape[-1]))[None])
    return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], dim=-1)


class VocabularyPart(nn.Module):
    """An embedding of which this rank has one span of tokens."""

    def __init__(self, embedding: nn.Module, axis: Axis) -> None:
        super().__init__()
        self.embedding, self._axis = embedding, axis
        self._span = span = even_spans(unwrapped(embedding).num_embeddings, axis.size)[axis.index]
        for table in embedding.modules():
            if isinstance(table, nn.Embedding) and table.padding_idx is not None:
                table.padding_idx = table.padding_idx - span.start if table.padding_idx in span else None

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        own = (ids >= self._span.start) & (ids < self._span.stop)
        return self._axis.sum(self.embedding((ids - self._span.start) * own) * own[..., None])
