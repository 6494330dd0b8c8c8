"""Copies to pinned host memory on a stream of their own, so that they run beside kernels and copies to the device."""

from collections import deque
from typing import Any

import torch

from skylift.devices.base import Device

_IN_FLIGHT_BYTES = 1 << 29


class HostCopies:
    def __init__(self, device: Device) -> None:
        self._api, self._stream = device.api, device.api.Stream()
        self._in_flight: deque[tuple[torch.Tensor, Any]] = deque()

    def start(self, host: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """The copy follows all that is queued so far. `source` must not change afterwards. Returns `host`."""
        self._stream.wait_stream(self._api.current_stream())
        with self._api.stream(self._stream):
            host.copy_(source, non_blocking=True)
            done = self._api.Event()
            done.record(self._stream)
        self._in_flight.append((source, done))
        self.finish(_IN_FLIGHT_BYTES)
        return host

    def finish(self, keep_bytes: int = 0) -> None:
        """Free the oldest sources. The current stream will reuse their memory, so it waits for their copies."""
        while self._in_flight and sum(source.nbytes for source, _ in self._in_flight) >= keep_bytes:
            self._api.current_stream().wait_event(self._in_flight.popleft()[1])
