"""torch.compile for code whose number of tokens differs from call to call."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from skylift.torch_compat import ASYNC_TP_OPTION, supported_compile_options, without_duck_shapes

# Past its limit, which is 8 by default, a function silently stays uncompiled. Each kind of layer in each of a run's
# models is one variant, with gradients and without.
_VARIANTS = 32
# This fusion depends on the number of rows, and so would compile a block again for each range of lengths.
_INDUCTOR = {"triton.mix_order_reduction": False}


@cache
def compiled(function: Callable[..., Any], async_tp: bool = False) -> Any:
    """With `async_tp`, a matmul next to an all-gather or a reduce-scatter runs in pieces, beside their transfers."""
    options = supported_compile_options(_VARIANTS, _INDUCTOR | {ASYNC_TP_OPTION: async_tp})
    return without_duck_shapes(torch.compile(function, dynamic=True, **options))
