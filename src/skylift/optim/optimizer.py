"""The optimizer step. Clipping, and skipping a non-finite step, happen on the device where its kernel allows.

It works on the plain tensors that this rank stores, whatever mesh they are part of.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import nn

from skylift.config import OptimConfig
from skylift.distributed.shards import Shards
from skylift.models.hf_compat import body, expert_modules
from skylift.ops import adamw
from skylift.optim.muon import Function, Muon
from skylift.optim.state_store import Kept, OptimizerStateStore

BUCKET = 1 << 26  # weights whose moments are restored at a time


class Optimizer:
    def __init__(
        self,
        model: Any,
        shards: Shards,
        options: OptimConfig,
        dtype: torch.dtype,
        state_store: OptimizerStateStore | None,
        lr_multiplier: Callable[[str], float] = lambda _: 1.0,
    ) -> None:
        """With a `keeper`, the moments are in their plain form only during the step, a bucket at a time.

        `pace` gives each weight's learning rate, by its name, as a multiple of the step's.
        """
        self._clip, self._shards, self._state_store, self._device = (
            options.clip,
            shards,
            state_store,
            shards.mesh.device,
        )
        self._tensors = {name: shard.tensor.detach() for name, shard in shards.trainable.items()}
        self._names = {tensor: name for name, tensor in self._tensors.items()}
        self._kept: dict[str, dict[str, Kept]] = {name: {} for name in self._tensors}
        hidden = _hidden_parameters(model) if options.name == "muon" else {}
        muon = []
        alike: dict[tuple[float, float], list[torch.Tensor]] = {(0.0, 1.0): []}  # by decay and pace
        for name, shard in shards.trainable.items():
            shape, tensor = shard.spec.shape, self._tensors[name]
            if len(shape) < 2 or name.endswith("bias"):
                alike.setdefault((0.0, lr_multiplier(name)), []).append(tensor)
            elif shard.parameter in hidden and (len(shape) == 2 or hidden[shard.parameter]) and min(shape[-2:]) > 1:
                muon.append(tensor)
            else:
                alike.setdefault((options.weight_decay, lr_multiplier(name)), []).append(tensor)
        groups = [
            {"params": tensors, "weight_decay": key[0], "lr_multiplier": key[1]} for key, tensors in alike.items()
        ]
        self._adamw: Any = torch.optim.AdamW(groups, betas=(options.beta1, options.beta2), eps=options.eps, fused=True)
        self._parts: list[Any] = [self._adamw]
        if muon:
            self._parts.append(Muon(muon, options.weight_decay, dtype, self._on_matrices, shards.mesh.copy.size))
        self._owners = {x: part for part in self._parts for group in part.param_groups for x in group["params"]}

    def _on_matrices(self, function: Function, updates: dict[torch.Tensor, torch.Tensor]) -> None:
        self._shards.on_matrices(function, {self._names[tensor]: update for tensor, update in updates.items()})

    def step(self, lr: float, norm: torch.Tensor, skip: torch.Tensor, loss_scale: float = 1.0) -> None:
        """The gradients are `loss_scale` times too large, and `norm` is not."""
        grads = {name: shard.grad for name, shard in self._shards.trainable.items() if shard.grad is not None}
        self.zero_grad()
        divisor = loss_scale * (((norm + 1e-6) / self._clip).clamp(min=1.0) if self._clip else torch.ones_like(norm))
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = lr * group.get("lr_multiplier", 1.0)
            # The protocol between torch's fused optimizers and its gradient scaler.
            part.grad_scale, part.found_inf = divisor, skip.float()
        if not adamw.heeds_scale_and_skip(self._device):
            if skip:
                return
            torch._foreach_div_(
                [x for name, x in grads.items() if self._owner(name) is self._adamw] or [norm + 0], divisor
            )
            self._adamw.grad_scale = self._adamw.found_inf = None
            for group in self._adamw.param_groups:
                group["fused"], group["foreach"] = adamw.FUSED.usable(self._device, torch.float32), False
        for bucket in self._buckets(list(grads)):
            for name in bucket:
                tensor = self._tensors[name]
                tensor.data = self._shards.trainable[name].tensor.data  # FSDP may have moved it
                tensor.grad = grads.pop(name)
                self._slots(name).update({slot: x.restored(self._device) for slot, x in self._kept[name].items()})
            for part in self._parts:
                part.step()
                part.zero_grad()
            self.store_state(bucket)

    def zero_grad(self) -> None:
        for shard in self._shards.trainable.values():
            shard.parameter.grad = None

    def _buckets(self, names: list[str]) -> list[list[str]]:
        """By the whole weights' sizes, so that they are the same on the ranks that meet in Muon."""
        buckets: list[list[str]] = [[]]
        held = 0
        for name in names:
            if self._state_store and held >= BUCKET * self._shards.mesh.copy.size:
                buckets, held = [*buckets, []], 0
            buckets[-1].append(name)
            held += prod(self._shards.specs[name].shape)
        return buckets

    def store_state(self, names: list[str] | None = None) -> None:
        """Hand the plain moments to the keeper."""
        for name in (self._tensors if names is None else names) if self._state_store else ():
            slots, kept = self._slots(name), self._kept[name]
            for slot in slots.keys() - {"step"}:
                moment = slots.pop(slot).to(self._device)
                kept[slot] = self._state_store.keep(moment, slot == "exp_avg_sq", kept.get(slot))  # type: ignore[union-attr]

    def state(self) -> dict[str, torch.Tensor]:
        """In fp32, keyed "parameter name/slot"."""
        if self._state_store:
            self._state_store.device.api.synchronize()
        host = torch.device("cpu")
        kept = {f"{name}/{slot}": x.restored(host) for name, slots in self._kept.items() for slot, x in slots.items()}
        return kept | {f"{name}/{slot}": x for name in self._tensors for slot, x in self._slots(name).items()}

    def allocate(self, slots: dict[str, list[str]]) -> None:
        """Make room for the `slots` that a checkpoint has of each weight. One that never had a gradient has none."""
        for name, tensor in self._tensors.items():
            for slot in slots.get(self._shards.trainable[name].key, ()):
                place = "cpu" if self._state_store else tensor.device
                self._slots(name)[slot] = (
                    tensor.new_zeros(()) if slot == "step" else torch.zeros_like(tensor, device=place)
                )

    def _owner(self, name: str) -> Any:
        return self._owners[self._tensors[name]]

    def _slots(self, name: str) -> dict[str, torch.Tensor]:
        return self._owner(name).state[self._tensors[name]]


def _hidden_parameters(model: Any) -> dict[torch.Tensor, bool]:
    """Those outside the embeddings and the head, and whether each is a stack of experts and not of filters."""
    experts = set(expert_modules(model))
    return {
        parameter: module in experts
        for module in body(model).modules()
        if not isinstance(module, nn.Embedding) and module is not model.get_output_embeddings()
        for parameter in module.parameters(recurse=False)
    }
