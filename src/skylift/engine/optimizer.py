"""The optimizer step. Clipping, and skipping a non-finite step, happen on the device, so the host never waits.

It works on the plain tensors that this rank stores, whatever mesh they are part of.
"""

from typing import Any

import torch
from torch import nn

from skylift.config import OptimConfig
from skylift.engine.muon import Function, Muon
from skylift.models.seams import body, expert_modules
from skylift.parallel.shards import Shards


class Optimizer:
    def __init__(self, model: Any, shards: Shards, options: OptimConfig, dtype: torch.dtype) -> None:
        self._clip, self._shards = options.clip, shards
        self._tensors = {name: shard.tensor.detach() for name, shard in shards.trained.items()}
        self._names = {tensor: name for name, tensor in self._tensors.items()}
        hidden = _hidden_parameters(model) if options.name == "muon" else {}
        muon, decayed, plain = [], [], []
        for name, shard in shards.trained.items():
            shape, tensor = shard.cut.shape, self._tensors[name]
            if len(shape) < 2 or name.endswith("bias"):
                plain.append(tensor)
            elif shard.parameter in hidden and (len(shape) == 2 or hidden[shard.parameter]) and min(shape[-2:]) > 1:
                muon.append(tensor)
            else:
                decayed.append(tensor)
        groups = [{"params": decayed, "weight_decay": options.weight_decay}, {"params": plain, "weight_decay": 0.0}]
        self._parts: list[Any] = [
            torch.optim.AdamW(groups, betas=(options.beta1, options.beta2), eps=options.eps, fused=True),
            *([Muon(muon, options.weight_decay, dtype, self._on_matrices, shards.mesh.copy.size)] if muon else []),
        ]
        self._owners = {x: part for part in self._parts for group in part.param_groups for x in group["params"]}

    def _on_matrices(self, function: Function, updates: dict[torch.Tensor, torch.Tensor]) -> None:
        self._shards.on_matrices(function, {self._names[tensor]: update for tensor, update in updates.items()})

    def step(self, lr: float, norm: torch.Tensor, skip: torch.Tensor) -> None:
        for name, shard in self._shards.trained.items():
            tensor = self._tensors[name]
            tensor.data = shard.tensor.data  # FSDP may have moved it
            tensor.grad, shard.parameter.grad = shard.grad, None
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
        return {f"{name}/{slot}": tensor for name in self._tensors for slot, tensor in self._slots(name).items()}

    def allocate(self, slots: dict[str, list[str]]) -> None:
        """Make room for the `slots` that a checkpoint has of each weight. One that never had a gradient has none."""
        for name, tensor in self._tensors.items():
            for slot in slots.get(self._shards.trained[name].key, ()):
                self._slots(name)[slot] = tensor.new_zeros(()) if slot == "step" else torch.zeros_like(tensor)

    def _slots(self, name: str) -> dict[str, torch.Tensor]:
        return self._owners[self._tensors[name]].state[self._tensors[name]]


def _hidden_parameters(model: Any) -> dict[torch.Tensor, bool]:
    """Those outside the embeddings and the head, and whether each is a stack of experts and not of filters."""
    experts = set(expert_modules(model))
    return {
        parameter: module in experts
        for module in body(model).modules()
        if not isinstance(module, nn.Embedding) and module is not model.get_output_embeddings()
        for parameter in module.parameters(recurse=False)
    }
