"""The optimizer step. Clipping, and skipping a non-finite step, happen on the device, so the host never waits."""

from typing import Any

import torch
from torch import nn

from skylift.config import OptimConfig
from skylift.engine.muon import Muon
from skylift.models.seams import body, expert_modules


class Optimizer:
    def __init__(self, model: Any, options: OptimConfig, dtype: torch.dtype) -> None:
        self._clip = options.clip
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for_muon = _hidden_matrices(model) if options.name == "muon" else set()
        matrices = {x for name, x in self.parameters.items() if x.ndim >= 2 and not name.endswith("bias")}
        muon = [x for x in self.parameters.values() if x in matrices and x in for_muon]
        decayed = [x for x in self.parameters.values() if x in matrices and x not in for_muon]
        plain = [x for x in self.parameters.values() if x not in matrices]
        groups = [{"params": decayed, "weight_decay": options.weight_decay}, {"params": plain, "weight_decay": 0.0}]
        self._parts: list[Any] = [
            torch.optim.AdamW(groups, betas=(options.beta1, options.beta2), eps=options.eps, fused=True),
            *([Muon(muon, options.weight_decay, dtype)] if muon else []),
        ]
        self._owners = {x: part for part in self._parts for group in part.param_groups for x in group["params"]}

    def gradient_norm(self) -> torch.Tensor:
        grads = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        return torch.nn.utils.get_total_norm(grads, foreach=True)

    def step(self, lr: float, norm: torch.Tensor, skip: torch.Tensor) -> None:
        divisor = ((norm + 1e-6) / self._clip).clamp(min=1.0) if self._clip else torch.ones_like(norm)
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = lr
            # The protocol between torch's fused optimizers and its gradient scaler.
            part.grad_scale, part.found_inf = divisor, skip.float()
            part.step()
            part.zero_grad()

    def state(self) -> dict[str, torch.Tensor]:
        """Keyed "parameter name/slot"."""
        return {
            f"{name}/{slot}": tensor
            for name, parameter in self.parameters.items()
            for slot, tensor in self._slots(parameter).items()
        }

    def allocate(self, keys: list[str]) -> None:
        """Make room for a checkpoint's `state`. A parameter that never had a gradient has none."""
        for key in keys:
            name, _, slot = key.rpartition("/")
            parameter = self.parameters[name]
            empty = torch.zeros((), device=parameter.device) if slot == "step" else torch.zeros_like(parameter)
            self._slots(parameter)[slot] = empty

    def _slots(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return self._owners[parameter].state[parameter]


def _hidden_matrices(model: Any) -> set[torch.Tensor]:
    """What Muon is for: not the embeddings, the head or convolution filters."""
    experts = set(expert_modules(model))
    return {
        parameter
        for module in body(model).modules()
        if not isinstance(module, nn.Embedding) and module is not model.get_output_embeddings()
        for parameter in module.parameters(recurse=False)
        if (parameter.ndim == 2 or module in experts) and min(parameter.shape[-2:]) > 1
    }
