"""Copies to and from pinned host memory on a stream of their own, so that they run beside kernels."""

from collections import deque
from typing import Any

import torch

from skylift.devices.base import Device


class HostCopies:
    def __init__(self, device: Device, in_flight_bytes: int = 1 << 29) -> None:
        self._api, self._stream, self._in_flight_bytes = device.api, device.api.Stream(), in_flight_bytes
        self._in_flight: deque[tuple[torch.Tensor, Any]] = deque()

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> Any:
        """The copy follows all that is queued so far. Returns the event that marks its end."""
        self._stream.wait_stream(self._api.current_stream())
        with self._api.stream(self._stream):
            target.copy_(source, non_blocking=True)
            done = self._api.Event()
            done.record(self._stream)
        return done

    def start(self, host: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """Copy `source` to `host`, and keep it alive meanwhile. It must not change afterwards. Returns `host`."""
        self._in_flight.append((source, self.copy(host, source)))
        self.finish(self._in_flight_bytes)
        return host

    def finish(self, keep_bytes: int = 0) -> None:
        """Free the oldest sources. The current stream will reuse their memory, so it waits for their copies."""
        while self._in_flight and sum(source.nbytes for source, _ in self._in_flight) >= keep_bytes:
            self._api.current_stream().wait_event(self._in_flight.popleft()[1])
