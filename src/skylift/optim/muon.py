"""Muon (Jordan et al. 2024), with updates scaled to AdamW's size (arXiv:2502.16982) so that one rate serves both.

torch's own Muon takes no stack of experts, and iterates in bf16 even where that is slow.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

MatrixFunction = Callable[[torch.Tensor], torch.Tensor]
MOMENTUM = 0.95
_A, _B, _C = 3.4445, -4.7750, 2.0315


def newton_schulz(matrices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Approximately orthogonalise each of `matrices` [..., rows, columns], in five steps computed in `dtype`."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if tall else matrices).to(dtype)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = _A * x + (_B * gram + _C * gram @ gram) @ x
    return (x.mT if tall else x).to(matrices.dtype)


def _apply_unsharded(function: MatrixFunction, updates: dict[torch.Tensor, torch.Tensor]) -> None:
    for update in updates.values():
        update.copy_(function(update))


class Muon(torch.optim.Optimizer):
    """Like torch's fused optimizers, it divides gradients by `grad_scale` and does nothing if `found_inf` is set.

    When parameters are shards, `on_matrices` gathers each update, applies a function to the full matrix, and writes
    this rank's shard back in place. It is given the updates of `group_size` parameters at a time.
    """

    grad_scale: torch.Tensor
    found_inf: torch.Tensor

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        weight_decay: float,
        dtype: torch.dtype,
        map_matrices: Callable[[MatrixFunction, dict[torch.Tensor, torch.Tensor]], None] = _apply_unsharded,
        group_size: int = 1,
    ) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype, self._on_matrices, self._group_size = dtype, map_matrices, group_size

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        enabled = 1 - self.found_inf  # A factor of 0 skips the step without a host wait.
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for start in range(0, len(parameters), self._group_size):
                updates = {x: self._nesterov_momentum(x, enabled) for x in parameters[start : start + self._group_size]}
                self._on_matrices(self._orthogonalise, updates)
                for parameter, update in updates.items():
                    parameter.sub_(update.add_(parameter, alpha=group["weight_decay"]).mul_(enabled * group["lr"]))

    def _nesterov_momentum(self, parameter: Any, enabled: torch.Tensor) -> torch.Tensor:
        grad = (parameter.grad / self.grad_scale).nan_to_num_(0.0, 0.0, 0.0)
        if "momentum" not in self.state[parameter]:
            self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        return grad.lerp_(self.state[parameter]["momentum"].lerp_(grad, enabled * (1 - MOMENTUM)), MOMENTUM)

    def _orthogonalise(self, matrices: torch.Tensor) -> torch.Tensor:
        update = newton_schulz(matrices, self._dtype).nan_to_num_(0.0, 0.0, 0.0)
        return update.mul_(0.2 * max(matrices.shape[-2:]) ** 0.5)
