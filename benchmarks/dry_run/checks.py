"""GPU-only code that no traced step reaches. It is lowered and built, forward and backward."""

import torch

from dry_run import stand_ins
from dry_run.fake_gpu import DEVICE
from dry_run.measure import measure
from skylift.ops import attention, stochastic_rounding
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest, Segment


def _attention(params, tokens):
    forest = Forest([Segment(0, 2048), Segment(2048, 3000, 0, 2048), Segment(3000, tokens, 0, 2048)])
    qkv = [torch.empty(tokens, x, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True) for x in (16, 4, 4)]
    output = attention.attend(*qkv, forest, params)
    output.backward(torch.empty_like(output))


def trace(case):
    stand_ins.install()
    sinks = torch.empty(16, device=DEVICE, requires_grad=True)

    def step(tokens):
        _attention(AttentionParams(0.1, window=1024, softcap=50.0), tokens)  # as in Gemma 2
        _attention(AttentionParams(0.1, window=128, sinks=sinks), tokens)  # as in gpt-oss
        values = torch.empty(tokens, 64, device=DEVICE)
        stochastic_rounding.to_bf16(values, values.new_ones(()), values.bfloat16())

    step(case.length - 90)
    figures, record = measure(lambda: step(case.length - 70))
    return {key: figures[key] for key in ("recompiles", "host_syncs", "launches")}, record
