"""Our attention in a transformers model, through transformers' `AttentionInterface`. Media encoders keep their own."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from skylift.models import hf_compat, structure
from skylift.ops import attention_op
from skylift.ops.attention import attend
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest

_NOT_A_FOREST = "the model calls attention in a way that a forest cannot express"


def forest_attention(
    module: Any,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor,  # [1, KV heads, tokens, dim]
    value: torch.Tensor,  # [1, KV heads, tokens, value dim]
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    forest: Forest | None = None,
    attention: Callable[..., torch.Tensor] | None = None,  # replaces `attend` for context parallelism or a KV cache
    windows_seen: set[int | None] | None = None,  # collects the layers' sliding windows, for a probe
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if not forest or attention_mask is not None or len(key) != 1:
        raise NotImplementedError(_NOT_A_FOREST)
    window = kwargs.get("sliding_window")
    if windows_seen is not None:
        windows_seen.add(window)
    scale = scaling or query.shape[-1] ** -0.5
    params = AttentionParams(scale, window, kwargs.get("softcap"), kwargs.get("s_aux"), dropout)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if torch.compiler.is_compiling() and attention is None and attention_op.supports(query, params):
        return attention_op.attend(query, key, value, forest, params).unsqueeze(0), None
    if attention and getattr(attention, "is_traceable", False):
        return attention(query, key, value, forest, params).unsqueeze(0), None
    return _attend_eagerly(attention, query, key, value, forest, params).unsqueeze(0), None


@torch.compiler.disable  # The forest differs in every micro-batch, which must not recompile the block.
def _attend_eagerly(attention: Any, q: Any, k: Any, v: Any, forest: Forest, params: AttentionParams) -> torch.Tensor:
    if not attention and len(k) != forest.tokens:
        raise NotImplementedError(_NOT_A_FOREST)
    return (attention or attend)(q, k, v, forest, params)


def use_forest_attention(model: Any) -> None:
    transformers.AttentionInterface.register("skylift", forest_attention)
    structure.language_model(model).set_attn_implementation("skylift")


def use_stock_attention(model: Any) -> None:
    """transformers' SDPA attention ignores soft caps, so a model that has them gets the eager one."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    name = "sdpa" if hf_compat.supports_sdpa(model) and not capped else "eager"
    structure.language_model(model).set_attn_implementation(name)
