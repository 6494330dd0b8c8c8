"""Measuring the memory of real tensors."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Alive(TorchDispatchMode):
    """The most bytes that ops' results hold at once, leaving out those marked as the host's."""

    def __init__(self, ignoring=()):
        """`ignoring` has tensors from before, such as weights, whose views would otherwise count."""
        super().__init__()
        self.sizes, self.peak = {id(x.untyped_storage()): 0 for x in ignoring if torch.is_tensor(x)}, 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if (
                isinstance(tensor, torch.Tensor)
                and not tensor.is_meta
                and id(tensor.untyped_storage()) not in self.sizes
            ):
                storage = tensor.untyped_storage()
                self.sizes[id(storage)] = 0 if "pin_memory" in (kwargs or {}) and self.hosting else storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result

    hosting = False
