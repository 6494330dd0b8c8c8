"""The peak memory of one rank. A run and `skylift plan` both use this estimate."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from skylift.config import MemoryConfig
from skylift.distributed.layout import CP_TP, Layout
from skylift.engine import activations, memory
from skylift.engine.activations import Activations, Pass
from skylift.engine.memory import ParameterCounts, Workload, is_sharded
from skylift.models import support
from skylift.models.structure import layer_config
from skylift.ops.head_reference import CHUNK_LOGITS, CHUNKS_JOINED

USABLE = 0.9  # the share of a device's memory to plan on
_FRAGMENTATION = 1.1  # what an allocator takes for each byte of short-lived tensors


class PeakMemory:
    def __init__(self, workload: Workload, meta_model: Any, compiled: bool, on_host: bool) -> None:
        """`compiled` is whether the device compiles blocks. The model is traced when it is first needed."""
        self.workload, self.counts = workload, ParameterCounts.of(meta_model, workload.model.lora)
        self.text, self.meta_model = meta_model.config.get_text_config(), meta_model
        self._packed = not support.no_packing_reason_from_config(self.text, workload.length)
        self._fused_head, self._compiled = compiled, compiled and self._packed and workload.may_compile
        self._on_host = on_host
        self._traces: dict[Pass, Activations] = {}

    def fixed(self, layout: Layout) -> int:
        """What stays in memory from step to step."""
        return memory.fixed_bytes(self.workload, self.counts, layout)

    def is_plenty(self, room: float) -> bool:
        """Whether `room` bytes are so much more than the model needs that a trace could not change any choice."""
        workload = self.workload
        spare = int(room) - 2 * self.fixed(Layout())
        tokens = memory.micro_tokens(self.text, workload.model.dtype, replace(workload.memory, recompute="none"), spare)
        return tokens >= max(memory.MAX_MICRO_TOKENS, 8 * workload.required_tokens)

    def most_tokens(self, layout: Layout, options: MemoryConfig, room: float) -> int:
        """The largest micro-batch that fits in `room` bytes, over all the ranks that share it."""
        low, high = 0, max(memory.MAX_MICRO_TOKENS * layout.size(CP_TP), self.workload.required_tokens)
        while low < high:
            middle = (low + high + 1) // 2
            fits = sum(self.parts(layout, options, middle).values()) <= room
            low, high = (middle, high) if fits else (low, middle - 1)
        return low

    def parts(self, layout: Layout, options: MemoryConfig, tokens: int, accumulates: bool = True) -> dict[str, float]:
        """Bytes by their use, at the fullest moment of a pass over `tokens`.

        With `accumulates`, the gradients of earlier micro-batches are there from the start. A pipeline's first stage
        holds a micro-batch for each stage, which comes to the same as all the layers.
        """
        fixed: dict[str, float] = dict(memory.fixed_parts(self.workload, self.counts, layout))
        kept, working = self._activations(layout, options, tokens)
        blocks, outside = self._buffers(layout)
        early = {} if accumulates else {"gradients": 0.0}
        # Under FSDP the head's gradient waits, unsharded, until the whole backward pass has ended.
        waiting = self._head_weights(layout) * self.workload.model.dtype.itemsize * self._trains * is_sharded(layout)
        moments = [
            early | {"activations": kept, "head": self._head(layout, tokens)},  # at the loss
            early | {"activations": kept + working, "head": waiting, "buffers": blocks},  # in the last block
            {"activations": working, "head": waiting, "buffers": blocks},  # in the first
            {"buffers": outside},  # at the embedding
        ]
        transient = ("activations", "head", "buffers")
        moments = [fixed | x | {name: _FRAGMENTATION * x.get(name, 0.0) for name in transient} for x in moments]
        if not self._on_host:
            return max(moments, key=lambda moment: sum(moment.values()))
        # The heap seldom has a hole that fits a large tensor, so each use ends up with room of its own.
        largest = {name: max(moment[name] for moment in moments) for name in moments[0]}
        reuses = not accumulates and not is_sharded(layout)  # Small gradients do fit where activations were.
        return largest | ({"gradients": max(0.0, fixed["gradients"] - kept)} if reuses else {})

    @property
    def _trains(self) -> bool:
        return not self.workload.model.lora.rank

    def _activations(self, layout: Layout, options: MemoryConfig, tokens: int) -> tuple[float, float]:
        """What is kept for the backward pass, and the most that a block needs beside that."""
        workload, layers, own = self.workload, self.text.num_hidden_layers, tokens / layout.size(CP_TP)
        mode = options.recompute.replace("auto", "none")
        share = (options.recompute_layers or layers) / layers if mode != "none" else 0.0
        kept = working = 0.0
        for recompute, weight in (("none", 1 - share), (mode, share)):
            if weight:
                traced = self._trace(recompute, options.mlp_chunk / max(tokens, 1), is_sharded(layout))
                each = traced.bytes(own, min(workload.length, tokens), 1 / layout.tp)
                # An attention or an MLP that is not recomputed keeps all the tokens that it gathered.
                gathered = own * (layout.tp - 1) * self._hidden * {"none": 2, "selective": 1, "full": 0}[recompute]
                kept, working = kept + weight * (each[0] + layers * gathered), max(working, each[1])
        if workload.model.quant.base != "none":  # One layer's experts are dequantised at a time, in two steps.
            working += 2 * workload.model.dtype.itemsize * max(x for _, x in self.counts.blocks) / layout.ep
        if layout.ep > 1:  # the rows on their way to the experts, and back
            working += 2 * own * self._hidden * (getattr(layer_config(self.text), "num_experts_per_tok", None) or 1)
        return 2 * kept / layers if options.offload_activations else kept * options.batches_per_gather, working

    @property
    def _hidden(self) -> int:
        """The bytes of one token's hidden state."""
        return layer_config(self.text).hidden_size * self.workload.model.dtype.itemsize

    def _trace(self, recompute: str, chunk_share: float, sharded: bool) -> Activations:
        model = self.workload.model
        eighths = 0 if not 0 < chunk_share < 1 else int(np.ceil(8 * chunk_share))
        weights = model.dtype if sharded else model.base_dtype
        how = Pass(model, recompute, weights, self._compiled, self._packed, -(-eighths * activations.TOKENS // 8))
        if how not in self._traces:
            try:
                self._traces[how] = activations.trace_language(self.meta_model, how)
            except Exception:  # A family's code may need the values of its tensors, which a trace does not have.
                options = MemoryConfig(recompute=recompute, mlp_chunk=how.mlp_chunk)  # type: ignore[arg-type]
                kept, extra = (x / memory.HEADROOM for x in memory.activation_bytes(self.text, model.dtype, options))
                casts = model.dtype.itemsize * self.counts.total * (weights != model.dtype)
                self._traces[how] = Activations(np.array([casts, kept, 0]), np.array([[0, extra, 0]]))
        return self._traces[how]

    def _head_weights(self, layout: Layout) -> float:
        vocabulary = 1 if self.workload.model.is_reward else self.text.vocab_size
        return vocabulary * layer_config(self.text).hidden_size / layout.tp

    def _head(self, layout: Layout, tokens: int) -> float:
        """One chunk of logits, the weight's gradient in fp32 and, in half precision, a copy of either."""
        weights, half = self._head_weights(layout), self.workload.model.dtype != torch.float32
        logits = tokens / layout.ring / layout.ulysses * weights / layer_config(self.text).hidden_size
        if layout.tp > 1 or (half and not self._fused_head):  # These go through autograd.
            size = 4 * min(logits, CHUNK_LOGITS) * (5 if layout.tp > 1 else 3) + 4 * weights * self._trains
        else:
            size = 4 * min(logits, CHUNK_LOGITS * (2 * CHUNKS_JOINED if self._fused_head else 1))
        return size + weights * (4 + 2 * half) * self._trains

    def _buffers(self, layout: Layout) -> tuple[float, float]:
        """Whole gradients and FSDP's flat copies: while blocks run backward, and for the embedding and the head."""
        block, outside = memory.unit_sizes(self.counts, layout)
        if not is_sharded(layout):  # A tied embedding gets two gradients, and their sum.
            return 0.0, 4 * self._head_weights(layout) * self._trains * (1 + 2 * self.counts.is_tied)
        size = self.workload.model.dtype.itemsize
        # The next block's all-gather, this block's gradients, and one block's in fp32 while they are reduced.
        blocks = block * (size + (size + 4) * self._trains)
        return blocks, (outside * (size + 4) + 4 * block) * self._trains * (layout.pp == 1)
