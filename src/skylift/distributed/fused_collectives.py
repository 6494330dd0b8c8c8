"""Tensor parallel's linear layers on kernels that overlap each matmul with its collective, without a compiler.

A module's input projections run as one matmul while its tokens are gathered, before the module itself starts. When it
then calls one of them, that layer hands over its columns of the result.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from skylift.distributed.tensor_plans import Plan
from skylift.models import structure
from skylift.ops import mc2
from skylift.ops.linear_cpu import is_plain_linear

# The modules whose input reaches these layers and nothing else, by their output layer.
_INPUT_LAYERS = {
    "o_proj": [{"q_proj", "k_proj", "v_proj"}],
    "down_proj": [{"gate_proj", "up_proj"}, {"gate_up_proj"}],
}


class _FusedLinear(nn.Linear):
    def __init__(self, layer: nn.Linear, kernels: mc2.Mc2) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias, self._kernels = layer.weight, layer.bias, kernels

    def _with_bias(self, output: torch.Tensor) -> torch.Tensor:
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _ColumnLinear(_FusedLinear):
    computed: tuple[torch.Tensor, torch.Tensor]  # the input that it expects, and its output for that

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        expected, output = vars(self).pop("computed")
        if x is not expected:
            raise RuntimeError("this model changes a layer's input before its projections. Drop --parallel.async-tp.")
        return self._with_bias(output)


class _RowLinear(_FusedLinear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._with_bias(self._kernels.linear_scatter(x.flatten(0, -2), self.weight)[None])


def can_fuse(module: nn.Module, plan: Plan, mlp_is_chunked: bool) -> bool:
    """Adapters stay unfused, as do uneven shares and sizes that the kernels do not take."""
    if set(plan.columns) not in _INPUT_LAYERS.get(plan.row or "", ()) or (mlp_is_chunked and plan.row == "down_proj"):
        return False
    row, *columns = layers = [getattr(module, name or "") for name in (plan.row, *plan.columns)]
    if not all(map(is_plain_linear, layers)) or len(set(map(len, plan.shares))) > 1:
        return False
    ranks = len(plan.shares)
    inner = row.out_features, row.in_features // ranks, sum(x.out_features for x in columns) // ranks
    return all(size in mc2.INNER_SIZES for size in inner)


def fuse(module: nn.Module, plan: Plan, kernels: mc2.Mc2) -> None:
    """The module then takes and gives this rank's own tokens, as [1, tokens, hidden]."""
    columns = {name: _ColumnLinear(getattr(module, name), kernels) for name in plan.columns}
    assert plan.row
    for name, layer in {**columns, plan.row: _RowLinear(getattr(module, plan.row), kernels)}.items():
        setattr(module, name, layer)
    module.register_forward_pre_hook(partial(_gather_and_project, kernels, list(columns.values())), with_kwargs=True)


def _gather_and_project(
    kernels: mc2.Mc2, layers: list[_ColumnLinear], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    def gather(x: torch.Tensor) -> torch.Tensor:
        weights = [layer.weight for layer in layers]
        output, gathered = (each[None] for each in kernels.gather_linear(x.flatten(0, -2), weights))
        for layer, columns in zip(layers, output.split(list(map(len, weights)), dim=-1), strict=True):
            layer.computed = gathered, columns
        return gathered

    return structure.map_hidden_input(gather, args, kwargs)
