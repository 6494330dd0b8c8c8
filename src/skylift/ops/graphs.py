"""CUDA graphs for the decoding pass, whose thousands of small kernels the host cannot launch fast enough."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from skylift.console import warn
from skylift.errors import first_line

Pass = Callable[[torch.Tensor], list[torch.Tensor]]


class Graphs:
    """One for each key. A pass must depend on nothing but its input and tensors that stay where they are."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self._graphs: dict[Hashable, tuple[Any, torch.Tensor, list[torch.Tensor]]] = {}
        self._pool: Any = None
        self.broken = False

    @staticmethod
    def available(api: Any) -> bool:
        return hasattr(api, "CUDAGraph")

    def run(self, key: Hashable, function: Pass, inputs: torch.Tensor) -> list[torch.Tensor]:
        if key in self._graphs:
            graph, fixed, outputs = self._graphs[key]
            fixed.copy_(inputs)
            graph.replay()
            return outputs
        expected = function(inputs)  # this also warms the kernels up. Running a pass twice writes the same cache
        try:
            if not self.broken:
                graph, fixed = self._api.CUDAGraph(), inputs.clone()
                self._pool = self._pool or self._api.graph_pool_handle()
                with self._api.graph(graph, pool=self._pool):
                    outputs = function(fixed)
                graph.replay()
                if not (outputs[0] - expected[0]).norm() <= 0.03 * expected[0].norm():
                    raise RuntimeError("its replay gives other logits")
                self._graphs[key] = graph, fixed, outputs
        except RuntimeError as error:  # such as a model that reads a value from the device
            self.broken = True
            warn(f"generation runs without CUDA graphs: {first_line(error)}")
        return expected
