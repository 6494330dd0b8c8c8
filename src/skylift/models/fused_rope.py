"""Attention layers that rotate with `ops.rope`. They exist because transformers has no hook for RoPE alone.

Each is mixed into a subclass of the family's own layer, whose forward still runs when transformers' cache is in use.
"""

import copy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from skylift.models import hf_compat
from skylift.ops import rope
from skylift.ops.linear_cpu import Projections


class FusedRope:
    interleaved: bool

    @classmethod
    def wrap(cls, module: Any, interleaved: bool) -> Any:
        """A layer of this kind that shares `module`'s children."""
        bases: Any = (cls, type(module))
        ours = copy.copy(module)
        ours.__class__, ours.interleaved = subclass(bases), interleaved
        return ours

    def heads(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The queries, keys and values, each [batch, tokens, heads, dim], and any gate on the attention's output."""
        raise NotImplementedError

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        attend = hf_compat.attention_function(self.config)
        if not attend or any(options.get(name) is not None for name in ("cache", "past_key_values")):
            options |= {"position_embeddings": position_embeddings, "attention_mask": attention_mask}
            return super().forward(hidden_states, **options)  # type: ignore[misc]
        *heads, gate = self.heads(hidden_states, *position_embeddings)
        options |= {"scaling": self.scaling, "sliding_window": getattr(self, "sliding_window", None)}
        output = attend(self, *(x.transpose(1, 2) for x in heads), attention_mask, **options)[0]
        return self.o_proj((output if gate is None else output * gate.sigmoid()).flatten(2)), None


@cache
def subclass(bases: tuple[type, type]) -> type:
    """Of a mixin and a family's class, whose name it keeps."""
    return type(bases[1].__name__, bases, {})


class GroupedQuery(FusedRope, Projections):
    """Grouped-query attention, with or without QK-norm."""

    has_gate = False
    projections = ("q_proj", "k_proj", "v_proj")

    def heads(self: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        query, key, value = self.project(hidden)
        query = query.unflatten(-1, (-1, self.head_dim * (1 + self.has_gate)))
        query, gate = query.chunk(2, dim=-1) if self.has_gate else (query, None)
        key, value = (x.unflatten(-1, (-1, self.head_dim)) for x in (key, value))
        query, key = (
            rope.rotate(getattr(self, norm)(x) if hasattr(self, norm) else x, cos, sin, self.interleaved)
            for x, norm in ((query, "q_norm"), (key, "k_norm"))
        )
        return query, key, value, gate


class Gated(GroupedQuery):
    """Gated attention (arXiv:2505.06708), in which `q_proj` also gives each head a gate."""

    has_gate = True


class Latent(FusedRope):
    """Multi-head latent attention (MLA, arXiv:2405.04434). All heads share the part of the key that rotates."""

    def heads(self: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        still, turning = self.qk_nope_head_dim, self.qk_rope_head_dim
        rotate = partial(rope.rotate, cos=cos, sin=sin, interleaved=self.interleaved)
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))) if self.q_lora_rank else self.q_proj(hidden)
        query, query_end = query.unflatten(-1, (-1, still + turning)).split([still, turning], dim=-1)
        latent, key_end = self.kv_a_proj_with_mqa(hidden).split([self.kv_lora_rank, turning], dim=-1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (-1, still + self.v_head_dim))
        key, value = expanded.split([still, self.v_head_dim], dim=-1)
        key_end = rotate(key_end[:, :, None]).expand(-1, -1, key.shape[2], -1)
        return torch.cat([query, rotate(query_end)], dim=-1), torch.cat([key, key_end], dim=-1), value, None
