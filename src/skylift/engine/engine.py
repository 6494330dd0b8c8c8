"""One step: every micro-batch forward and backward, then the update. Nothing here reads a value from the device."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from skylift.console import warn
from skylift.data.batching.batch import Batch
from skylift.data.batching.microbatches import MicrobatchSchedule, assign_microbatches
from skylift.data.batching.pack import Group, TokenBudget
from skylift.distributed.pipeline import Runner
from skylift.distributed.stage import PassHooks, RouterLoad
from skylift.engine.indexer import IndexerLoss
from skylift.engine.learner import Learner
from skylift.engine.media import MediaPass, Share
from skylift.engine.offload import ActivationOffload
from skylift.engine.outputs import BatchOutputs
from skylift.engine.recorder import ModuleRecorder, first_non_finite
from skylift.losses.base import Objective, Terms
from skylift.models import balance
from skylift.models.decoder import Decoder
from skylift.models.routing import Routing
from skylift.ops.head_plain import Head
from skylift.region import Region, TensorShard
from skylift.types import Sample, Sequence

T = TypeVar("T")


class RankOutOfMemory(Exception):
    """One of several ranks has run out of memory. The others cannot go back, so all must start again."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens  # the budget to try


@dataclass
class Step:
    """A step's samples, and this rank's micro-batches of them."""

    samples: list[Sample]
    groups: list[Group]
    budget: TokenBudget  # by which the batches were cut
    batches: list[Batch]
    size: int  # what its loss is a mean over
    media: Share | None

    @property
    def tokens(self) -> int:
        return sum(len(sequence) for sample in self.samples for sequence in sample)

    @property
    def computed_tokens(self) -> int:
        return sum(batch.forest.tokens for batch in self.batches)


