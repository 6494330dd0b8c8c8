"""The experts that the sampler chose for each token: how often the trainer's differ, or made the trainer's too.

Rounding can flip a near tie between two experts, which moves a token's probability far more than the rounding did.
Replaying the sampler's choice (arXiv:2510.11370) removes that, and leaves the router's weights to learn as before.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from skylift.data.batching.batch import Batch, Put
from skylift.errors import SkyliftError
from skylift.models.structure import expert_modules, has_experts


class _Forced(TorchFunctionMode):
    """Within a router, the top-k that picks the experts gives `choices`, wherever those are known."""

    def __init__(self, choices: torch.Tensor, experts: int) -> None:
        super().__init__()
        self._choices, self._experts, self.used = choices, experts, False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        picks = function in (torch.topk, torch.Tensor.topk) and args[0].shape == (len(self._choices), self._experts)
        if not picks:
            return result
        self.used, indices = True, torch.where(self._choices >= 0, self._choices, result.indices)
        return torch.return_types.topk((args[0].gather(1, indices), indices))


class Routing:
    def __init__(self, model: Any, replay: bool) -> None:
        self._known: torch.Tensor | None = None  # [this rank's tokens, layers, k], with -1 where nothing is
        self._counts: list[torch.Tensor] = []
        self._counting = False
        blocks = [x for x in model.modules() if has_experts(x)]
        for layer, block in enumerate(blocks):
            (experts,) = expert_modules(block.experts)
            experts.register_forward_pre_hook(partial(self._compare, layer))
            if replay:
                router: Any = getattr(block, "gate", None) or block.router
                router.register_forward_pre_hook(partial(self._force, layer, experts.num_experts))
                router.register_forward_hook(self._release, always_call=True)

    @contextmanager
    def expecting(self, batch: Batch, tokens: int, put: Put) -> Iterator[None]:
        """Around the forward pass over `batch`, of which this rank routes `tokens`. A recomputation is not counted."""
        self._expect(batch, tokens, put)
        self._counting = torch.is_grad_enabled()
        try:
            yield
        finally:
            self._counting = False
            self._known = self._known if torch.is_grad_enabled() else None

    def _expect(self, batch: Batch, tokens: int, put: Put) -> None:
        routes: list[Any] = [sequence.routes for sequence in batch.sequences]
        shape = next((x.shape[1:] for x in routes if x is not None), None)
        self._known = None
        if shape and not batch.forest.parts:
            rows = [np.full((len(sequence), *shape), -1) for sequence in batch.sequences]
            for row, known in zip(rows, routes, strict=True):
                row[: 0 if known is None else len(known)] = -1 if known is None else known
            listed = put(torch.from_numpy(np.concatenate(rows)))[batch.flat_indices]
            # A shared token has an entry from each of its sequences, and not all of those know.
            owner = listed.new_full((tokens,), -1).scatter_reduce_(
                0,
                batch.token_indices,
                torch.where(listed[:, 0, 0] >= 0, torch.arange(len(listed), device=listed.device), -1),
                "amax",
            )
            self._known = torch.cat([listed, listed.new_full((1, *shape), -1)])[owner]

    @torch.compiler.disable
    def _compare(self, layer: int, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if self._counting and self._known is not None:
            theirs, ours = (x.sort(dim=1).values for x in (self._known[:, layer], inputs[1]))
            known = theirs[:, 0] >= 0
            self._counts.append(torch.stack([((theirs != ours).any(dim=1) & known).sum(), known.sum()]))

    def _force(self, layer: int, experts: int, *_: Any) -> None:
        self._mode = None if self._known is None else _Forced(self._known[:, layer], experts).__enter__()

    def _release(self, _: Any, __: Any, output: Any) -> None:
        if self._mode:
            self._mode.__exit__(None, None, None)
            if output is not None and not self._mode.used:
                raise SkyliftError("--rl.replay-routing cannot be used: this router does not pick experts by top-k.")

    def pop_counts(self) -> dict[str, torch.Tensor]:
        """At the end of a step: choices that differed, and choices compared. The sampler may run next."""
        counts, self._counts, self._known = self._counts, [], None
        return (
            dict(zip(("routes_differing", "routes_compared"), torch.stack(counts).sum(0).float(), strict=True))
            if counts
            else {}
        )
