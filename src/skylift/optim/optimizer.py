"""The optimizer step: AdamW, optionally with Muon for the hidden matrices, on this rank's shards as plain tensors.

Gradient clipping and the skipping of a non-finite step happen inside the fused kernel where the device allows, so the
host does not wait for the gradient norm.
"""

from collections import defaultdict
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import nn

from skylift import torch_compat
from skylift.config import OptimConfig
from skylift.distributed.shards import Shards
from skylift.models.structure import body, expert_modules
from skylift.ops import adamw
from skylift.optim.gradient_store import GradientStore
from skylift.optim.muon import MatrixFunction, Muon
from skylift.optim.state_store import OptimizerStateStore, StoredMoment

BUCKET = 1 << 26  # how many weights have their moments restored at a time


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
        """With a `state_store`, the moments are on the device in fp32 only during the step, a bucket at a time.

        `lr_multiplier` maps a parameter's name to the factor on its learning rate. `dtype` is that of Muon's matmuls.
        """
        self._clip, self._shards, self._state_store = options.clip, shards, state_store
        self._device = shards.mesh.device
        self.gradient_store = GradientStore(shards) if options.gradients == "bf16" else None
        self._tensors = {name: shard.tensor.detach() for name, shard in shards.trainable.items()}
        self._names = {tensor: name for name, tensor in self._tensors.items()}
        self._stored: dict[str, dict[str, StoredMoment]] = {name: {} for name in self._tensors}
        hidden = _hidden_parameters(model) if options.name == "muon" else {}
        muon = []
        # Keyed by (weight decay, multiplier). torch needs one group even if Muon takes every parameter.
        grouped: dict[tuple[float, float], list[torch.Tensor]] = defaultdict(list, {(0.0, 1.0): []})
        for name, shard in shards.trainable.items():
            shape, tensor = shard.spec.shape, self._tensors[name]
            if len(shape) < 2 or name.endswith("bias"):
                grouped[0.0, lr_multiplier(name)].append(tensor)
            elif shard.parameter in hidden and (len(shape) == 2 or hidden[shard.parameter]) and min(shape[-2:]) > 1:
                muon.append(tensor)
            else:
                grouped[options.weight_decay, lr_multiplier(name)].append(tensor)
        groups = [{"params": x, "weight_decay": decay, "lr_multiplier": scale} for (decay, scale), x in grouped.items()]
        self._adamw = torch.optim.AdamW(groups, betas=(options.beta1, options.beta2), eps=options.eps, fused=True)
        self._optimizers: list[torch.optim.Optimizer] = [self._adamw]
        if muon:
            self._optimizers.append(
                Muon(muon, options.weight_decay, dtype, self._on_matrices, shards.mesh.replica.size)
            )
        self._owners = {x: owner for owner in self._optimizers for group in owner.param_groups for x in group["params"]}

    def _on_matrices(self, function: MatrixFunction, updates: dict[torch.Tensor, torch.Tensor]) -> None:
        self._shards.map_matrices(function, {self._names[tensor]: update for tensor, update in updates.items()})

    def step(self, lr: float, norm: torch.Tensor, skip: torch.Tensor, loss_scale: float = 1.0) -> None:
        """The gradients are still multiplied by `loss_scale`. Their `norm` is not. `skip` is a boolean scalar."""
        grads = {name: shard.grad for name, shard in self._shards.trainable.items() if shard.grad is not None}
        self.zero_grad()
        divisor = loss_scale * (((norm + 1e-6) / self._clip).clamp(min=1.0) if self._clip else torch.ones_like(norm))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_multiplier", 1.0)
            torch_compat.set_grad_scale(optimizer, divisor, skip.float())
        if not adamw.supports_grad_scale(self._device):  # The host has to skip and to clip.
            if skip:
                return
            if adamw_grads := [x for name, x in grads.items() if self._owners[self._tensors[name]] is self._adamw]:
                torch_compat.foreach_div_(adamw_grads, divisor)
            torch_compat.set_grad_scale(self._adamw, None, None)
            for group in self._adamw.param_groups:
                group["fused"], group["foreach"] = adamw.FUSED.usable(self._device, torch.float32), False
        for bucket in self._buckets(list(grads)):
            for name in bucket:
                tensor = self._tensors[name]
                tensor.data = self._shards.trainable[name].tensor.data  # FSDP may have moved it.
                tensor.grad = grads.pop(name).to(tensor.dtype)
                self._state_of(name).update({key: x.restore(self._device) for key, x in self._stored[name].items()})
            for optimizer in self._optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self._store(bucket)
        if self._state_store:
            self._state_store.finish()

    def zero_grad(self) -> None:
        for shard in self._shards.trainable.values():
            shard.parameter.grad = None
        if self.gradient_store:
            self.gradient_store.clear()

    def _buckets(self, names: list[str]) -> list[list[str]]:
        """Split by unsharded size, so that the ranks that run Muon's collectives together get the same buckets."""
        buckets: list[list[str]] = [[]]
        size = 0
        for name in names:
            if (self._state_store or self.gradient_store) and size >= BUCKET * self._shards.mesh.replica.size:
                buckets, size = [*buckets, []], 0
            buckets[-1].append(name)
            size += prod(self._shards.specs[name].shape)
        return buckets

    def store_state(self) -> None:
        """Move all the moments into the state store, if there is one."""
        self._store(list(self._tensors))
        if self._state_store:
            self._state_store.finish()

    def _store(self, names: list[str]) -> None:
        if not self._state_store:
            return
        for name in names:
            state, stored = self._state_of(name), self._stored[name]
            for key in state.keys() - {"step"}:
                moment = state.pop(key).to(self._device)
                stored[key] = self._state_store.store_moment(
                    moment, key == "exp_avg_sq", stored.get(key), state.get("step")
                )

    def state(self) -> dict[str, torch.Tensor]:
        """This rank's optimizer state in fp32, with keys such as "lm_head.weight/exp_avg"."""
        if self._state_store:
            self._state_store.device.api.synchronize()
        host = torch.device("cpu")
        stored = {f"{name}/{key}": x.restore(host) for name, state in self._stored.items() for key, x in state.items()}
        return stored | {f"{name}/{key}": x for name in self._tensors for key, x in self._state_of(name).items()}

    def allocate(self, state_keys: dict[str, list[str]]) -> None:
        """Allocate the state that a checkpoint lists for each parameter. One that never had a gradient has none."""
        for name, tensor in self._tensors.items():
            state, device = self._state_of(name), "cpu" if self._state_store else tensor.device
            for key in state_keys.get(self._shards.trainable[name].key, ()):
                state[key] = tensor.new_zeros(()) if key == "step" else torch.zeros_like(tensor, device=device)

    def _state_of(self, name: str) -> dict[str, torch.Tensor]:
        return self._owners[self._tensors[name]].state[self._tensors[name]]


def _hidden_parameters(model: Any) -> dict[torch.Tensor, bool]:
    """Map each parameter outside the embeddings and the head to whether it is a stack of experts' matrices."""
    experts = set(expert_modules(model))
    return {
        parameter: module in experts
        for module in body(model).modules()
        if not isinstance(module, nn.Embedding) and module is not model.get_output_embeddings()
        for parameter in module.parameters(recurse=False)
    }
