"""Layers in which tokens meet outside transformers' attention interface: recurrent layers, and sparse attention.

Each class is mixed into a subclass of the family's own layer, and calls that layer's projections and norms. Without a
`forest`, the family's forward runs. `attention` replaces the plain op, for context parallelism or for a cache.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skylift.models.attention_interface import forest_attention
from skylift.models.fused_rope import subclass
from skylift.ops import recurrent, rope, sparse_attention
from skylift.ops.linear_cpu import is_plain_linear
from skylift.ops.precision import compute_dtype
from skylift.ops.recurrent import Mixer, Recurrence
from skylift.ops.sparse_attention import Index, SparseParams

RECURRENT_FAMILIES = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "kimi_linear", "mamba2", "lfm2", "lfm2_moe"}
SPARSE_FAMILIES = {"glm_moe_dsa", "deepseek_v32"}


def _run(name: str, plain: Any, attention: Any, *args: Any) -> Any:
    if attention and getattr(attention, "is_traceable", False):
        return getattr(attention, name)(*args)
    return _run_eagerly(name, plain, attention, *args)


@torch.compiler.disable  # The forest differs in every micro-batch, which must not recompile the block.
def _run_eagerly(name: str, plain: Any, attention: Any, *args: Any) -> Any:
    return (getattr(attention, name) if attention else plain)(*args)


class _Recurrent:
    def forward(self, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        if not (forest := options.get("forest")):
            return super().forward(hidden_states, *args, **options)  # type: ignore[misc]

        def mix(x: Tensor, convolution: Any, recurrence: Recurrence | None = None) -> Tensor:
            mixer = Mixer(convolution.weight, convolution.bias, recurrence)
            return _run("mix", recurrent.mix, options.get("attention"), x[0], mixer, forest)[None]

        return self.on_forest(hidden_states, mix)

    def on_forest(self, hidden: Tensor, mix: Any) -> Tensor:
        """`hidden` is [1, tokens, width], and so are what `mix` takes and gives."""
        raise NotImplementedError

    def state_size(self) -> int:
        raise NotImplementedError


class _GatedDelta(_Recurrent):
    def project(self: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        """The convolution's input, the output's gate, and the logits of the strength and of the decay."""
        return tuple(layer(hidden) for layer in (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a))

    def on_forest(self: Any, hidden: Tensor, mix: Any) -> Tensor:
        x, gate, strength, decay = self.project(hidden)
        log_decay = -self.A_log.float().exp() * F.softplus(decay[0].float() + self.dt_bias)
        recurrence = Recurrence(log_decay[..., None], strength[0].sigmoid(), self.num_k_heads, self.head_k_dim)
        heads = (y.reshape(-1, self.head_v_dim) for y in (mix(x, self.conv1d, recurrence), gate))
        return self.out_proj(self.norm(*heads).reshape(*hidden.shape[:2], -1))

    def state_size(self: Any) -> int:
        return self.conv_dim * self.conv_kernel_size + self.value_dim * self.head_k_dim


class _InterleavedGatedDelta(_GatedDelta):
    def project(self: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        parts = self.fix_query_key_value_ordering(self.in_proj_qkvz(hidden), self.in_proj_ba(hidden))
        return torch.cat([x.flatten(2) for x in parts[:3]], dim=-1), *parts[3:]


class _KimiDelta(_Recurrent):
    def on_forest(self: Any, hidden: Tensor, mix: Any) -> Tensor:
        x = torch.cat([layer(hidden) for layer in (self.q_proj, self.k_proj, self.v_proj)], dim=-1)
        recurrence = Recurrence(
            self.forget_gate(hidden)[0], self.b_proj(hidden)[0].sigmoid(), self.num_heads, self.head_dim
        )
        output, gate = mix(x, self.conv1d, recurrence), self.g_b_proj(self.g_a_proj(hidden))
        return self.o_proj(self.o_norm(*(y.unflatten(-1, (-1, self.head_dim)) for y in (output, gate))).flatten(2))

    def state_size(self: Any) -> int:
        return self.conv_dim * self.conv_kernel_size + self.qkv_dim * self.head_dim


class _Mamba2(_Recurrent):
    def on_forest(self: Any, hidden: Tensor, mix: Any) -> Tensor:
        gate, x, step = self.in_proj(hidden).split([self.intermediate_size, self.conv_dim, self.num_heads], dim=-1)
        step = F.softplus(step[0].float() + self.dt_bias).clamp(*self.time_step_limit)
        log_decay = -self.A_log.float().exp() * step
        recurrence = Recurrence(log_decay[..., None], step, self.n_groups, self.ssm_state_size, self.D)
        return self.out_proj(self.norm(mix(x, self.conv1d, recurrence), gate).to(hidden.dtype))

    def state_size(self: Any) -> int:
        return self.conv_dim * self.conv_kernel_size + self.intermediate_size * self.ssm_state_size


class _GatedConvolution(_Recurrent):
    def on_forest(self: Any, hidden: Tensor, mix: Any) -> Tensor:
        before, after, x = self.in_proj(hidden).chunk(3, dim=-1)
        return self.out_proj(after * mix(before * x, self.conv))

    def state_size(self: Any) -> int:
        return self.conv.weight.numel()


class _Sparse:
    """MLA with an indexer. The option `sees_all` says that no token has more ancestors than the indexer would pick."""

    interleaves_index = False  # whether the indexer's RoPE turns neighbouring pairs, as that of attention does
    returns_choice = False  # for later layers that have no indexer

    def forward(self: Any, hidden_states: Tensor, position_embeddings: Any, *args: Any, **options: Any) -> Any:
        if not (forest := options.get("forest")):
            return super().forward(hidden_states, position_embeddings, *args, **options)  # type: ignore[misc]
        still, turning = self.qk_nope_head_dim, self.qk_rope_head_dim
        rotate = partial(rope.rotate, cos=position_embeddings[0], sin=position_embeddings[1], interleaved=True)
        query_latent = self.q_a_layernorm(self.q_a_proj(hidden_states))
        query, query_end = self.q_b_proj(query_latent).unflatten(-1, (-1, still + turning)).split([still, turning], -1)
        latent, key_end = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, turning], dim=-1)
        parts = query, rotate(query_end), self.kv_a_layernorm(latent), rotate(key_end[:, :, None])
        dropout, attention = self.attention_dropout if self.training else 0.0, options.get("attention")
        if options.get("sees_all"):
            query, key, value = self._expanded(*parts)
            output = forest_attention(self, query, key, value, None, dropout, self.scaling, forest, attention)[0]
            return (self.o_proj(output.flatten(2)), None, None)[: 2 + self.returns_choice]
        loss = options.get("indexer_loss")
        with torch.set_grad_enabled(torch.is_grad_enabled() and loss is not None):
            inputs = hidden_states.detach(), query_latent.detach(), rotate
            index = options["prev_topk_indices"][0] if self.indexer is None else self._index(*inputs)
        add_loss = loss and partial(loss, options["token_counts"][0])
        params = SparseParams(self.scaling, self.config.index_topk, self.kv_lora_rank, dropout, add_loss)
        query, keys, to_value = self._absorbed(*(x[0] for x in parts))
        output, chosen = _run("attend_sparsely", sparse_attention.attend, attention, query, keys, index, forest, params)
        return (self.o_proj(_by_head(output, to_value).flatten(1)[None]), None, chosen[None])[: 2 + self.returns_choice]

    def _expanded(self: Any, query: Tensor, query_end: Tensor, latent: Tensor, key_end: Tensor) -> list[Tensor]:
        """Each head's own queries, keys and values, as transformers' attention interface takes them."""
        heads, sizes = query.shape[2], [self.qk_nope_head_dim, self.v_head_dim]
        key, value = self.kv_b_proj(latent).unflatten(-1, (heads, -1)).split(sizes, dim=-1)
        key = torch.cat([key, key_end.expand(-1, -1, heads, -1)], dim=-1)
        return [x.transpose(1, 2) for x in (torch.cat([query, query_end], dim=-1), key, value)]

    def _absorbed(self: Any, query: Tensor, query_end: Tensor, latent: Tensor, key_end: Tensor) -> tuple[Tensor, ...]:
        """Queries that read the latent itself, the keys of all heads, and what turns a latent into a head's value."""
        by_head = self._expansion(latent).unflatten(1, (query.shape[1], -1)).transpose(0, 1)
        to_key, to_value = by_head.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
        query = torch.cat([_by_head(query, to_key.mT), query_end], dim=-1)
        return query, torch.cat([latent, key_end[:, 0]], dim=-1), to_value

    def _expansion(self: Any, latent: Tensor) -> Tensor:
        """`kv_b_proj` as a matrix [latent dim, outputs], even if it has an adapter or is quantised."""
        if is_plain_linear(self.kv_b_proj):
            return self.kv_b_proj.weight.T
        return self.kv_b_proj(torch.eye(latent.shape[-1], dtype=compute_dtype(latent), device=latent.device))

    def _index(self: Any, hidden: Tensor, query_latent: Tensor, rotate: Any) -> Index:
        own = self.indexer
        query, key = own.wq_b(query_latent).unflatten(-1, (own.n_heads, -1)), own.k_norm(own.wk(hidden))[:, :, None]
        query, key = (rotate(x, interleaved=self.interleaves_index)[0] for x in (query, key))
        weight = own.weights_proj(hidden.to(own.weights_proj.weight.dtype))[0].float()
        return Index(query, key[:, 0], weight * (own.softmax_scale * own.n_heads**-0.5))


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, in] times [heads, in, out]."""
    return (x.transpose(0, 1) @ matrices).transpose(0, 1)


class _GlmSparse(_Sparse):
    interleaves_index = returns_choice = True


_MIXINS: dict[str, type] = {
    "Qwen3_5GatedDeltaNet": _GatedDelta,
    "Qwen3_5MoeGatedDeltaNet": _GatedDelta,
    "Qwen3NextGatedDeltaNet": _InterleavedGatedDelta,
    "KimiLinearDeltaAttention": _KimiDelta,
    "Mamba2Mixer": _Mamba2,
    "Lfm2ShortConv": _GatedConvolution,
    "Lfm2MoeShortConv": _GatedConvolution,
    "DeepseekV32Attention": _Sparse,
    "GlmMoeDsaAttention": _GlmSparse,
}


def use_forest_layers(model: nn.Module) -> None:
    for module in model.modules():
        if (mixin := _MIXINS.get(type(module).__name__)) and not isinstance(module, mixin):
            bases: Any = mixin, type(module)
            module.__class__ = subclass(bases)


def state_sizes(model: nn.Module) -> list[int]:
    """For each recurrent layer, about how many numbers it remembers of a sequence."""
    return [module.state_size() for module in model.modules() if isinstance(module, _Recurrent)]
