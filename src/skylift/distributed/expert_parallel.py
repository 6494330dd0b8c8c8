"""Expert parallelism: each rank holds some experts, and tokens are dispatched to them and back by all-to-all."""

from typing import Any

import numpy as np
import torch
from torch import nn

from skylift.distributed.collectives import Axis
from skylift.distributed.layout import ShardSpec
from skylift.models import hf_compat, structure
from skylift.ops import compiling
from skylift.ops import experts as ops
from skylift.region import even_spans

CHUNKS = 4  # The tokens go in this many parts, so that one part travels while the experts work on another.


def expert_units(model: nn.Module) -> list[Any]:
    """Each MoE layer's experts module, including any LoRA wrapper around it."""
    return list(dict.fromkeys(x.experts for x in model.modules() if structure.has_experts(x)))


def apply_expert_parallel(
    model: Any, axis: Axis, compiled: bool, overlap: bool, dispatches: bool = True
) -> dict[nn.Parameter, ShardSpec]:
    """Make the model dispatch its tokens, and return how each expert weight is sharded. No weight is resized yet.

    Without `dispatches`, every rank must have all the tokens.
    """
    specs = {}
    for unit in expert_units(model):
        (experts,) = structure.expert_modules(unit)
        count = len(experts.down_proj)
        shares = even_spans(count, axis.size)
        for name, x in unit.named_parameters():
            if "lora_B" in name:  # peft lays its columns out as [LoRA rank, experts]
                starts = range(0, x.shape[1], count)
                dim, parts = 1, [tuple(range(at + own.start, at + own.stop) for at in starts) for own in shares]
            else:
                rows = len(x) // count
                dim, parts = 0, [(range(own.start * rows, own.stop * rows),) for own in shares]
            specs[x] = ShardSpec(tuple(x.shape), dim, tuple(parts), expert=True)
        dispatcher = TokenDispatcher(axis, shares, compiled, CHUNKS if overlap else 1)
        experts.dispatch = dispatcher if dispatches else ReplicatedTokens(axis, shares[axis.index])
        for wrapper in unit.modules():
            if hasattr(wrapper, "lora_A"):
                wrapper.num_experts = len(shares[axis.index])
                wrapper.fan_in_fan_out = experts.is_transposed  # peft takes a single expert for a plain matrix
    if axis.size > 1:
        hf_compat.use_experts_function(model, "skylift_parallel", _experts_forward)
    return specs


class TokenDispatcher:
    def __init__(self, axis: Axis, shares: list[range], compiled: bool, chunks: int) -> None:
        """`shares` has the experts of each rank."""
        self._axis, self._shares, self._compiled, self._chunks = axis, shares, compiled, chunks

    def loads(self, expert_ids: list[torch.Tensor]) -> np.ndarray:
        """The rows for each expert, [ranks, chunks, experts]. The host waits, to size the all-to-alls."""
        counts = torch.stack([ops.tokens_per_expert(x, self._shares[-1].stop) for x in expert_ids])
        return self._axis.all_gather(counts[None]).cpu().numpy()

    @torch.compiler.disable  # the number of rows that arrive depends on the routing
    def run(self, experts: Any, hidden: torch.Tensor, top_k_index: Any, top_k_weights: Any, adapters: Any) -> Any:
        """Like `ops.experts.moe_forward`. The backward pass overlaps its all-to-alls in the same way."""
        axis, own = self._axis, self._shares[self._axis.index]
        parts = [x.tensor_split(self._chunks) for x in (top_k_index, top_k_weights)]
        tokens, sorts = hidden.split([len(x) for x in parts[0]]), []
        for chunk, choices in zip(tokens, parts[0], strict=True):
            sorts.append(self._maybe_compiled(ops.sort_by_expert, len(chunk))(chunk, choices))
        loads = self.loads([expert_ids for _, expert_ids, _ in sorts])
        sends = [[int(mine[share].sum()) for share in self._shares] for mine in loads[axis.index]]
        incoming = loads[:, :, own].swapaxes(0, 1)  # [chunks, ranks, this rank's experts]
        recvs = incoming.sum(axis=2).tolist()
        arrivals = [axis.start_all_to_all(x[0], *sizes) for x, *sizes in zip(sorts, sends, recvs, strict=True)]
        orders, returns = [x[2] for x in sorts], []
        del sorts
        local = torch.arange(len(own), device=hidden.device).repeat(axis.size)
        for counts, send, recv in zip(incoming, sends, recvs, strict=True):
            repeats = torch.from_numpy(counts.flatten()).to(hidden.device, non_blocking=True)
            expert_ids = local.repeat_interleave(repeats, output_size=sum(recv))
            results = self._maybe_compiled(_run_arrived, sum(recv))(experts, arrivals.pop(0)(), expert_ids, adapters)
            returns.append(axis.start_all_to_all(results, recv, send))
        outputs = [
            self._maybe_compiled(ops.combine, len(weights))(returns.pop(0)(), order, weights)
            for order, weights in zip(orders, parts[1], strict=True)
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(hidden.dtype)

    def _maybe_compiled(self, function: Any, rows: int) -> Any:
        """Zero rows and one row would each be compiled apart."""
        return compiling.compiled(function) if self._compiled and rows > 1 else function


class ReplicatedTokens:
    """In place of a `TokenDispatcher`: each rank runs its own experts on the tokens that chose them, and all add up."""

    def __init__(self, axis: Axis, share: range) -> None:
        self._axis, self._share = axis, share

    def run(self, experts: Any, hidden: torch.Tensor, top_k_index: Any, top_k_weights: Any, adapters: Any) -> Any:
        tokens, choices = ((top_k_index >= self._share.start) & (top_k_index < self._share.stop)).nonzero().T
        results = hidden.new_zeros(*top_k_index.shape, hidden.shape[-1])
        if len(tokens):
            expert_ids = top_k_index[tokens, choices] - self._share.start
            results[tokens, choices] = _run_arrived(experts, hidden[tokens], expert_ids, adapters)
        return self._axis.all_reduce((results * top_k_weights[..., None]).sum(dim=1).to(hidden.dtype))


def _run_arrived(experts: Any, rows: torch.Tensor, expert_ids: torch.Tensor, adapters: Any) -> torch.Tensor:
    """Rows arrive in the order of the ranks that sent them, and leave in that order."""
    expert_ids, order = expert_ids.sort(stable=True)
    inverse = order.argsort()
    results = ops.run_sorted(experts, ops.permute(rows, order, inverse), expert_ids, adapters)
    return ops.permute(results, inverse, order).to(rows.dtype)


def _experts_forward(
    experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any, adapters: Any = None
) -> Any:
    return experts.dispatch.run(experts, hidden_states, top_k_index, top_k_weights, adapters)