@dataclass(kw_only=True)
class Engine(Learner):
    decoder: Decoder
    head: Head  # the decoder's or, for RL, that at the sampling temperature
    runner: Runner
    objective: Objective
    balancer: balance.BiasBalancer
    aux_weight: float
    budget: TokenBudget
    schedule: MicrobatchSchedule
    offload: ActivationOffload | None = None
    routing: Routing | None = None
    media: MediaPass | None = None
    mtp_weight: float = 0.0
    indexer: IndexerLoss | None = None

    def plan(self, samples: list[Sample]) -> Step:
        """Host work only, so it can run beside the step before."""
        samples = [self.objective.adapt(sample) for sample in samples]
        groups: list[Group] = [*samples] if self.objective.paired else [(x,) for sample in samples for x in sample]
        return self._step(samples, groups, self.objective.size(samples))

    def _step(self, samples: list[Sample], groups: list[Group], size: int) -> Step:
        budget, media = self.budget, self.media.plan(groups) if self.media else None
        return Step(samples, groups, budget, assign_microbatches(groups, budget, self.schedule), size, media)

    def train(self, step: Step, lr: float) -> Terms:
        terms, skip = self._update(self._within_memory(self.accumulate, step), lr)
        self.balancer.step(skip, self.mesh.all_ranks.sum)
        return terms

    @contextmanager
    def recording(self) -> Iterator[ModuleRecorder]:
        before, self.recorder = self.recorder, ModuleRecorder(self.decoder.model, self.shards)
        try:
            with self.recorder:
                yield self.recorder
        finally:
            self.recorder = before

    def culprit(self, step: Step) -> str | None:
        random = self.device.random_state()
        with self.recording() as recorder:
            self._sum_gradients(self._within_memory(self.accumulate, step))
        self.optimizer.zero_grad()
        self.balancer.forget()
        self.device.set_random_state(random)
        return first_non_finite(recorder.gathered())

    def kept(self) -> list[TensorShard]:
        first = self.mesh.world.rank == 0
        return [
            TensorShard(f"model/{name}", x, Region.whole(x.shape), first)
            for name, x in balance.biases(self.decoder.model)
        ]

    def accumulate(self, step: Step) -> Terms:
        """The step's means. With gradients enabled, those of its loss are added to the parameters' `grad`."""
        loss = self.objective.for_step(step.samples, self.measure)
        sequences, peers = sum(map(len, step.samples)), self.mesh.peers
        means: Terms = defaultdict(lambda: torch.zeros((), device=self.device.torch_device))

        def visit(outputs: BatchOutputs, load: RouterLoad) -> torch.Tensor:
            # Ranks that share a micro-batch all compute its loss, so each takes a part of it.
            with self._autocast():
                sums = loss(outputs)
                if outputs.mtp:
                    sums["mtp_loss"] = -torch.stack([later.total_logprob() for later in outputs.mtp]).mean()
                terms = {name: value / (max(step.size, 1) * peers.size) for name, value in sums.items()}
            if load is not None:
                load = peers.sum(load)[: len(outputs.sequences)]
                top_k = self.decoder.config.num_experts_per_tok
                terms["aux_loss"] = balance.auxiliary_loss(load, top_k) / (sequences * peers.size)
            for name, value in terms.items():
                means[name] += value.detach()
            extra = self.aux_weight * terms.get("aux_loss", 0.0) + self.mtp_weight * terms.get("mtp_loss", 0.0)
            return (terms["loss"] + extra) * self.loss_scale

        with self.indexer.over(step.tokens, self.loss_scale, means) if self.indexer else nullcontext():
            self._run(step, visit)
        return dict(means) | (self.routing.terms() if self.routing else {})

    @torch.no_grad()
    def evaluate(self, step: Step) -> Terms:
        with self._no_dropout():
            return self._within_memory(self.accumulate, step)

    def measure(self, sequences: list[Sequence]) -> torch.Tensor:
        """[sequences] the summed log-probability of each one's supervised tokens, on every rank."""
        return self._read(sequences, lambda outputs: outputs.logprobs().split(1), lambda _: 1)

    def per_token(self, sequences: list[Sequence], scores: bool = False) -> list[np.ndarray]:
        """For each one's supervised tokens, their log-probabilities or a scorer's `scores`, on every rank's host."""

        def length(sequence: Sequence) -> int:
            return int(sequence.mask.sum())

        def read(outputs: BatchOutputs) -> Any:
            return outputs.scores().split(list(map(length, outputs.sequences))) if scores else outputs.token_logprobs()

        values = self._read(sequences, read, length).cpu().numpy()
        return np.split(values, np.cumsum(list(map(length, sequences)))[:-1])

    @torch.no_grad()
    def _read(self, sequences: list[Sequence], read: Any, length: Callable[[Sequence], int]) -> torch.Tensor:
        """What `read` gives for each sequence, end to end. Each is computed by some ranks, and then summed over all."""
        zero = torch.zeros(1, device=self.device.torch_device)
        results: dict[Sequence, torch.Tensor] = {}

        def visit(outputs: BatchOutputs, _: RouterLoad) -> torch.Tensor:
            with self._autocast():
                values = read(outputs)
            results.update(zip(outputs.sequences, values, strict=True) if self.mesh.peers.index == 0 else ())
            return zero

        groups: list[Group] = [(sequence,) for sequence in dict.fromkeys(sequences)]
        with self._no_dropout():
            self._within_memory(lambda step: self._run(step, visit), self._step([], groups, 0))
        return self.mesh.all_ranks.sum(torch.cat([results.get(x, zero).expand(length(x)) for x in sequences]))

    def _within_memory(self, work: Callable[[Step], T], step: Step) -> T:
        """If memory runs out, halve the token budget for good and begin the step again."""
        while True:
            if step.budget != self.budget:
                step.budget, step.batches = self.budget, assign_microbatches(step.groups, self.budget, self.schedule)
            try:
                return work(step)
            except (MemoryError, RuntimeError) as error:
                divisible = [x.forest.tokens for x in step.batches if len(x.sequences) > len(step.groups[0])]
                tokens = min(max(divisible, default=0), self.budget.tokens) // 2
                if not (tokens and self.device.is_out_of_memory(error)):
                    raise
                if self.mesh.world.size > 1:
                    raise RankOutOfMemory(tokens) from None
            warn(f"out of memory on {self.device.name()}. Going on with --micro-tokens {tokens}.")
            self.budget = replace(self.budget, tokens=tokens)
            if torch.is_grad_enabled():
                self.optimizer.zero_grad()
                self.balancer.forget()
                if self.recorder:
                    self.recorder.forget()
            gc.collect()
            self.device.release_cache()

    def _run(self, step: Step, visit: Callable[[BatchOutputs, RouterLoad], torch.Tensor]) -> None:
        learning, head, batches = torch.is_grad_enabled(), self.head, step.batches
        shape = None
        if learning and self.aux_weight > 0:
            shape = balance.load_shape(self.decoder.model, max(len(batch.sequences) for batch in batches))

        def tally(batch: Batch, routers: list[torch.Tensor]) -> RouterLoad:
            self.mesh.world.heartbeat()
            self.balancer.count(batch)
            return balance.load(routers, batch, self.decoder.config.num_experts_per_tok, shape) if shape else None

        def finish(batch: Batch, states: list[torch.Tensor], load: RouterLoad) -> torch.Tensor:
            if batch.sequences:
                pairs = zip((batch, *batch.mtp), states, strict=True)
                outputs, *mtp = (BatchOutputs(*pair, head, self.device, self.mesh) for pair in pairs)
                return visit(replace(outputs, mtp=tuple(mtp)), load).reshape(1).clone()
            with self._autocast():  # filler: every weight gets a gradient, as on the other ranks, and it is zero
                return head.logits(states[-1][:0]).sum()[None] + (0.0 if load is None else 0.0 * load.sum())

        showing = self.media.shown(step.media, batches, self._autocast()) if self.media and step.media else None
        with showing or nullcontext(batches) as batches:
            self.runner.run(PassHooks([x.moved(self.device.put) for x in batches], self._forward, shape, tally, finish))

    @contextmanager
    def _forward(self, batch: Batch) -> Iterator[None]:
        parking = self.offload.parking() if self.offload and torch.is_grad_enabled() else nullcontext()
        tokens = len(batch.tokens) // self.mesh.tp.size
        routing = self.routing.expecting(batch, tokens, self.device.put) if self.routing else nullcontext()
        indexing = self.indexer.counting() if self.indexer else nullcontext()
        watching = self.recorder.watching(batch) if self.recorder and torch.is_grad_enabled() else nullcontext()
        with self._autocast(), parking, routing, indexing, watching, self.balancer.listening():
            yield

    @contextmanager
    def _no_dropout(self) -> Iterator[None]:
        modules = [self.decoder.model, *(stage.body for stage in self.runner.stages.values())]
        modules += [self.decoder.towers] if self.decoder.towers else []
        training = self.decoder.model.training
        for module in modules:
            module.eval()
        try:
            yield
        finally:
            for module in modules:
                module.train(training)
