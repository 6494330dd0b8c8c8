"""One optimizer step: the calls of `forward_backward` that it is made of, kept so that it can be replayed.

A step is replayed after an out-of-memory error, an fp16 overflow, or a fault in a fast kernel. That is safe because a
step that is not finite changes no weight.
"""

import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from skylift.engine.base import BaseEngine, LocalMetrics, Objective
from skylift.ops import kernels
from skylift.types import weighted_mean

_GROWTH_INTERVAL = 500  # steps without an overflow, after which the loss scale doubles
_MAX_LOSS_SCALE = 2.0**24


class Metrics(ChainMap[str, float]):
    """Named numbers that stay on the device until they are read. `|` and `|=` merge without reading them.

    `optim_step` fetches them all in one wait. Reading one before that is a collective, so every rank must do it.
    """

    count: float = 1.0  # what they are means over

    def __or__(self, other: Any) -> Any:
        """A plain dict, once nothing in it is left on the device."""
        merged = Metrics({}, *(other.maps if isinstance(other, Metrics) else [dict(other)]), *self.maps)
        return merged if any(isinstance(x, _OnDevice) and not x.ready() for x in merged.maps) else dict(merged)

    __ior__ = __or__

    def __repr__(self) -> str:
        return repr(dict(self))

    @staticmethod
    def mean(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
        """The mean of each metric. The results of `evaluate` are weighted by what each was normalised by."""
        return weighted_mean(parts)


@dataclass(frozen=True, eq=False)
class _OnDevice(Mapping[str, float]):
    read: Callable[[], dict[str, float]]
    ready: Callable[[], bool]  # whether the values are final, and on the host

    def __getitem__(self, name: str) -> float:
        return self.read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.read())

    def __len__(self) -> int:
        return len(self.read())


@dataclass
class TrainerState:
    """The numbers of a trainer that a checkpoint keeps."""

    version: int = 0  # optimizer steps so far
    loss_scale: float = 2.0**16  # for fp16
    calm_steps: int = 0  # since the loss scale last changed


class OptimizerStep:
    def __init__(self, engine: BaseEngine, state: TrainerState) -> None:
        self._engine, self._state = engine, state
        self._calls: list[tuple[Any, Objective]] = []
        self._local: list[LocalMetrics] = []  # of the calls whose gradients have been accumulated
        self._values: list[dict[str, float]] = []  # of the calls that have been read
        self._scaled = engine.dtype == torch.float16

    def add(self, plan: Any, objective: Objective, may_continue: bool) -> Metrics:
        """`may_continue` is whether further calls may follow in this step."""
        index = len(self._calls)
        self._calls.append((plan, objective))
        if self._engine.needs_whole_step:
            self._discard()
        if not (may_continue and self._engine.needs_whole_step):
            try:
                self._accumulate()
            except BaseException:  # so that a notebook can go on after a mistake in a loss
                self._calls.pop()
                raise
        return Metrics({}, _OnDevice(lambda: self._read(index), lambda: not self._calls))  # type: ignore[arg-type]

    def finish(self, lr: float, diagnose: bool) -> tuple[dict[str, float], str | None]:
        """The whole step's metrics. If it had to be skipped, and with `diagnose`, also where it turned non-finite."""
        engine, state, where = self._engine, self._state, None
        while True:
            norm = engine.update(self._accumulate(), lr).get("grad_norm")
            values = self._fetch({} if norm is None else {"grad_norm": norm})
            if math.isfinite(values["loss"] + values["grad_norm"]):
                break
            self._local = []
            if self._scaled and math.isfinite(values["loss"]) and state.loss_scale > 1:
                state.loss_scale, state.calm_steps = state.loss_scale / 2, 0
            elif not any(engine.mesh.world.all_gather_object(kernels.recheck_finds_fault())):
                where = engine.find_non_finite(self._accumulate) if diagnose else None
                break
            if engine.recorder:
                engine.recorder.discard_update()
        if self._scaled:
            values["loss_scale"] = state.loss_scale
            state.calm_steps += 1
            if state.calm_steps == _GROWTH_INTERVAL:
                state.loss_scale, state.calm_steps = min(2 * state.loss_scale, _MAX_LOSS_SCALE), 0
        self._calls, self._local = [], []  # metrics that the user keeps must not keep the micro-batches alive
        return values, where

    @torch.enable_grad()
    def _accumulate(self) -> LocalMetrics:
        """Run the calls that have not run yet. Returns this rank's share of the whole loss."""
        engine, plans = self._engine, [plan for plan, _ in self._calls]
        engine.loss_scale = self._state.loss_scale if self._scaled else 1.0

        def work() -> None:
            try:
                for plan, objective in self._calls[len(self._local) :]:
                    self._local.append(engine.accumulate(plan, objective, plans))
            except BaseException:
                self._discard()
                raise

        engine.retrying_on_oom(work, plans)
        losses = [local["loss"] for local in self._local if "loss" in local]
        return {"loss": sum(losses[1:], losses[0])} if losses else {}

    def _discard(self) -> None:
        self._engine.zero_grad()
        self._local, self._values = [], []

    def _read(self, index: int) -> dict[str, float]:
        if index >= len(self._values):
            self._accumulate()
            self._fetch({})
        return self._values[index]

    def _fetch(self, more: LocalMetrics) -> dict[str, float]:
        """Bring every call's metrics to the host in one all-reduce. Returns their sums, and those of `more`."""
        engine, mesh = self._engine, self._engine.mesh
        local = {f"/{name}": value for name, value in more.items()}
        for index, ((plan, _), metrics) in enumerate(zip(self._calls, self._local, strict=True)):
            # The count travels as two small numbers, so that its sum is exact in fp32.
            parts = divmod(plan.computed_tokens if mesh.pp.index == mesh.cp_tp.index == 0 else 0, 1024)
            high, low = engine.device.put(torch.tensor(parts, dtype=torch.float32))
            local |= {f"{index}/{name}": x for name, x in (metrics | {"/high": high, "/low": low}).items()}
        groups: dict[str, dict[str, float]] = {"": {}}
        for key, value in engine.all_reduce(local).items():
            owner, _, name = key.partition("/")
            groups.setdefault(owner, {"loss": 0.0})[name] = value
        self._values, totals = [groups[str(index)] for index in range(len(self._calls))], Counter[str]()
        for (plan, _), values in zip(self._calls, self._values, strict=True):
            computed = int(1024 * values.pop("/high") + values.pop("/low"))
            values |= {"tokens": plan.tokens, "computed_tokens": computed}
            totals.update(values)
        step = {**totals, **groups[""]}
        for values in (step, *self._values):
            differing, compared = values.pop("routes_differing", 0), values.pop("routes_compared", 0)
            values |= {"routing_mismatch": differing / compared} if compared else {}
        return step
