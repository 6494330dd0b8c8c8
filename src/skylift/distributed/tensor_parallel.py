"""Tensor and sequence parallelism (arXiv:1909.08053, 2205.05198), on plain local tensors.

Between blocks each rank holds its own slice of the tokens. An attention or an MLP all-gathers the tokens, computes its
own heads or columns, and reduce-scatters the result. The embedding and the head are vocabulary-parallel.
"""

from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from skylift import torch_compat
from skylift.console import warn
from skylift.distributed import fused_collectives
from skylift.distributed.collectives import Axis
from skylift.distributed.layout import ShardSpec
from skylift.distributed.tensor_plans import Plan, features, plans
from skylift.errors import SkyliftError
from skylift.models import structure
from skylift.models.hf_compat import unwrap_peft
from skylift.ops.mc2 import Mc2
from skylift.ops.norm import RmsNorm
from skylift.ops.precision import compute_dtype
from skylift.region import even_spans

Parts = tuple[tuple[range, ...], ...]
Specs = dict[nn.Parameter, ShardSpec]


def apply_tensor_parallel(
    model: Any,
    axis: Axis,
    head: nn.Module | None,
    kernels: Mc2 | None = None,
    mlp_chunk: int = 0,
    splits_tokens: bool = True,
) -> Specs:
    """Add the collectives to the model's modules, and return how each weight is sharded. None is resized yet.

    With `kernels`, the collectives are fused with their matmuls wherever those allow it. Without `splits_tokens`
    there is no sequence parallelism: every rank has all the tokens, and all the head's logits.
    """
    if any("lora_magnitude" in name for name, _ in model.named_parameters()):
        raise SkyliftError("--parallel.tp cannot divide a DoRA adapter, whose norms span whole rows. Leave it out.")
    specs: Specs = {}
    planned = plans(model, axis.size)
    fused = {x for x, plan in planned.items() if kernels and fused_collectives.can_fuse(x, plan, bool(mlp_chunk))}
    if kernels and len(fused) < len(planned):
        warn(f"--parallel.async-tp overlaps {len(fused)} of {len(planned)} modules. Its kernels do not take the rest.")
    for module, plan in planned.items():
        specs |= _apply(module, plan, axis, kernels if module in fused else None, splits_tokens)
    embedding = model.get_input_embeddings()
    vocabulary = tuple((span,) for span in even_spans(unwrap_peft(embedding).num_embeddings, axis.size))
    for name, x in embedding.named_parameters():
        if "lora_embedding_B" not in name:
            specs[x] = ShardSpec(tuple(x.shape), int("lora_embedding_A" in name), vocabulary)
    if head and not splits_tokens:
        head.register_forward_hook(partial(_gather_columns, axis, [len(x) for (x,) in vocabulary]))
    return specs | (_column_parallel(head, vocabulary) if head else {})


