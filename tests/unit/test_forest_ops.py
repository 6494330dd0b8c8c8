"""Linear and sparse attention on random forests, against transformers' token-by-token forms and dense masks."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

from skylift.ops import linear_attention, linear_attention_fla, sparse_attention
from skylift.ops.forest import Forest, Segment
from skylift.ops.linear_attention import Inputs
from skylift.ops.sparse_attention import Index, SparseParams

KINDS = {"gated_delta_rule": (True, 1), "kda": (True, 8), "simple_gla": (False, 1)}  # (delta rule, decays of a head)


def random_forest(seed, lengths=(1, 2, 3, 16, 17, 32, 45, 70)):
    generator, segments, open_ones = np.random.default_rng(seed), [], []
    for _ in range(7):
        del open_ones[max(0, len(open_ones) - generator.choice([0, 0, 1, 3])) :]
        parent = segments[open_ones[-1]] if open_ones else None
        start, position = segments[-1].end if segments else 0, parent.position + len(parent) if parent else 0
        segments.append(Segment(start, start + int(generator.choice(lengths)), [-1, *open_ones][-1], position))
        open_ones.append(len(segments) - 1)
    return Forest(segments)


def token_by_token(inputs, delta, state=None):
    """One sequence's outputs and final state."""
    query, key, value, log_decay, strength = inputs
    if delta:  # transformers scales the queries itself
        given = (x[None] for x in (query * key.shape[2] ** 0.5, key, value, log_decay.expand_as(key), strength))
        output, state = recurrent_kimi_delta_attention(*given, None if state is None else state[None], True)
        return output[0], state[0]
    outputs, state = [], 0 if state is None else state
    for q, k, v, decay, step in zip(*inputs, strict=True):
        state = state * decay.exp()[..., None] + torch.einsum("hk,hv,h->hkv", k, v, step)
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    return torch.stack(outputs), state


def assert_same_with_gradients(ours, theirs, leaves):
    weights = [torch.randn_like(x) for x in theirs]
    for got, wanted in zip(*((*x, *torch.autograd.grad(x, leaves, weights)) for x in (ours, theirs)), strict=True):
        assert (got - wanted).norm() <= 3e-5 * wanted.norm()


def fla_kernel(delta):
    """The contract of flash-linear-attention's `chunk_*` functions, which need a GPU."""

    def kernel(q, k, v, g, beta=None, *, scale, initial_state, output_final_state, cu_seqlens):
        g, beta = g if g.ndim == 4 else g[..., None], beta if delta else torch.ones_like(g)
        parts = zip(*(x[0].split(cu_seqlens.diff().tolist()) for x in (q * scale, k, v, g, beta)), strict=True)
        results = [
            token_by_token(x, delta, None if initial_state is None else initial_state[n]) for n, x in enumerate(parts)
        ]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs)[None], torch.stack(states) if output_final_state else None

    return kernel


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("backend", "seed"), [(linear_attention, 0), (linear_attention, 1), (linear_attention_fla, 2)])
def test_linear_attention_on_a_forest_equals_each_path_token_by_token(monkeypatch, kind, backend, seed):
    (delta, decays), forest = KINDS[kind], random_forest(seed, (30, 64)) if seed == 1 else random_forest(seed)
    monkeypatch.setitem(sys.modules, f"fla.ops.{kind}", SimpleNamespace(**{f"chunk_{kind}": fla_kernel(delta)}))
    torch.manual_seed(seed)
    count, rates = forest.tokens, torch.tensor([0.001, 0.3, 8.0])[:, None]  # from hardly fading to gone at once
    query, key = F.normalize(torch.randn(2, count, 3, 8) + 1, dim=-1)  # keys that overlap, for the triangular system
    tensors = query, key, torch.randn(count, 3, 5), -rates * torch.rand(count, 3, decays), torch.rand(count, 3)
    inputs = Inputs(*(x.clone().requires_grad_() for x in tensors))
    paths = [token_by_token([x[forest.path(n)] for x in inputs], delta) for n in range(len(forest.segments))]
    outputs = torch.cat([output[x.position :] for (output, _), x in zip(paths, forest.segments, strict=True)])
    expected = outputs, torch.stack([state for _, state in paths])
    assert_same_with_gradients(backend.attend(inputs, forest, delta, with_states=True), expected, inputs)


def masked_attention(query, keys, index, forest, params, kept=1.0):
    visible = torch.zeros(forest.tokens, forest.tokens, dtype=torch.bool)
    for number, segment in enumerate(forest.segments):
        visible[segment.start : segment.end, forest.path(number)] = True
    scores = torch.einsum("th,ths->ts", index.weight, (index.query @ index.key.T).relu())
    best = scores.masked_fill(~visible.tril(), -torch.inf).topk(params.top_k).indices
    mask = torch.zeros_like(visible).scatter(1, best, True) & visible.tril()
    weights = (query @ keys.T * params.scale).masked_fill(~mask[:, None], -torch.inf).softmax(dim=-1)
    return weights * kept @ keys[:, : params.value_dim], mask


def sparse_inputs(forest):
    query, keys = torch.randn(forest.tokens, 3, 10).requires_grad_(), torch.randn(forest.tokens, 10).requires_grad_()
    return query, keys, Index(*(torch.randn(forest.tokens, *shape) for shape in ((32, 4), (4,), (32,))))


@pytest.mark.parametrize("seed", range(4))
def test_sparse_attention_equals_a_dense_mask_of_each_tokens_best_ancestors(monkeypatch, seed):
    monkeypatch.setattr(
        sparse_attention, "chunks", lambda n, *_, **__: [slice(x, min(x + 11, n)) for x in range(0, n, 11)]
    )
    torch.manual_seed(seed)
    forest, params = random_forest(seed), SparseParams(0.3, 12, 6)
    query, keys, index = sparse_inputs(forest)
    output, chosen = sparse_attention.attend(query, keys, index, forest, params)
    expected, mask = masked_attention(query, keys, index, forest, params)
    assert [sorted(row[row >= 0].tolist()) for row in chosen] == [row.nonzero()[:, 0].tolist() for row in mask]
    assert_same_with_gradients([output], [expected], [query, keys])


def test_dropout_in_sparse_attention_drops_the_same_weights_in_both_passes():
    forest, params = Forest([Segment(0, 10)]), SparseParams(0.3, 4, 10, dropout=0.25)
    query, _, index = sparse_inputs(forest)
    keys = torch.eye(10, requires_grad=True)  # so the output is the weights
    output, _ = sparse_attention.attend(query, keys, index, forest, params)
    expected, mask = masked_attention(query, keys, index, forest, params, (output != 0) / 0.75)
    assert 0.1 < (output == 0)[mask[:, None].expand_as(output)].float().mean() < 0.4
    assert_same_with_gradients([output], [expected], [query, keys])
