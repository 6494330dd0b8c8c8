"""Running a step's micro-batches through this rank's stages: by gradient accumulation, or on a pipeline schedule."""

from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule

from skylift.distributed.mesh import Mesh
from skylift.distributed.stage import PassHooks, Stage
from skylift.distributed.world import World
from skylift.torch_compat import PipelineStageFixes

_SCHEDULES = {
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero-bubble": "ScheduleInterleavedZeroBubble",
    "dualpipev": "ScheduleDualPipeV",
}
_PAD_MULTIPLE = 64  # tokens; padding to a multiple lets steps of similar size reuse one schedule and its buffers


class Runner:
    """Gradient accumulation on a single stage: each micro-batch runs forward and backward in turn."""

    def __init__(self, stages: dict[int, Stage], mesh: Mesh) -> None:
        self.stages, self.mesh = stages, mesh
        self._sharded = [x for stage in stages.values() for x in stage.modules() if isinstance(x, FSDPModule)]

    def run(self, hooks: PassHooks) -> None:
        """Run every micro-batch forward and, if gradients are enabled, backward."""
        self._run(hooks)
        for module in self._sharded:  # a forward-only pass leaves weights all-gathered, and they would go stale
            module.reshard()

    def _run(self, hooks: PassHooks) -> None:
        (stage,) = self.stages.values()
        stage.begin(hooks)
        for left in reversed(range(len(hooks.batches))):
            if isinstance(stage, FSDPModule):
                stage.set_requires_all_reduce(not left)  # replicas all-reduce only once a step
                stage.set_reshard_after_backward(not left, recurse=False)  # the embedding is needed again at once
            loss = stage()
            if torch.is_grad_enabled():
                loss.backward()


class _PipelineStage(PipelineStageFixes, pipelining.PipelineStage):
    """Tells the watchdog when this rank computes. For the rest of a schedule, it is waiting for its neighbours."""

    world: World

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self.world.in_p2p(self.group, waiting=False):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self.world.in_p2p(self.group, waiting=False):
            return super().backward_one_chunk(*args, **kwargs)


class Pipeline(Runner):
    """torch's schedules need one shape for all that passes between stages. Only that is padded, never the compute."""

    def __init__(self, stages: dict[int, Stage], mesh: Mesh, schedule: str, count: int) -> None:
        super().__init__(stages, mesh)
        self._name, self._count = schedule, count
        self._shapes: tuple[Any, ...] = ()
        self._schedule: Any = None

    def _run(self, hooks: PassHooks) -> None:
        longest = max(len(batch.tokens) for batch in hooks.batches) // self.mesh.tp.size
        padded, training = -(-longest // _PAD_MULTIPLE) * _PAD_MULTIPLE, torch.is_grad_enabled()
        shapes = len(hooks.batches), padded, hooks.load_shape, training
        if shapes != self._shapes:
            self._schedule = None  # free its buffers before the new ones are made
            self._shapes, self._schedule = shapes, self._build(*shapes)
        for stage in self.stages.values():
            stage.begin(hooks, padded)
        # The stages already have their micro-batches, so this dummy input only tells the schedule how many there are.
        dummy = torch.zeros(len(hooks.batches), device=self.mesh.device)
        inputs = [dummy] if 0 in self.stages else []
        with self.mesh.world.in_p2p(self.mesh.pp.group):
            self._schedule.step(*inputs, target=dummy if training and self._count - 1 in self.stages else None)
        # A zero-bubble schedule assigns `.grad` itself, with whatever strides the backward pass gave it. Fused
        # optimizers read a weight and its gradient in memory order, and do not check that the two agree.
        for weight in (x for stage in self.stages.values() for x in stage.parameters()):
            if weight.grad is not None and weight.grad.stride() != weight.stride():
                weight.grad = torch.empty_like(weight).copy_(weight.grad)

    def _build(self, batches: int, padded: int, load_shape: tuple[int, ...] | None, training: bool) -> Any:
        stages = []
        for index, stage in self.stages.items():
            shapes = [((padded, stage.width), stage.dtype), *([(load_shape, torch.float32)] if load_shape else [])]
            hidden = tuple(torch.empty(x, dtype=kind, device="meta", requires_grad=training) for x, kind in shapes)
            dummy = (torch.empty(1, device="meta"),)
            examples = dummy if stage.first else hidden, dummy if stage.last else hidden
            stages.append(
                _PipelineStage(stage, index, self._count, self.mesh.device, *examples, group=self.mesh.pp.group)
            )
            stages[-1].world = self.mesh.world
        kind = getattr(pipelining, _SCHEDULES[self._name])
        loss = (lambda output, _: output.sum()) if training else None
        return kind(stages[0] if self._name == "1f1b" else stages, batches, loss_fn=loss, scale_grads=False)
