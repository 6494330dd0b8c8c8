"""Muon (Jordan et al. 2024), with updates scaled to AdamW's size (arXiv:2502.16982) so that one rate serves both.

torch's own Muon takes no stack of experts, and iterates in bf16 even where that is slow.
"""

from collections.abc import Iterable
from typing import Any

import torch

MOMENTUM = 0.95
_A, _B, _C = 3.4445, -4.7750, 2.0315


def orthogonalised(matrices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Five Newton-Schulz steps on each of [..., rows, columns]."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if tall else matrices).to(dtype)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = _A * x + (_B * gram + _C * gram @ gram) @ x
    return (x.mT if tall else x).to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Like torch's fused optimizers, it divides gradients by `grad_scale` and does nothing if `found_inf` is set."""

    grad_scale: torch.Tensor
    found_inf: torch.Tensor

    def __init__(self, parameters: Iterable[torch.Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        go = 1 - self.found_inf
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                grad = (parameter.grad / self.grad_scale).nan_to_num_(0.0, 0.0, 0.0)
                if "momentum" not in self.state[parameter]:
                    self.state[parameter]["momentum"] = torch.zeros_like(parameter)
                momentum = self.state[parameter]["momentum"].lerp_(grad, go * (1 - MOMENTUM))
                update = orthogonalised(grad.lerp_(momentum, MOMENTUM), self._dtype).nan_to_num_(0.0, 0.0, 0.0)
                update.mul_(0.2 * max(parameter.shape[-2:]) ** 0.5).add_(parameter, alpha=group["weight_decay"])
                parameter.sub_(update.mul_(go * group["lr"]))
