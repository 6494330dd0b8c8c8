"""The loss that trains a sparse indexer (DeepSeek-V3.2, arXiv:2512.02556, its sparse stage).

For each token it is KL(p || softmax(I)) over the tokens selected for it, where p is the attention averaged over heads
and I is the indexer's score. The indexer's inputs are detached, so the loss trains only the indexer. transformers runs
the indexer without gradients and returns only its selection, so the scores are recomputed here.

The gradient is computed with the loss, in chunks of rows, and is injected into the backward pass at the attention's
output. So no [tokens, tokens] tensor is saved, and nothing has to pass between pipeline stages.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from skylift.distributed.collectives import Axis
from skylift.errors import SkyliftError
from skylift.ops.precision import no_autocast

# The model types that have an indexer, each with the function that applies its RoPE.
FAMILIES = {"glm_moe_dsa": "apply_rotary_pos_emb_interleave", "deepseek_v32": "apply_rotary_pos_emb"}
CHUNK_SCORES = 2**25  # 128 MiB in fp32

Factors = tuple[torch.Tensor, ...]  # The score's q [tokens, heads, dim], k [tokens, dim] and w [tokens, heads].


class _SdpaInterceptor(TorchFunctionMode):
    """Replaces the output of scaled_dot_product_attention by `callback(output, query, key, mask, scale)`."""

    def __init__(self, callback: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._callback, self.used = callback, False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is not F.scaled_dot_product_attention:
            return result
        self.used = True
        return self._callback(result, args[0][0], args[1][0], kwargs["attn_mask"][0, 0], kwargs["scale"])


class _InjectGradients(torch.autograd.Function):
    """The identity on `output`. Its backward pass gives `factors` the precomputed `grads`."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, grads: Factors, *factors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*grads)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return grad, None, *ctx.saved_tensors


class IndexerLoss:
    def __init__(self, model: Any, weight: float, tp: Axis) -> None:
        self._weight, self._tp, self._heads = weight, tp, model.config.num_attention_heads
        self._grad_scale: float | None = None  # The weight of one token's loss in the total. None outside a step.
        self._losses: list[torch.Tensor] = []
        self._counting = False
        self._length: int | None = None  # The tokens of this forward pass, without padding.
        self._mode: _SdpaInterceptor | None = None
        for attention in (x for x in model.modules() if getattr(x, "indexer", None) is not None):
            rope = getattr(inspect.getmodule(type(attention.indexer)), FAMILIES[model.config.model_type])
            attention.register_forward_pre_hook(self._before_attention, with_kwargs=True)
            attention.indexer.register_forward_pre_hook(partial(self._before_indexer, rope), with_kwargs=True)
            attention.register_forward_hook(self._after_attention, always_call=True)

    @contextmanager
    def train_step(self, tokens: int, loss_scale: float, metrics: dict[str, torch.Tensor]) -> Iterator[None]:
        """Train the indexer for a step of `tokens`, and add this rank's part of its loss to `metrics`."""
        norm = 1 / (max(tokens, 1) * self._tp.size)
        self._grad_scale, self._losses = self._weight * loss_scale * norm, []
        try:
            yield
        finally:
            self._grad_scale = None
        if self._losses:
            metrics["indexer_loss"] = torch.stack(self._losses).sum() * norm

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Count the losses of one forward pass. Those of a recomputation by activation checkpointing do not count."""
        self._counting = True
        try:
            yield
        finally:
            self._counting = False

    def _before_attention(self, _: Any, __: Any, options: dict[str, Any]) -> None:
        self._length = None if self._grad_scale is None else options.get("real_tokens")

    def _before_indexer(self, rope: Any, indexer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self._length is not None:
            # This must come first. The indexer runs without gradients, and autocast would cache those weight copies.
            given = dict(zip(("hidden_states", "q_resid", "position_embeddings"), args, strict=False)) | options
            inputs = given["hidden_states"].detach(), given["q_resid"].detach(), given["position_embeddings"]
            callback = partial(self._add_loss, _factors(indexer, rope, *inputs), self._length)
            self._mode = _SdpaInterceptor(callback).__enter__()

    def _after_attention(self, _: Any, __: Any, output: Any) -> None:
        mode, self._mode = self._mode, None
        if mode:
            mode.__exit__(None, None, None)
            if output is not None and not mode.used:
                raise SkyliftError("--indexer-weight cannot be used: this model's attention does not run as SDPA.")

    def _add_loss(self, factors: Factors, length: int, output: torch.Tensor, *attention: Any) -> torch.Tensor:
        with torch.no_grad(), no_autocast(output):
            loss, grads = self._divergence(factors, length, *attention)
            grads = tuple(grad * (self._grad_scale or 0.0) for grad in grads)
        if self._counting:
            self._losses.append(loss)
        return _InjectGradients.apply(output, grads, *factors)

    def _divergence(
        self, factors: Factors, length: int, query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, Factors]:
        """Return the KL divergence summed over the first `length` tokens, and its gradients for `factors`.

        `query` and `key` are [this rank's heads, tokens, dim]. `mask` is [tokens, tokens], true where selected.
        """
        (q, k, w), key = factors, key.float()
        total, (q_grad, k_grad, w_grad) = q.new_zeros(()), map(torch.zeros_like, factors)
        step = max(1, CHUNK_SCORES // (max(self._heads, q.shape[1]) * max(length, 1)))
        for start in range(0, length, step):
            rows = slice(start, end := min(start + step, length))
            masked = ~mask[rows, :end]
            logits = query[:, rows].float() @ key[:, :end].mT * scale
            target = (
                self._tp.all_reduce(logits.masked_fill(masked, -torch.inf).softmax(dim=-1).sum(dim=0)) / self._heads
            )
            matches = torch.einsum("thd,sd->ths", q[rows], k[:end]).relu()
            logprobs = torch.einsum("th,ths->ts", w[rows], matches).masked_fill(masked, -torch.inf).log_softmax(dim=-1)
            total = total + (torch.xlogy(target, target) - target * logprobs.masked_fill(masked, 0.0)).sum()
            score_grad = logprobs.exp() - target
            w_grad[rows] = torch.einsum("ts,ths->th", score_grad, matches)
            score_grad = score_grad[:, None] * w[rows, :, None] * (matches > 0)
            q_grad[rows] = torch.einsum("ths,sd->thd", score_grad, k[:end])
            k_grad[:end] += torch.einsum("ths,thd->sd", score_grad, q[rows])
        return total, (q_grad, k_grad, w_grad)


def _factors(indexer: Any, rope: Any, hidden: torch.Tensor, latent: torch.Tensor, cos_sin: Any) -> Factors:
    """Return q, k and w in fp32. The score of token s for token t is the sum over h of w[t, h] relu(q[t, h] . k[s])."""
    plain = indexer.wq_b(latent).unflatten(-1, (indexer.n_heads, -1)), indexer.k_norm(indexer.wk(hidden))[:, :, None]
    rotated = rope(*(x[..., : indexer.qk_rope_head_dim] for x in plain), *cos_sin, unsqueeze_dim=2)
    q, k = (torch.cat([x, whole[..., x.shape[-1] :]], dim=-1)[0] for x, whole in zip(rotated, plain, strict=True))
    w = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))[0].float()
    return q.float(), k[:, 0].float(), w * (indexer.softmax_scale * indexer.n_heads**-0.5)
