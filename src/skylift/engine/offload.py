"""Activations parked in pinned host memory between the forward and the backward pass.

Copies run on a stream of their own. Going backward, the tensors that come next are fetched while one is in use.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from skylift.devices import Device

LEAST_BYTES = 1 << 20  # a smaller copy costs more than its memory is worth
AHEAD_BYTES = 1 << 30  # how much may be on its way, in either direction


class _Parked:
    def __init__(self, host: torch.Tensor, before: "_Parked | None") -> None:
        self.host = host
        self.before = weakref.ref(before) if before else lambda: None  # autograd frees each as it is done with it
        self.back: torch.Tensor | None = None
        self.arrived: Any = None


class ActivationOffload:
    def __init__(self, device: Device) -> None:
        self._device, self._api = device, device.api
        self._stream = self._api.Stream()

    @contextmanager
    def parking(self) -> Iterator[None]:
        """Around one forward pass."""
        leaving: deque[tuple[torch.Tensor, Any]] = deque()
        known: dict[tuple[Any, ...], tuple[weakref.ref[torch.Tensor], _Parked]] = {}
        last: _Parked | None = None

        def let_go(keep_bytes: int) -> None:
            """A tensor's memory may be used again only after its copy."""
            while sum(tensor.nbytes for tensor, _ in leaving) > keep_bytes:
                self._api.current_stream().wait_event(leaving.popleft()[1])

        def pack(tensor: torch.Tensor) -> Any:
            nonlocal last
            base = tensor if tensor._base is None else tensor._base
            if not self._is_worth_parking(tensor, base):
                return tensor.detach()
            key = id(base), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor._version
            if key not in known or known[key][0]() is not base:  # several layers save one input
                last = _Parked(self._device.host_like(tensor), last)
                known[key] = weakref.ref(base), last
                leaving.append((tensor, self._copy(last.host, tensor.detach())))
                let_go(AHEAD_BYTES)
            return known[key][1]

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
                yield
        finally:
            let_go(0)
            known.clear()
            last = None

    def _is_worth_parking(self, tensor: torch.Tensor, base: torch.Tensor) -> bool:
        sources = [node for node, _ in base.grad_fn.next_functions] if base.grad_fn else []
        is_weight = isinstance(base, nn.Parameter) or (
            "ToCopy" in type(base.grad_fn).__name__ and isinstance(getattr(sources[0], "variable", None), nn.Parameter)
        )
        return (
            type(tensor) is torch.Tensor
            and tensor.nbytes >= LEAST_BYTES
            and tensor.device.type == self._device.torch_device.type
            and not is_weight
            and torch.empty_like(tensor, device="meta").stride() == tensor.stride()  # or it would come back changed
        )

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> Any:
        self._stream.wait_stream(self._api.current_stream())
        with self._api.stream(self._stream):
            target.copy_(source, non_blocking=True)
            done = self._api.Event()
            done.record(self._stream)
        return done

    def _unpack(self, parked: Any) -> torch.Tensor:
        if isinstance(parked, torch.Tensor):
            return parked
        coming, ahead = parked, 0
        while coming and ahead <= AHEAD_BYTES:
            if coming.back is None:
                coming.back = torch.empty_like(coming.host, device=self._device.torch_device)
                coming.arrived = self._copy(coming.back, coming.host)
                # If it is never asked for, its memory must still wait for the copy.
                weakref.finalize(coming, self._api.current_stream().wait_event, coming.arrived)
            ahead, coming = ahead + coming.host.nbytes, coming.before()
        self._api.current_stream().wait_event(parked.arrived)
        return parked.back
