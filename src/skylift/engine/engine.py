"""The engine of a language model: gradient accumulation over packed micro-batches, on any parallel layout."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from skylift.console import warn
from skylift.data.batching.batch import Batch
from skylift.data.batching.microbatches import MicrobatchSchedule, assign_microbatches
from skylift.data.batching.pack import Group, TokenBudget
from skylift.distributed.blocks import CompileSwitch
from skylift.distributed.pipeline import Runner
from skylift.distributed.stage import PassHooks, RouterLoad
from skylift.engine.base import BaseEngine, LocalMetrics, Objective
from skylift.engine.indexer import IndexerLoss
from skylift.engine.media import MediaEncoder, MediaPlan
from skylift.engine.neftune import Neftune
from skylift.engine.offload import ActivationOffload
from skylift.engine.outputs import ModelOutput
from skylift.engine.recorder import ModuleRecorder, first_non_finite
from skylift.errors import SkyliftError
from skylift.models import balance
from skylift.models.decoder import Decoder
from skylift.models.routing import Routing
from skylift.ops.head_reference import Head
from skylift.ops.linear_cpu import is_plain_linear
from skylift.region import Region, TensorShard
from skylift.types import Sample, Sequence

# Takes a micro-batch, the hidden states for it and for each layer of multi-token prediction, and the routers' load.
# Returns what to call `backward` on.
LastStage = Callable[[Batch, list[torch.Tensor], RouterLoad], torch.Tensor]


class RankOutOfMemory(Exception):
    """Raised on OOM in a multi-rank job.

    Peers may be blocked in a collective, so every rank has to restart from the last checkpoint with a smaller budget.
    """

    def __init__(self, tokens: int) -> None:
        super().__init__(f"this rank is out of memory. Start again with micro_tokens={tokens}.")
        self.tokens = tokens


@dataclass
class Plan:
    """The samples of one call on all ranks, and this rank's micro-batches of them."""

    groups: list[Group]  # the sequences of a group stay in one micro-batch
    budget: TokenBudget  # by which the micro-batches were cut
    batches: list[Batch]
    media: MediaPlan | None

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for group in self.groups for sequence in group]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def computed_tokens(self) -> int:
        """On this rank, where a shared prefix counts once."""
        return sum(batch.forest.tokens for batch in self.batches)


