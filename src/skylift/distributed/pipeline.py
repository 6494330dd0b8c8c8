"""Running a step's micro-batches through this rank's stages: one after another, or on a schedule of torch's."""

from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule

from skylift.distributed.mesh import Mesh
from skylift.distributed.stage import PassHooks, Stage

_SCHEDULES = {
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero-bubble": "ScheduleInterleavedZeroBubble",
    "dualpipev": "ScheduleDualPipeV",
}
_WIRE_STEP = 64  # rows: so that steps of like size use one schedule and its buffers


class Runner:
    def __init__(self, stages: dict[int, Stage], mesh: Mesh) -> None:
        self.stages, self.mesh = stages, mesh
        self._sharded = [x for stage in stages.values() for x in stage.modules() if isinstance(x, FSDPModule)]

    def run(self, task: PassHooks) -> None:
        """Forward and, with gradients enabled, backward."""
        self._run(task)
        for module in self._sharded:  # a pass without a backward leaves weights gathered, which would go stale
            module.reshard()

    def _run(self, task: PassHooks) -> None:
        (stage,) = self.stages.values()
        stage.begin(task)
        for left in reversed(range(len(task.batches))):
            if isinstance(stage, FSDPModule):
                stage.set_requires_all_reduce(not left)  # replicas meet once a step
            loss = stage()
            if torch.is_grad_enabled():
                loss.backward()


class _Stage(pipelining.PipelineStage):
    """Without a backward pass, torch's V-shaped schedules still hand a gradient between a rank's two stages."""

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """This greeting opens a device's links. gloo has none to open, and torch 2.9 sends it in the wrong type."""
        greetings = [] if self.device.type == "cpu" else super()._get_init_p2p_neighbors_ops()
        for greeting in greetings:
            greeting.tensor = greeting.tensor.float().reshape(1)
        return greetings

    def get_local_bwd_output(self, *args: Any, **kwargs: Any) -> Any:
        return super().get_local_bwd_output(*args, **kwargs) if self.has_backward else None

    def set_local_bwd_input(self, *args: Any, **kwargs: Any) -> None:
        if self.has_backward:
            super().set_local_bwd_input(*args, **kwargs)


class Pipeline(Runner):
    """torch wants one shape for all that passes between stages. Only that is padded: no filler is computed."""

    def __init__(self, stages: dict[int, Stage], mesh: Mesh, schedule: str, count: int) -> None:
        super().__init__(stages, mesh)
        self._name, self._count = schedule, count
        self._shapes: tuple[Any, ...] = ()
        self._schedule: Any = None

    def _run(self, task: PassHooks) -> None:
        longest = max(len(batch.tokens) for batch in task.batches) // self.mesh.tp.size
        wire, learning = -(-longest // _WIRE_STEP) * _WIRE_STEP, torch.is_grad_enabled()
        shapes = len(task.batches), wire, task.load_shape, learning
        if shapes != self._shapes:
            self._schedule = None  # its buffers go first
            self._shapes, self._schedule = shapes, self._build(*shapes)
        for stage in self.stages.values():
            stage.begin(task, wire)
        # The stages know their micro-batches, so these only tell the schedule how many there are.
        tickets = torch.zeros(len(task.batches), device=self.mesh.device)
        inputs = [tickets] if 0 in self.stages else []
        self._schedule.step(*inputs, target=tickets if learning and self._count - 1 in self.stages else None)

    def _build(self, batches: int, wire: int, load_shape: tuple[int, ...] | None, learning: bool) -> Any:
        stages = []
        for index, stage in self.stages.items():
            shapes = [((wire, stage.width), stage.dtype), *([(load_shape, torch.float32)] if load_shape else [])]
            passed = tuple(torch.empty(x, dtype=kind, device="meta", requires_grad=learning) for x, kind in shapes)
            ticket = (torch.empty(1, device="meta"),)
            ends = ticket if stage.first else passed, ticket if stage.last else passed
            stages.append(_Stage(stage, index, self._count, self.mesh.device, *ends, group=self.mesh.pp.group))
        kind = getattr(pipelining, _SCHEDULES[self._name])
        loss = (lambda output, _: output.sum()) if learning else None
        return kind(stages[0] if self._name == "1f1b" else stages, batches, loss_fn=loss, scale_grads=False)
