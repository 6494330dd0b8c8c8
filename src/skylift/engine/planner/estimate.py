"""What one layout would cost. Every sample is taken to be as long as `--max-length`."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from skylift.devices.catalogue import DeviceSpec
from skylift.distributed.layout import CP_TP, DATA, FSDP, REPLICA, Layout
from skylift.engine import memory
from skylift.engine.memory import ParameterCounts, Workload
from skylift.models.structure import head_size, layer_config
from skylift.ops.head_reference import CHUNK_LOGITS

EFFICIENCY = 0.5  # the share of its peak that a device is taken to reach
USABLE = 0.9  # of its memory
_RECOMPUTED = {"none": 0.0, "selective": 0.5, "full": 1.0}  # forward passes


@dataclass(frozen=True)
class Cluster:
    spec: DeviceSpec
    devices: int
    network: float  # bytes a second that a device can send to other machines

    def speed(self, span: int) -> float:
        """Among ranks that lie within `span` neighbouring ones."""
        return self.spec.link if span <= self.spec.per_machine else self.network


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    recompute: str
    micro_tokens: int
    memory: dict[str, float]  # bytes on a rank at its peak, by part
    compute: float  # seconds in a step, as are the next two
    communication: float  # that compute does not hide
    bubble: float
    fits: bool

    @property
    def peak(self) -> float:
        return sum(self.memory.values())

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.bubble


@dataclass(frozen=True)
class Estimator:
    """`workload` has its `memory.recompute` decided."""

    workload: Workload
    text: Any  # the model's config
    counts: ParameterCounts
    cluster: Cluster

    def estimate(self, layout: Layout) -> Estimate:
        """With the largest micro-batch that fits and is of any use."""
        workload, spec = self.workload, self.cluster.spec
        length = workload.sample_tokens
        samples = math.ceil(workload.samples / layout.size(DATA))
        wanted = (workload.micro_tokens or spec.saturation_tokens * layout.ring * layout.ulysses) // length
        each = max(1, min(wanted, samples // (4 * layout.pp if layout.pp > 1 else 1)))
        while True:
            count = max(math.ceil(samples / each), layout.pp)
            parts = self._memory(layout, each * length, count)
            fits = sum(parts.values()) <= USABLE * spec.memory
            if fits or each == 1 or workload.micro_tokens:
                break
            each //= 2
        compute = samples * length * self._flops / layout.size(CP_TP) / layout.pp / (EFFICIENCY * spec.flops)
        waiting = self._communication(layout, samples * length, count, compute)
        busy = samples / each  # micro-batches' worth of time in which a stage has work
        bubble = (compute + waiting) * (max(busy, layout.pp) + layout.pp - 1 - busy) / busy if layout.pp > 1 else 0.0
        return Estimate(layout, workload.memory.recompute, each * length, parts, compute, waiting, bubble, fits)

    def _memory(self, layout: Layout, tokens: int, count: int) -> dict[str, float]:
        """A pipeline's first stage holds a micro-batch for each stage, which comes to the same as all the layers."""
        workload, vocabulary = self.workload, self.text.vocab_size / layout.tp
        parts: dict[str, float] = dict(memory.fixed_parts(workload, self.counts, layout))
        kept, recomputed = (tokens * size / layout.size(CP_TP) for size in self._activation_bytes)
        parts["activations"] = kept + recomputed
        logits = min(CHUNK_LOGITS, tokens / layout.ring / layout.ulysses * vocabulary)
        copies = 5 if layout.tp > 1 else 1  # a part of the vocabulary goes through autograd
        parts["head"] = 4 * logits * copies + 4 * vocabulary * layer_config(self.text).hidden_size * (
            not workload.model.lora.rank
        )
        # FSDP gathers into one flat tensor, and reduces from another. A pipeline's stage is not one unit.
        parts["buffers"] = parts["gathered"] if layout.pp == 1 else 0.0
        if workload.memory.recompute == "none":  # an attention and an MLP each keep all the tokens that they gathered
            gathered = tokens * (layout.tp - 1) / layout.size(CP_TP) * self.text.num_hidden_layers
            parts["activations"] += 2 * gathered * layer_config(self.text).hidden_size * workload.model.dtype.itemsize
        if count == 1:  # the gradients come as the kept activations go
            parts["gradients"] = max(0.0, parts["gradients"] - (parts["activations"] - recomputed))
        return parts

    @cached_property
    def _activation_bytes(self) -> tuple[int, int]:
        return memory.activation_bytes(self.text, self.workload.model.dtype, self.workload.memory)

    @cached_property
    def _flops(self) -> float:
        """For one token, forward and backward."""
        workload, text = self.workload, layer_config(self.text)
        width = head_size(text) * text.num_attention_heads if hasattr(text, "num_attention_heads") else text.hidden_size
        attention = self.text.num_hidden_layers * width * workload.length
        recomputed = _RECOMPUTED[workload.memory.recompute]
        return self.counts.active * (memory.flops_per_weight(workload.model) + 2 * recomputed) + 2 * attention * (
            3.5 + recomputed
        )

    def _communication(self, layout: Layout, tokens: int, count: int, compute: float) -> float:
        """Only FSDP's collectives run beside the compute."""
        workload, text, cluster = self.workload, layer_config(self.text), self.cluster
        size, passes = workload.model.dtype.itemsize, 2 + math.ceil(_RECOMPUTED[workload.memory.recompute])
        hidden = tokens / layout.size(CP_TP) * text.hidden_size * size  # of a rank's own tokens
        layers = self.text.num_hidden_layers / layout.pp * passes

        def seconds(volume: float, ranks: int, span: int) -> float:
            return volume * (ranks - 1) / ranks / cluster.speed(span)

        waiting = layers * seconds(4 * hidden * layout.tp, layout.tp, layout.tp)
        waiting += layers * seconds(3 * hidden, layout.ulysses * layout.ring, layout.size(CP_TP))
        waiting += layers * seconds(
            2 * hidden * (getattr(text, "num_experts_per_tok", None) or 0), layout.ep, layout.ep
        )
        waiting += 2 * hidden / cluster.speed(layout.size()) * (layout.pp > 1)
        gradient_bytes, experts = (
            0 if workload.model.lora.rank else 4,
            sum(experts for _, experts in self.counts.blocks),
        )
        dense, sparse = (self.counts.total - experts) / layout.tp / layout.pp, experts / layout.ep / layout.pp
        each = (size + gradient_bytes) if layout.pp > 1 else count * (2 * size + gradient_bytes)
        sharded = seconds(dense * each, layout.size(FSDP), layout.size(REPLICA))
        sharded += seconds(sparse * each, layout.size(REPLICA) // layout.ep, layout.size(REPLICA))
        own = self.counts.total / layout.pp / layout.size(REPLICA)
        waiting += seconds(2 * own * gradient_bytes, layout.replicas, layout.size() // layout.pp)
        return waiting + (sharded if layout.pp > 1 else max(0.05 * sharded, sharded - compute))
