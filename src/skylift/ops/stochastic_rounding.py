"""Rounding to bf16 that is right on average, so that many small updates still add up.

Round-to-nearest would never let Adam's second moment decay: 0.999 x is nearer to x than to any other bf16 number.
"""

import torch
from torch import Tensor

from skylift.ops.compiling import compiled


def to_bf16(x: Tensor, salt: Tensor, total: Tensor | None = None) -> Tensor:
    """`x + total` in bf16. `x` is fp32, and `salt` is a whole number as a scalar, which must differ from call to call.

    The noise is a hash of each value and the salt. So it has no state to save, and does not depend on the sharding.
    """
    function = compiled(_round) if x.is_cuda and x.numel() > 1 else _round
    return function(x.flatten(), salt, None if total is None else total.flatten()).view(x.shape)


def _round(x: Tensor, salt: Tensor, total: Tensor | None) -> Tensor:
    x = x if total is None else x + total
    bits = x.view(torch.int32)
    mixed = (bits + salt.int() * 0x61C88647) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    rounded = ((bits + ((mixed >> 16) & 0xFFFF)) & -0x10000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded).to(torch.bfloat16)  # Adding to the bits of a NaN could make it a number.
