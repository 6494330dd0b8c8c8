"""CUDA graphs for the decoding pass, whose thousands of small kernels the host cannot launch fast enough."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from skylift.console import warn
from skylift.errors import first_line


class GraphCache:
    """One CUDA graph for each key. A pass may depend only on its input and on tensors at fixed addresses."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self._graphs: dict[Hashable, tuple[Any, Tensor, list[Tensor]]] = {}
        self._pool: Any = None
        self.broken = False

    @staticmethod
    def available(api: Any) -> bool:
        return hasattr(api, "CUDAGraph")

    def clear(self) -> None:
        self._graphs, self._pool = {}, None

    def run(
        self, key: Hashable, function: Callable[..., list[Tensor]], inputs: Tensor, advanced: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Capturing runs `function` more than once. `advanced` are the tensors that each run would change again."""
        if key in self._graphs:
            graph, static_inputs, outputs = self._graphs[key]
            static_inputs.copy_(inputs)
            graph.replay()
            return outputs
        if self.broken:
            return function(inputs)
        before = [x.to("cpu", copy=True) for x in advanced]

        def rewind() -> None:
            for tensor, value in zip(advanced, before, strict=True):
                tensor.copy_(value)

        expected = function(inputs)  # This is also the warm-up.
        try:
            graph, static_inputs = self._api.CUDAGraph(), inputs.clone()
            self._pool = self._pool or self._api.graph_pool_handle()
            # By default any call to the device from another thread, such as the trainer's, would spoil the capture.
            with self._api.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                outputs = function(static_inputs)
            rewind()
            graph.replay()
            if not _is_close(outputs[0], expected[0]):
                raise RuntimeError("its replay gives other logits")
            self._graphs[key] = graph, static_inputs, outputs
        except RuntimeError as error:  # Capture fails if, for example, the model reads a value back to the host.
            self.broken = True
            warn(f"generation runs without CUDA graphs: {first_line(error)}")
            rewind()
            return function(inputs)
        return expected


def _is_close(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).norm() <= 0.03 * expected.norm())
