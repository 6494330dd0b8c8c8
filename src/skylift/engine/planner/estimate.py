"""What one layout would cost. Every sample is taken to be as long as `--max-length`."""

import math
from dataclasses import dataclass
from functools import cached_property

from skylift.config import MemoryConfig
from skylift.devices.catalogue import DeviceSpec
from skylift.distributed.expert_parallel import CHUNKS
from skylift.distributed.layout import CP_TP, DATA, FSDP, REPLICA, Layout
from skylift.engine import memory
from skylift.engine.peak_memory import USABLE, PeakMemory
from skylift.models.structure import head_size, layer_config

EFFICIENCY = 0.5  # the share of its peak that a device is taken to reach
_RECOMPUTED = {"none": 0.0, "selective": 0.5, "full": 1.0}  # forward passes
_FLOPS_PER_BYTE = 350  # an H100's peak over the bandwidth of its memory, taken for every accelerator
_BYTES_PER_WEIGHT, _BYTES_PER_ROUTED = 20, 24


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
    communication: float  # that compute does not hide, with the copies within a device that go with it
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
    """`options` has its `recompute` decided."""

    peak: PeakMemory
    options: MemoryConfig
    cluster: Cluster

    def estimate(self, layout: Layout) -> Estimate:
        """With the largest micro-batch that fits and is of any use."""
        workload, spec = self.peak.workload, self.cluster.spec
        length = workload.sample_tokens
        samples = math.ceil(workload.samples / layout.size(DATA))
        wanted = (workload.micro_tokens or spec.saturation_tokens * layout.ring * layout.ulysses) // length
        each = max(1, min(wanted, samples // (4 * layout.pp if layout.pp > 1 else 1)))
        while True:
            count = max(math.ceil(samples / each), layout.pp)
            parts = self.peak.parts(layout, self.options, each * length, accumulates=count > 1)
            fits = sum(parts.values()) <= USABLE * spec.memory
            if fits or each == 1 or workload.micro_tokens:
                break
            each //= 2
        compute = samples * length * self._flops / layout.size(CP_TP) / layout.pp / (EFFICIENCY * spec.flops)
        waiting = self._communication(layout, samples * length, count, compute)
        waiting += 0.0 if spec.is_host else self._copies(layout, samples * length, count)
        busy = samples / each  # micro-batches' worth of time in which a stage has work
        bubble = (compute + waiting) * (max(busy, layout.pp) + layout.pp - 1 - busy) / busy if layout.pp > 1 else 0.0
        return Estimate(layout, self.options.recompute, each * length, parts, compute, waiting, bubble, fits)

    @cached_property
    def _flops(self) -> float:
        """For one token, forward and backward."""
        workload, text = self.peak.workload, layer_config(self.peak.text)
        width = head_size(text) * text.num_attention_heads if hasattr(text, "num_attention_heads") else text.hidden_size
        attention = self.peak.text.num_hidden_layers * width * workload.length
        recomputed = _RECOMPUTED[self.options.recompute]
        return self.peak.counts.active * (memory.flops_per_weight(workload.model) + 2 * recomputed) + 2 * attention * (
            3.5 + recomputed
        )

    def _copies(self, layout: Layout, tokens: int, count: int) -> float:
        """Seconds of traffic within the device that depend on the layout, by the byte counts of the dry run.

        Each micro-batch casts or unpacks the weights that its rank computes with, and adds up their gradients. Rows
        that have travelled to their experts are sorted again.
        """
        counts, text = self.peak.counts, layer_config(self.peak.text)
        experts = sum(experts for _, experts in counts.blocks)
        weights = ((counts.total - experts) / layout.tp + experts / layout.ep) / layout.pp
        rows = tokens / layout.size(CP_TP) * (getattr(text, "num_experts_per_tok", None) or 0) * (layout.ep > 1)
        resorted = rows * text.hidden_size * self.peak.text.num_hidden_layers / layout.pp
        per_weight = _BYTES_PER_WEIGHT / (3 if self.peak.workload.model.lora.rank else 1)
        return (count * weights * per_weight + resorted * _BYTES_PER_ROUTED) * _FLOPS_PER_BYTE / self.cluster.spec.flops

    def _communication(self, layout: Layout, tokens: int, count: int, compute: float) -> float:
        """FSDP's collectives run beside the compute, and so do most of the experts' on an accelerator."""
        workload, text, cluster = self.peak.workload, layer_config(self.peak.text), self.cluster
        size, passes = workload.model.dtype.itemsize, 2 + math.ceil(_RECOMPUTED[self.options.recompute])
        hidden = tokens / layout.size(CP_TP) * text.hidden_size * size  # of a rank's own tokens
        layers = self.peak.text.num_hidden_layers / layout.pp * passes

        def seconds(volume: float, ranks: int, span: int) -> float:
            return volume * (ranks - 1) / ranks / cluster.speed(span)

        waiting = layers * seconds(4 * hidden * layout.tp, layout.tp, layout.tp)
        waiting += layers * seconds(3 * hidden, layout.ulysses * layout.ring, layout.size(CP_TP))
        routed = seconds(2 * hidden * (getattr(text, "num_experts_per_tok", None) or 0), layout.ep, layout.ep) * layers
        waiting += routed if cluster.spec.is_host else max(routed / CHUNKS, routed - compute / 3)
        waiting += 2 * hidden / cluster.speed(layout.size()) * (layout.pp > 1)
        gradient_bytes, experts = (
            0 if workload.model.lora.rank else 4,
            sum(experts for _, experts in self.peak.counts.blocks),
        )
        dense, sparse = (self.peak.counts.total - experts) / layout.tp / layout.pp, experts / layout.ep / layout.pp
        each = (size + gradient_bytes) if layout.pp > 1 else count * (2 * size + gradient_bytes)
        sharded = seconds(dense * each, layout.size(FSDP), layout.size(REPLICA))
        sharded += seconds(sparse * each, layout.size(REPLICA) // layout.ep, layout.size(REPLICA))
        own = self.peak.counts.total / layout.pp / layout.size(REPLICA)
        waiting += seconds(2 * own * gradient_bytes, layout.replicas, layout.size() // layout.pp)
        return waiting + (sharded if layout.pp > 1 else max(0.05 * sharded, sharded - compute))
