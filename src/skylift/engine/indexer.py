"""The loss that trains a sparse indexer (DeepSeek-V3.2, arXiv:2512.02556, its sparse stage).

For each token it is KL(p || softmax(I)) over the tokens selected for it, where p is the attention summed over heads and
normalised, and I the indexer's score. Its inputs are detached, so it reaches no weight but the indexer's. transformers
runs an indexer without gradients and returns only its selection, so the scores are computed again here.

The gradient is known as soon as the loss is, a few rows at a time, and joins the backward pass at the attention's
output. So no [tokens, tokens] tensor is kept, and nothing has to pass between pipeline stages.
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
from skylift.ops.precision import exact

FAMILIES = {"glm_moe_dsa": "apply_rotary_pos_emb_interleave", "deepseek_v32": "apply_rotary_pos_emb"}  # and their RoPE
CHUNK_SCORES = 2**25  # 128 MiB in fp32

Factors = tuple[torch.Tensor, ...]  # of the score: [tokens, heads, dim] q, [tokens, dim] k and [tokens, heads] w


class _Watching(TorchFunctionMode):
    """Within an attention module: `then` is given the result of attention and its arguments, and returns the result."""

    def __init__(self, then: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._then, self.used = then, False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is not F.scaled_dot_product_attention:
            return result
        self.used = True
        return self._then(result, args[0][0], args[1][0], kwargs["attn_mask"][0, 0], kwargs["scale"])


class _WithGradients(torch.autograd.Function):
    """Passes `output` on, and in the backward pass gives `grads` to `factors`."""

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
        self._slope: float | None = None  # of what is minimised, for each token's loss. None outside a step
        self._losses: list[torch.Tensor] = []
        self._counting = False
        self._length: int | None = None  # the tokens of this pass that are not filler
        self._mode: _Watching | None = None
        for attention in (x for x in model.modules() if getattr(x, "indexer", None) is not None):
            rotate = getattr(inspect.getmodule(type(attention.indexer)), FAMILIES[model.config.model_type])
            attention.register_forward_pre_hook(self._enter, with_kwargs=True)
            attention.indexer.register_forward_pre_hook(partial(self._watch, rotate), with_kwargs=True)
            attention.register_forward_hook(self._leave, always_call=True)

    @contextmanager
    def over(self, tokens: int, loss_scale: float, terms: dict[str, torch.Tensor]) -> Iterator[None]:
        """Around a step of `tokens`. This rank's share of its loss, summed over layers, is put into `terms`."""
        share = 1 / (max(tokens, 1) * self._tp.size)
        self._slope, self._losses = self._weight * loss_scale * share, []
        try:
            yield
        finally:
            self._slope = None
        if self._losses:
            terms["indexer_loss"] = torch.stack(self._losses).sum() * share

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around a forward pass. A recomputation does not count again."""
        self._counting = True
        try:
            yield
        finally:
            self._counting = False

    def _enter(self, _: Any, __: Any, options: dict[str, Any]) -> None:
        self._length = None if self._slope is None else options.get("real_tokens")

    def _watch(self, rotate: Any, indexer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self._length is not None:
            # Before the indexer runs: autocast would keep the copies of its weights that it makes without gradients.
            given = dict(zip(("hidden_states", "q_resid", "position_embeddings"), args, strict=False)) | options
            inputs = given["hidden_states"].detach(), given["q_resid"].detach(), given["position_embeddings"]
            self._mode = _Watching(partial(self._teach, _factors(indexer, rotate, *inputs), self._length)).__enter__()

    def _leave(self, _: Any, __: Any, output: Any) -> None:
        mode, self._mode = self._mode, None
        if mode:
            mode.__exit__(None, None, None)
            if output is not None and not mode.used:
                raise SkyliftError("--indexer-weight cannot be used: this model's attention does not run as SDPA.")

    def _teach(self, factors: Factors, length: int, output: torch.Tensor, *attention: Any) -> torch.Tensor:
        with torch.no_grad(), exact(output):
            loss, grads = self._divergence(factors, length, *attention)
            grads = tuple(grad * (self._slope or 0.0) for grad in grads)
        if self._counting:
            self._losses.append(loss)
        return _WithGradients.apply(output, grads, *factors)

    def _divergence(
        self,
        factors: Factors,
        length: int,
        query: torch.Tensor,  # [this rank's heads, tokens, dim]
        key: torch.Tensor,
        selected: torch.Tensor,  # [tokens, tokens] bool
        scale: float,
    ) -> tuple[torch.Tensor, Factors]:
        """Summed over the first `length` tokens; and its gradients for `factors`."""
        (q, k, w), key = factors, key.float()
        total, (q_grad, k_grad, w_grad) = q.new_zeros(()), map(torch.zeros_like, factors)
        step = max(1, CHUNK_SCORES // (max(self._heads, q.shape[1]) * max(length, 1)))
        for start in range(0, length, step):
            rows = slice(start, end := min(start + step, length))
            unseen = ~selected[rows, :end]
            logits = query[:, rows].float() @ key[:, :end].mT * scale
            target = self._tp.sum(logits.masked_fill(unseen, -torch.inf).softmax(dim=-1).sum(dim=0)) / self._heads
            matches = torch.einsum("thd,sd->ths", q[rows], k[:end]).relu()
            guess = torch.einsum("th,ths->ts", w[rows], matches).masked_fill(unseen, -torch.inf).log_softmax(dim=-1)
            total = total + (torch.xlogy(target, target) - target * guess.masked_fill(unseen, 0.0)).sum()
            slopes = guess.exp() - target
            w_grad[rows] = torch.einsum("ts,ths->th", slopes, matches)
            slopes = slopes[:, None] * w[rows, :, None] * (matches > 0)
            q_grad[rows] = torch.einsum("ths,sd->thd", slopes, k[:end])
            k_grad[:end] += torch.einsum("ths,thd->sd", slopes, q[rows])
        return total, (q_grad, k_grad, w_grad)


def _factors(indexer: Any, rotate: Any, hidden: torch.Tensor, latent: torch.Tensor, angles: Any) -> Factors:
    """In fp32, such that the score of token s for token t is the sum over heads h of w[t, h] relu(q[t, h] . k[s])."""
    plain = indexer.wq_b(latent).unflatten(-1, (indexer.n_heads, -1)), indexer.k_norm(indexer.wk(hidden))[:, :, None]
    turned = rotate(*(x[..., : indexer.qk_rope_head_dim] for x in plain), *angles, unsqueeze_dim=2)
    q, k = (torch.cat([x, whole[..., x.shape[-1] :]], dim=-1)[0] for x, whole in zip(turned, plain, strict=True))
    w = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))[0].float()
    return q.float(), k[:, 0].float(), w * (indexer.softmax_scale * indexer.n_heads**-0.5)
