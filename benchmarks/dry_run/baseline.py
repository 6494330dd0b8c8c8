"""The same step as a plain transformers loop: compiled blocks and loss, FSDP2 in bf16, SDPA, and fused AdamW.

It takes samples of one length, so it needs no mask, and gets cuDNN's attention as Skylift does.
"""

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from dry_run import collectives
from dry_run.fake_gpu import DEVICE
from dry_run.measure import graphs_per_block, measure
from dry_run.training import speed


def _attention(_, query, key, value, *__, scaling, **___):
    """What SDPA calls on an H100. Its own choice of a kernel asks the driver."""
    output = torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, True, scale=scaling)
    return output[0].transpose(1, 2), None


class _Block(torch.nn.Module):
    def __init__(self, block, recompute):
        super().__init__()
        self.block, self._recompute = block, recompute

    def forward(self, *args, **kwargs):
        if self._recompute:
            return checkpoint(_run, self.block, *args, use_reentrant=False, **kwargs)
        return _run(self.block, *args, **kwargs)


@torch.compile
def _run(block, *args, **kwargs):
    return block(*args, **kwargs)


@torch.compile
def _loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def trace(case):
    collectives.join(case.cards - 1, case.cards)
    transformers.AttentionInterface.register("cudnn", _attention)
    with torch.device("meta"):
        options = {"attn_implementation": "cudnn"}
        options |= {"experts_implementation": "grouped_mm"} if hasattr(case.config, "num_experts") else {}
        model = transformers.AutoModelForCausalLM.from_config(case.config, **options).train()
    mesh, policy = init_device_mesh("cuda", (case.cards,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    blocks = model.model.layers
    for index, block in enumerate(blocks):
        blocks[index] = fully_shard(_Block(block, case.options["recompute"]), mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False).to_empty(device=DEVICE)
    optimizer, rows = torch.optim.AdamW(model.parameters(), fused=True), case.options["micro_tokens"] // case.length
    batches = case.tokens // case.options["micro_tokens"]

    def step():
        for _ in range(batches):
            ids = torch.ones(rows, case.length, dtype=torch.int64).to(DEVICE, non_blocking=True)
            loss = _loss(model(input_ids=ids, use_cache=False).logits, ids)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    step()
    figures, record = measure(step)
    more = {"graphs_per_block": graphs_per_block(batches * len(blocks)), "micro_batches": batches}
    return figures | speed(case, record.seconds) | more | {
        "recompute": "full" if case.options["recompute"] else "none"
    }, record
