"""Activation offloading: tensors saved for the backward pass wait for it in pinned host memory.

Unlike torch's `save_on_cpu`, the copies run on a side stream, and the backward pass prefetches the next tensors.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from skylift import torch_compat
from skylift.devices import Device
from skylift.devices.host_copies import HostCopies

LEAST_BYTES = 1 << 20  # A smaller tensor is not worth the cost of its copies.
AHEAD_BYTES = 1 << 30  # At most this much is in flight, whether it is being offloaded or prefetched.


class _Offloaded:
    def __init__(self, host: torch.Tensor, previous: "_Offloaded | None") -> None:
        self.host = host
        self.previous = weakref.ref(previous) if previous else lambda: None  # Weak, so autograd can free it.
        self.prefetched: torch.Tensor | None = None
        self.ready: Any = None  # The event that marks the end of the prefetch.


class ActivationOffload:
    def __init__(self, device: Device) -> None:
        self._device, self._api = device, device.api
        self._copies = HostCopies(device, AHEAD_BYTES)

    @contextmanager
    def offloading(self) -> Iterator[None]:
        """Offload what one forward pass saves."""
        offloaded: dict[tuple[Any, ...], tuple[weakref.ref[torch.Tensor], _Offloaded]] = {}
        last: _Offloaded | None = None

        def pack(tensor: torch.Tensor) -> Any:
            nonlocal last
            base = torch_compat.view_base(tensor)
            if not self._should_offload(tensor, base):
                return tensor.detach()
            key = id(base), tensor.storage_offset(), tensor.shape, tensor.stride(), torch_compat.version_counter(tensor)
            if key not in offloaded or offloaded[key][0]() is not base:  # Several layers may save one input.
                last = _Offloaded(self._device.host_like(tensor), last)
                offloaded[key] = weakref.ref(base), last
                self._copies.start(last.host, tensor.detach())
            return offloaded[key][1]

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
                yield
        finally:
            self._copies.finish()
            offloaded.clear()
            last = None

    def _should_offload(self, tensor: torch.Tensor, base: torch.Tensor) -> bool:
        """Weights stay on the device anyway, and autocast caches its copies of them, so neither is offloaded."""
        sources = [node for node, _ in base.grad_fn.next_functions] if base.grad_fn else []
        is_weight = isinstance(base, nn.Parameter) or (
            "ToCopy" in type(base.grad_fn).__name__ and isinstance(getattr(sources[0], "variable", None), nn.Parameter)
        )
        return (
            type(tensor) is torch.Tensor
            and tensor.nbytes >= LEAST_BYTES
            and tensor.device.type == self._device.torch_device.type
            and not is_weight
            and torch.empty_like(tensor, device="meta").stride() == tensor.stride()  # A copy must keep the strides.
        )

    def _unpack(self, saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        upcoming, nbytes = saved, 0
        while upcoming and nbytes <= AHEAD_BYTES:
            if upcoming.prefetched is None:
                upcoming.prefetched = torch.empty_like(upcoming.host, device=self._device.torch_device)
                upcoming.ready = self._copies.copy(upcoming.prefetched, upcoming.host)
                # Even if the backward pass never uses it, its memory must not be reused until the copy has ended.
                weakref.finalize(upcoming, self._api.current_stream().wait_event, upcoming.ready)
            nbytes, upcoming = nbytes + upcoming.host.nbytes, upcoming.previous()
        self._api.current_stream().wait_event(saved.ready)
        return saved.prefetched