@dataclass(kw_only=True)
class Engine(BaseEngine):
    decoder: Decoder
    runner: Runner
    compile_switch: CompileSwitch
    balancer: balance.BiasBalancer
    router_losses: balance.RouterLosses
    budget: TokenBudget
    schedule: MicrobatchSchedule
    offload: ActivationOffload | None = None
    routing: Routing | None = None
    media: MediaEncoder | None = None
    neftune: Neftune | None = None
    mtp_weight: float = 0.0
    indexer: IndexerLoss | None = None

    @property
    def needs_whole_step(self) -> bool:
        return bool(self.router_losses.weights) or self.indexer is not None

    def plan(self, samples: list[Sample], keep_together: bool = False) -> Plan:
        groups: list[Group] = list(samples) if keep_together else [(x,) for sample in samples for x in sample]
        budget, media = self.budget, self.media.plan(groups) if self.media else None
        return Plan(groups, budget, assign_microbatches(groups, budget, self.schedule), media)

    def accumulate(self, plan: Plan, objective: Objective, step: list[Plan] | None = None) -> LocalMetrics:
        head, cp_tp, step = self._head_at(objective.temperature), self.mesh.cp_tp, step or [plan]
        sequences, tokens = sum(len(each.sequences) for each in step), sum(each.tokens for each in step)
        teacher = objective.teacher._as_teacher(plan, objective.temperature) if objective.teacher else lambda _: None
        totals: LocalMetrics = defaultdict(lambda: torch.zeros((), device=self.device.torch_device))

        def loss(batch: Batch, hidden: list[torch.Tensor], load: RouterLoad) -> torch.Tensor:
            with self.autocast():
                values = objective.evaluate(ModelOutput(batch, hidden[0], head, self.device, self.mesh, teacher(batch)))
                if batch.mtp:
                    outputs = (
                        ModelOutput(*x, head, self.device, self.mesh) for x in zip(batch.mtp, hidden[1:], strict=True)
                    )
                    values["mtp_loss"] = (
                        -torch.stack([x.total_logprob() for x in outputs]).mean() / objective.normalizer
                    )
            if load is not None:
                values |= self.router_losses.losses(cp_tp.all_reduce(load), sequences, tokens)
            # Ranks that share a micro-batch all compute its loss, so each counts a part of it.
            values = {name: value / cp_tp.size for name, value in values.items()}
            for name, value in values.items():
                totals[name] += value.detach()
            weights = self.router_losses.weights | {"mtp_loss": self.mtp_weight}
            return (values["loss"] + sum(x * values.get(name, 0.0) for name, x in weights.items())) * self.loss_scale

        with self.indexer.train_step(tokens, self.loss_scale, totals) if self.indexer else nullcontext():
            self._run(plan, loss)
        return dict(totals) | (self.routing.pop_counts() if self.routing else {})

    def _after_update(self, skipped: torch.Tensor) -> None:
        self.balancer.step(skipped, self.mesh.all_ranks.all_reduce)

    def zero_grad(self) -> None:
        super().zero_grad()
        self.balancer.reset_counts()

    def extra_state(self) -> list[TensorShard]:
        first, biases = self.mesh.world.rank == 0, balance.router_biases(self.decoder.model)
        return [TensorShard(f"model/{name}", bias, Region.whole(bias.shape), first) for name, bias in biases]

    def unsharded_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """What training changes, whole and on every rank, a tensor at a time."""
        for name, parameter in self.decoder.model.named_parameters():
            if parameter.requires_grad and name not in self.shards.ties:
                yield name, self.shards.all_gather(name)
        yield from balance.router_biases(self.decoder.model)

    @contextmanager
    def recording(self) -> Iterator[ModuleRecorder]:
        before, self.recorder = self.recorder, ModuleRecorder(self.decoder.model, self.shards)
        compiled, self.compile_switch.on = self.compile_switch.on, False  # Compiled blocks would not call its hooks.
        try:
            with self.recorder:
                yield self.recorder
        finally:
            self.recorder, self.compile_switch.on = before, compiled

    def find_non_finite(self, run_step: Callable[[], LocalMetrics]) -> str | None:
        random = self.device.random_state()
        with self.recording() as recorder:
            self.reduce_gradients(run_step())
            self.zero_grad()
        self.device.set_random_state(random)
        return first_non_finite(recorder.all_reduce())

    def sequence_logprobs(self, sequences: list[Sequence]) -> torch.Tensor:
        """[sequences] the summed log-probability of each one's supervised tokens, on every rank."""
        return self._infer(sequences, lambda out: out.sum_by_sequence(out.logprobs), lambda _: 1, 1.0)

    def per_token(self, sequences: list[Sequence], name: str, temperature: float = 1.0) -> torch.Tensor:
        """[supervised tokens] the attribute `name` of `ModelOutput`, on every rank."""
        return self._infer(sequences, lambda out: getattr(out, name), lambda x: x.num_supervised, temperature)

    def top_logprobs(self, sequences: list[Sequence], k: int, temperature: float) -> torch.Tensor:
        """[supervised tokens, 2 * k] the highest log-probabilities, and then their tokens, on every rank."""

        def read(out: ModelOutput) -> torch.Tensor:
            return torch.cat(out.top_logprobs(k), dim=1).flatten()

        return self._infer(sequences, read, lambda x: 2 * k * x.num_supervised, temperature).view(-1, 2 * k)

    @torch.no_grad()
    def _infer(
        self,
        sequences: list[Sequence],
        read: Callable[[ModelOutput], torch.Tensor],
        length: Callable[[Sequence], int],
        temperature: float,
    ) -> torch.Tensor:
        """`read` gives `length` values for each sequence. One rank keeps those, so an all-reduce gathers them."""
        zero, head = torch.zeros(1, device=self.device.torch_device), self._head_at(temperature)
        results: dict[Sequence, torch.Tensor] = {}

        def collect(batch: Batch, hidden: list[torch.Tensor], _: RouterLoad) -> torch.Tensor:
            with self.autocast():
                values = read(ModelOutput(batch, hidden[0], head, self.device, self.mesh))
            if self.mesh.cp_tp.index == 0:
                results.update(zip(batch.sequences, values.split(list(map(length, batch.sequences))), strict=True))
            return zero

        plan = self.plan([Sample(dict.fromkeys(sequences))])
        self.retrying_on_oom(lambda: self._run(plan, collect), [plan])
        return self.mesh.all_ranks.all_reduce(torch.cat([results.get(x, zero).expand(length(x)) for x in sequences]))

    def check_can_teach(self, student: "Engine") -> None:
        """A teacher runs the student's micro-batches as they are."""
        own, theirs = self.decoder, student.decoder
        if own.head.vocabulary == 1:
            raise SkyliftError("the teacher is a reward model, which gives scores and not logits.")
        if student.budget.sharing and not own.can_share_prefixes:
            raise SkyliftError("this teacher cannot share prefixes. Give the student --share-prefixes false.")
        if self.mesh.world.size > 1 and bool(own.no_packing_reason) != bool(theirs.no_packing_reason):
            raise SkyliftError("only one of the teacher and the student packs sequences. Train them in one process.")
        if self.mesh.world.size > 1 and not (is_plain_linear(own.head.layer) or type(own.head.layer) is nn.Identity):
            raise SkyliftError(
                "the teacher's head has an adapter. Load it with lora=skylift.LoraConfig(), to merge that."
            )

    @torch.no_grad()
    def _as_teacher(self, plan: Plan, temperature: float) -> Callable[[Batch], tuple[Head, torch.Tensor]]:
        """Runs a student's micro-batches, so each rank gets the hidden states of just its own targets."""
        rows: dict[int, torch.Tensor] = {}

        def collect(batch: Batch, hidden: list[torch.Tensor], _: RouterLoad) -> torch.Tensor:
            rows[id(batch.sequences)] = hidden[0].index_select(0, batch.predicted.rows)
            return hidden[0].new_zeros(1, dtype=torch.float32)

        self._run(plan, collect)
        head = self._head_at(temperature)
        layer: Any = torch.no_grad()(head.layer.forward)  # the student's backward pass must leave no gradient here
        if self.mesh.world.size > 1 and isinstance(head.layer, nn.Linear):
            names = {x: name for name, x in self.decoder.model.named_parameters()}
            layer = partial(
                F.linear, **{leaf: self.shards.all_gather(names[x]) for leaf, x in head.layer.named_parameters()}
            )
        return lambda batch: (replace(head, layer=layer), rows[id(batch.sequences)])

    def _head_at(self, temperature: float) -> Head:
        head = self.decoder.head
        return replace(head, scale=head.scale / temperature, softcap=head.softcap and head.softcap / temperature)

    def retrying_on_oom(self, work: Callable[[], Any], plans: list[Plan]) -> Any:
        """If memory runs out, halve the token budget for good, pack the plans again, and repeat `work`."""
        while True:
            for plan in plans:
                if plan.budget != self.budget:
                    plan.budget, plan.batches = (
                        self.budget,
                        assign_microbatches(plan.groups, self.budget, self.schedule),
                    )
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                sizes = {x: len(group) for plan in plans for group in plan.groups for x in group}
                batches = [x for plan in plans for x in plan.batches if x.sequences]
                divisible = [x.forest.tokens for x in batches if len(x.sequences) > sizes[x.sequences[0]]]
                tokens = min(max(divisible, default=0), self.budget.tokens) // 2
                if not (tokens and self.device.is_out_of_memory(error)):
                    raise
                if self.mesh.world.size > 1:
                    raise RankOutOfMemory(tokens) from None
            warn(f"out of memory on {self.device.name()}. Going on with --micro-tokens {tokens}.")
            self.budget = replace(self.budget, tokens=tokens)
            gc.collect()
            self.device.release_cache()

    def _run(self, plan: Plan, last_stage: LastStage) -> None:
        training, batches, shape = torch.is_grad_enabled(), plan.batches, None
        if training and self.router_losses.weights:
            shape = self.router_losses.load_shape(max(len(batch.sequences) for batch in batches))

        def after_stage(batch: Batch, routers: list[torch.Tensor]) -> RouterLoad:
            self.mesh.world.heartbeat()
            self.balancer.count(batch)
            return self.router_losses.load(routers, batch, shape[0], self.mesh.cp_tp.all_reduce) if shape else None

        def compute_loss(batch: Batch, hidden: list[torch.Tensor], load: RouterLoad) -> torch.Tensor:
            if batch.sequences:
                return last_stage(batch, hidden, load).reshape(1).clone()
            # A micro-batch of padding gives every weight a zero gradient, since the other ranks will reduce theirs.
            with self.autocast():
                return self.decoder.head.logits(hidden[-1][:0]).sum()[None] + (
                    0.0 if load is None else 0.0 * load.sum()
                )

        encoded = self.media.with_features(plan.media, batches, self.autocast()) if self.media and plan.media else None
        with nullcontext() if training else self._eval_mode(), encoded or nullcontext(batches) as batches:
            on_device = [batch.moved(self.device.put) for batch in batches]
            self.runner.run(PassHooks(on_device, self._forward_context, shape, after_stage, compute_loss))

    @contextmanager
    def _forward_context(self, batch: Batch) -> Iterator[None]:
        offload = self.offload.offloading() if self.offload and torch.is_grad_enabled() else nullcontext()
        tokens = len(batch.tokens) // self.mesh.tp.size
        routing = self.routing.expecting(batch, tokens, self.device.put) if self.routing else nullcontext()
        indexer = self.indexer.forward_pass() if self.indexer else nullcontext()
        recorder = self.recorder.forward_pass(batch) if self.recorder and torch.is_grad_enabled() else nullcontext()
        noise = self.neftune.forward_pass(batch) if self.neftune else nullcontext()
        with self.autocast(), offload, routing, indexer, recorder, noise, self.balancer.recording_choices():
            yield

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        modules = [self.decoder.model, *(stage.body for stage in self.runner.stages.values())]
        modules += [self.decoder.media_encoders] if self.decoder.media_encoders else []
        training = self.decoder.model.training
        for module in modules:
            module.eval()
        try:
            yield
        finally:
            for module in modules:
                module.train(training)
