"""The model's body for decoding, with compiled blocks. They all run one graph, and each is handed its own KV cache."""

from typing import Any

from torch import nn

from skylift.distributed.blocks import BlockWrapper
from skylift.models import structure
from skylift.models.decoder import Decoder
from skylift.ops.compiling import compiled
from skylift.torch_compat import with_replaced


def compiled_body(decoder: Decoder) -> Any:
    """A shallow copy. The model itself stays as it is, for prefills and for a trainer that shares it."""
    blocks = structure.block_list(decoder.model)[1]
    return with_replaced(decoder.body, blocks, nn.ModuleList(map(_DecodeBlock, blocks)))


class _DecodeBlock(BlockWrapper):
    def forward(self, *args: Any, attention: Any, **kwargs: Any) -> Any:
        return compiled(_decode)(self.block, *args, attention=attention.next_layer(), **kwargs)


def _decode(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """torch.compile allows each function only a few variants, so this does not share those of training."""
    return block(*args, **kwargs)