def _apply(module: Any, plan: Plan, axis: Axis, kernels: Mc2 | None, splits_tokens: bool) -> Specs:
    specs: Specs = {}
    share = plan.shares[axis.index]
    for name, sections in plan.columns.items():
        layer, parts = module.get_submodule(name), plan.spans(sections)
        specs |= _column_parallel(layer, parts, axis.index)
        if plan.row is None:
            layer.register_forward_hook(partial(_gather_columns, axis, [len(x) for (x,) in parts]))
    for name in plan.vectors + plan.wide_norms:
        member = attrgetter(name)(module)
        for x in member.parameters() if isinstance(member, nn.Module) else [member]:
            size = x.numel()  # Kimi-Linear has one of shape [1, 1, heads, 1].
            specs[x] = ShardSpec(tuple(x.shape), x.shape.index(size), plan.spans([size]))
    for name in plan.wide_norms:
        for path, norm in list(module.get_submodule(name).named_modules(prefix=name)):  # peft may hold two copies
            if "weight" in dict(norm.named_parameters(recurse=False)):
                module.set_submodule(path, _ShardedRmsNorm(norm, axis))
    for name in plan.counts:
        setattr(module, name, getattr(module, name) * len(share) // plan.units)
    for name, heads in plan.kv_heads.items():
        getattr(module, name).register_forward_hook(partial(_select_kv_head, share.start * heads // plan.units, heads))
        module.num_key_value_groups = len(share)
    if plan.row:
        layer = getattr(module, plan.row)
        specs |= _row_parallel(layer, plan.spans([features(layer)[0]]), axis.size)
    if kernels:
        fused_collectives.fuse(module, plan, kernels)
        return specs
    if not splits_tokens:
        if plan.row:
            module.register_forward_hook(partial(_scatter_tokens, lambda x, _: axis.all_reduce(x)))
        return specs
    module.register_forward_pre_hook(partial(_gather_tokens, axis), with_kwargs=True)
    module.register_forward_hook(partial(_scatter_tokens, axis.reduce_scatter if plan.row else axis.local_chunk))
    return specs


def _parameters_of(layer: nn.Module) -> list[tuple[str, Any, nn.Parameter]]:
    """(name, owning module, parameter) for each parameter of the layer and of its LoRA wrapper."""
    return [(name, layer.get_submodule(name.rpartition(".")[0]), x) for name, x in layer.named_parameters()]


def _column_parallel(layer: nn.Module, parts: Parts, index: int = 0) -> Specs:
    """Shard a layer by output features. `nf` marks GPT-2's Conv1D, whose weight is transposed."""
    specs = {}
    for name, owner, x in _parameters_of(layer):
        if "lora_A" not in name:
            specs[x] = ShardSpec(tuple(x.shape), x.ndim - 1 if hasattr(owner, "nf") else 0, parts)
        for attribute in {"nf", "in_channels", "out_channels", "groups"} & vars(owner).keys():
            setattr(owner, attribute, sum(map(len, parts[index])))
    return specs


def _row_parallel(layer: nn.Module, parts: Parts, ranks: int) -> Specs:
    """Shard a layer by input features."""
    specs = {}
    for path, owner, x in _parameters_of(layer):
        if x.ndim == 1:
            owner.register_forward_pre_hook(partial(_scale_bias, ranks))
            owner.register_forward_hook(_restore_bias, always_call=True)
        elif "lora_B" not in path:
            specs[x] = ShardSpec(tuple(x.shape), 0 if hasattr(owner, "nf") else 1, parts)
    return specs


def _scale_bias(ranks: int, layer: Any, _: Any) -> None:
    """Each rank adds 1/ranks of the bias, since the outputs will be summed.

    Correcting the sum afterwards would use the bias twice, which zero-bubble pipeline schedules do not allow.
    """
    vars(layer)["bias"] = torch_compat.registered_parameter(layer, "bias") / ranks


def _restore_bias(layer: Any, *_: Any) -> None:
    vars(layer).pop("bias", None)


def _gather_tokens(axis: Axis, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """They travel in the dtype that the matmuls will read, even if the residual stream is in fp32."""
    return structure.map_hidden_input(lambda x: axis.all_gather(x.to(compute_dtype(x)), -2), args, kwargs)


def _scatter_tokens(scatter: Any, _: Any, __: Any, output: Any) -> Any:
    return structure.map_hidden_output(lambda x: scatter(x, -2), output)


def _select_kv_head(head: int, heads: int, _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
    return output.unflatten(-1, (heads, -1))[..., head, :]


def _gather_columns(axis: Axis, widths: list[int], _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
    parts = axis.all_gather(F.pad(output, (0, max(widths) - output.shape[-1]))[None])
    return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], dim=-1)


class _ShardedRmsNorm(nn.Module):
    """An RMSNorm over features of which this rank has a part. The ranks all-reduce one number for each token."""

    def __init__(self, norm: Any, axis: Axis) -> None:
        """`norm` is the model's own or our fused one, and its weight is still whole."""
        super().__init__()
        self.weight, self._width, self._axis = norm.weight, len(norm.weight), axis
        self._eps = norm.eps if isinstance(norm, RmsNorm) else norm.variance_epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        exact = x.float()
        variance = self._axis.all_reduce(exact.square().sum(dim=-1, keepdim=True)) / self._width
        return self.weight * (exact * torch.rsqrt(variance + self._eps)).to(x.dtype)


class VocabParallelEmbedding(nn.Module):
    """An embedding of which this rank holds one span of the vocabulary. Other ids give zeros until the all-reduce."""

    def __init__(self, embedding: nn.Module, axis: Axis) -> None:
        super().__init__()
        self.embedding, self._axis = embedding, axis
        self._span = span = even_spans(unwrap_peft(embedding).num_embeddings, axis.size)[axis.index]
        for table in embedding.modules():
            if isinstance(table, nn.Embedding) and table.padding_idx is not None:
                table.padding_idx = table.padding_idx - span.start if table.padding_idx in span else None

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        own = (ids >= self._span.start) & (ids < self._span.stop)
        return self._axis.all_reduce(self.embedding((ids - self._span.start) * own) * own[..., None])
