"""Each fast op against a dense formula, forward and backward."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import harness
from skylift import torch_compat
from skylift.ops import (
    attention,
    attention_cpu,
    attention_cuda,
    attention_cudnn,
    attention_flex,
    attention_op,
    attention_reference,
    blockwise_attention,
    experts,
    head,
    head_cuda,
    head_reference,
)
from skylift.ops.attention_reference import AttentionParams
from skylift.ops.forest import Forest, Segment
from skylift.ops.head_reference import Head
from skylift.ops.norm import RmsNorm
from skylift.ops.stochastic_rounding import to_bf16

FOREST = Forest(
    [
        Segment(0, 300),
        Segment(300, 320, 0, 300),
        Segment(320, 321, 1, 320),
        Segment(321, 330, 1, 320),
        Segment(330, 600, 0, 300),
        Segment(600, 601),
        Segment(601, 640),
    ]
)


def dense(query, key, value, params):
    """The whole T x T matrix, with the mask built token by token."""
    seen = torch.zeros(FOREST.tokens, FOREST.tokens, dtype=torch.bool)
    for segment in FOREST.segments:
        past, parent = [], segment.parent
        while parent >= 0:
            past = [*range(FOREST.segments[parent].start, FOREST.segments[parent].end), *past]
            parent = FOREST.segments[parent].parent
        for token in range(segment.start, segment.end):
            past.append(token)
            seen[token, past[-(params.window or len(past)) :]] = True
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * params.scale
    scores = params.softcap * torch.tanh(scores / params.softcap) if params.softcap else scores
    weights = scores.exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if params.sinks is None else params.sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def assert_same_function(ours, theirs, inputs):
    results = []
    for function in (ours, theirs):
        output = function()
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad(output, inputs, grad)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=5e-5)


def random(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("backend", [attention.attend, attention_reference.attend])
@pytest.mark.parametrize("feature", ["none", "window", "softcap", "sinks", "latent"])
def test_attention_equals_the_dense_formula(backend, feature):
    *qkv, sinks = random((640, 4, 16), (640, 2, 16), (640, 2, 8 if feature == "latent" else 16), (4,))
    options = {"window": {"window": 25}, "softcap": {"softcap": 1.5}, "sinks": {"sinks": sinks}}.get(feature, {})
    params = AttentionParams(0.2, **options)
    inputs = [*qkv, sinks] if feature == "sinks" else qkv
    assert_same_function(lambda: backend(*qkv, FOREST, params), lambda: dense(*qkv, params), inputs)


class Largest(TorchDispatchMode):
    """Notes the largest tensor that any op returns."""

    size = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            self.size = max(self.size, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_attention_never_builds_the_square_of_the_pack(softcap):
    forest = Forest([Segment(start, start + 32) for start in range(0, 2048, 32)])
    qkv = random((2048, 2, 8), (2048, 2, 8), (2048, 2, 8))
    with Largest() as largest:
        attention.attend(*qkv, forest, AttentionParams(1.0, softcap=softcap)).sum().backward()
    assert largest.size == qkv[0].numel()


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(("bias", "scale", "softcap"), [(False, 1.0, None), (False, 0.3, None), (True, 2.0, 1.5)])
def test_the_chunked_head_equals_full_logits_and_never_builds_them(monkeypatch, summed, bias, scale, softcap):
    monkeypatch.setattr(head_reference, "CHUNK_LOGITS", 500 * 16)
    (hidden,) = random((101, 8))
    layer, targets, weights = nn.Linear(8, 500, bias=bias), torch.randint(500, (101,)), torch.rand(101)
    ours, largest = Head(layer, 500, scale, softcap), Largest()

    def chunked():
        return head.summed_logprobs(ours, hidden, targets, weights) if summed else head.logprobs(ours, hidden, targets)

    def full():
        logits = layer(hidden) * scale
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        logprobs = -nn.functional.cross_entropy(logits, targets, reduction="none")
        return (logprobs * weights).sum() if summed else logprobs

    assert_same_function(chunked, full, [hidden, *layer.parameters()])
    with largest:
        chunked().sum().backward()
    assert largest.size < 101 * 500 / 4


def test_the_chunked_head_under_bf16_adds_up_its_chunks(monkeypatch):
    monkeypatch.setattr(head_reference, "CHUNK_LOGITS", 500 * 16)
    (hidden,) = random((101, 8))
    layer, targets = nn.Linear(8, 500), torch.randint(500, (101,))
    with torch.autocast("cpu", torch.bfloat16):
        ours = head.summed_logprobs(Head(layer, 500), hidden, targets, torch.ones(101))
    theirs = -nn.functional.cross_entropy(layer(hidden), targets, reduction="sum")
    got, wanted = (torch.autograd.grad(total, [hidden, layer.weight]) for total in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=2e-2, atol=2e-2)


def test_the_fast_norm_equals_torchs():
    x, weight = random((1, 9, 3, 16), (16,))
    norm = RmsNorm(nn.Parameter(weight), 1e-2)
    assert_same_function(lambda: norm(x), lambda: nn.functional.rms_norm(x, (16,), norm.weight, 1e-2), [x, norm.weight])


def test_expert_counts_are_exact_under_bf16():
    choices = torch.tensor([[0, 1]] * 1001 + [[0, 2]] * 2)  # bf16 holds neither 1001 nor 1003
    with torch.autocast("cpu", torch.bfloat16):
        assert experts.tokens_per_expert(choices, 4).tolist() == [1003, 1001, 2, 0]


def flash_by_contract(query, key, value, query_ends, key_ends, longest_query, longest_key, _, causal, *__, **options):
    """What aten's varlen flash kernel returns: the output, and the log-sum-exp as [heads, tokens].

    Its masks are aligned at the bottom right.
    """
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (longest_query, longest_key) == (query_ends.diff().max(), key_ends.diff().max())
    blocks = [torch.ones(int(q), int(k)) for q, k in zip(query_ends.diff(), key_ends.diff(), strict=True)]
    blocks = [x.tril(x.shape[1] - len(x)) if causal else x for x in blocks]
    seen = torch.block_diag(*(x.triu(x.shape[1] - len(x) - options.get("window_size_left", 10**6)) for x in blocks))
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * options["scale"]
    scores = scores.masked_fill(seen == 0, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value.repeat_interleave(2, 1)), scores.logsumexp(-1), scores


def flash_backward_by_contract(grad, query, key, value, output, lse, *layout, **options):
    """FlashAttention's backward, which takes the output and the log-sum-exp as given."""
    weights = (flash_by_contract(query, key, value, *layout, **options)[2] - lse[..., None]).exp()
    gains = torch.einsum("qhd,khd->hqk", grad, value.repeat_interleave(2, 1)) - (grad * output).sum(-1).T[..., None]
    grads = weights * gains * options["scale"]
    to_keys = torch.einsum("hqk,qhd->khd", grads, query), torch.einsum("hqk,qhd->khd", weights, grad)
    return torch.einsum("hqk,khd->qhd", grads, key.repeat_interleave(2, 1)), *(
        x.unflatten(1, (-1, 2)).sum(2) for x in to_keys
    )


@pytest.mark.parametrize("feature", ["none", "window", "sinks"])
def test_the_cuda_backend_is_right_given_the_kernels_contract(monkeypatch, feature):
    monkeypatch.setattr(torch_compat, "varlen_flash_attention", flash_by_contract)
    monkeypatch.setattr(torch_compat, "varlen_flash_attention_backward", flash_backward_by_contract)
    *qkv, sinks = random((640, 4, 16), (640, 2, 16), (640, 2, 16), (4,))
    params = AttentionParams(0.2, **{"window": {"window": 25}, "sinks": {"window": 9, "sinks": sinks}}.get(feature, {}))
    inputs = [*qkv, sinks] if feature == "sinks" else qkv
    assert_same_function(lambda: attention_cuda.attend(*qkv, FOREST, params), lambda: dense(*qkv, params), inputs)


def test_cudnn_gets_few_shapes_and_its_padding_changes_nothing(monkeypatch):
    shapes = []

    def lengths(query_ends, key_ends, *longest):
        shapes.append(longest)
        return query_ends, key_ends, query_ends.diff().max(), key_ends.diff().max()

    def with_nan(x, like):
        return torch.cat([x, torch.full((len(like) - len(x), *x.shape[1:]), torch.nan)])

    def forward(q, k, v, _, *rest, scale):
        layout, causal = lengths(*rest[:4]), rest[6]
        rows, keys = int(layout[0][-1]), int(layout[1][-1])
        output, lse, _ = flash_by_contract(q[:rows], k[:keys], v[:keys], *layout, 0.0, causal, scale=scale)
        shapes.append(len(q))
        return with_nan(output, q), with_nan(lse.T, q).T

    def backward(grad, q, k, v, output, lse, *rest, scale):
        layout, causal = lengths(*rest[3:7]), rest[8]
        rows, keys = int(layout[0][-1]), int(layout[1][-1])
        tensors = grad[:rows], q[:rows], k[:keys], v[:keys], output[:rows], lse[:, :rows]
        return list(map(with_nan, flash_backward_by_contract(*tensors, *layout, 0.0, causal, scale=scale), (q, k, v)))

    monkeypatch.setattr(attention_cudnn, "is_faster", lambda *_: True)
    monkeypatch.setattr(torch_compat, "cudnn_attention", forward)
    monkeypatch.setattr(torch_compat, "cudnn_attention_backward", backward)
    qkv, params = random((640, 4, 16), (640, 2, 16), (640, 2, 16)), AttentionParams(0.2)
    assert_same_function(lambda: attention_cuda.attend(*qkv, FOREST, params), lambda: dense(*qkv, params), qkv)
    assert shapes[:6] == [(512, 512), 640, (512, 512), 320, (16, 32), 10]


def test_a_prefix_is_read_where_it_lies():
    """32 branches on a prompt: every call takes slices, so no key is copied."""
    forest = Forest([Segment(0, 400), *(Segment(400 + 10 * n, 410 + 10 * n, 0, 400) for n in range(32))])
    schedule = blockwise_attention.block_schedule(forest)
    blocks = attention_cuda.BLOCK_KERNEL.split(schedule, AttentionParams(1.0), torch.device("cpu"))
    assert [(x.rows, x.columns) for x in blocks] == [(slice(0, 720),) * 2, (slice(400, 720), slice(0, 400))]


@pytest.mark.parametrize("feature", ["none", "window", "softcap", "sinks", "latent"])
def test_the_custom_op_is_one_graph_for_any_forest(feature):
    torch.compiler.reset()
    *qkv, sinks = random((640, 4, 16), (640, 2, 16), (640, 2, 8 if feature == "latent" else 16), (4,))
    options = {"window": {"window": 25}, "softcap": {"softcap": 1.5}, "sinks": {"sinks": sinks}}.get(feature, {})
    params, inputs = AttentionParams(0.2, **options), [*qkv, sinks] if feature == "sinks" else qkv
    traced = torch.compile(attention_op.attend, backend="aot_eager", fullgraph=True, dynamic=True)
    traced = torch_compat.without_duck_shapes(traced)
    traced(*qkv, Forest([Segment(0, 640)]), params)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_function(lambda: traced(*qkv, FOREST, params), lambda: dense(*qkv, params), inputs)


def test_rounding_to_bf16_is_right_on_average_and_keeps_what_is_exact():
    values = torch.tensor([1.001, -3.3e-7, 0.999 * 256])
    rounded = torch.stack([to_bf16(values, torch.tensor(float(salt))) for salt in range(4000)]).double()
    torch.testing.assert_close(rounded.mean(0), values.double(), rtol=2e-4, atol=0)
    assert ((rounded / values - 1).abs() < 2**-7).all()
    cuda_nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    exact = torch.cat([torch.tensor([0.0, -1.5, torch.inf]), cuda_nan])
    torch.testing.assert_close(to_bf16(exact, torch.tensor(7.0)).float(), exact, rtol=0, atol=0, equal_nan=True)


def test_the_experts_backward_pass_gathers_and_never_scatters():
    rows, weights = random((9, 4), (9, 2))
    choices = torch.randn(9, 5).topk(2).indices

    def ours():
        sorted_rows, ids, orders = experts.sort_by_expert(rows, choices)
        return experts.combine(sorted_rows * (ids[:, None] + 1), orders, weights)

    assert_same_function(ours, lambda: rows * ((choices + 1) * weights).sum(1, keepdim=True), [rows, weights])
    with torch.profiler.profile() as profile:
        ours().sum().backward()
    assert not any("index_add" in event.name for event in profile.events())


def around_a_ring(backend, count, qkv, grad, params):
    """The output and the gradients, from every pair of `count` ranks in turn. Token t is on rank t mod `count`."""
    output, totals = torch.empty_like(qkv[0]), [torch.zeros_like(x) for x in qkv]
    for query_rank in range(count):
        order = [(query_rank - step) % count for step in range(count)]
        pairs = [(blockwise_attention.block_schedule(FOREST, count, query_rank, x), [query_rank, x, x]) for x in order]
        softmax = blockwise_attention.OnlineSoftmax.empty(qkv[0][query_rank::count])
        for schedule, starts in pairs:
            backend.merge_into(softmax, *(x[at::count] for x, at in zip(qkv, starts, strict=True)), schedule, params)
        output[query_rank::count], lse = softmax.finished(None, output.dtype)
        for schedule, starts in pairs:
            inputs, sums = ([x[at::count] for x, at in zip(xs, starts, strict=True)] for xs in (qkv, totals))
            backend.add_gradients(
                sums, grad[query_rank::count], *inputs, output[query_rank::count], lse, schedule, params
            )
    return [output, *totals]


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        (attention_cpu.BLOCK_KERNEL, {}),
        (attention_cuda.BLOCK_KERNEL, {}),
        (blockwise_attention.REFERENCE, {"window": 25, "softcap": 1.5}),
    ],
)
def test_a_rings_blocks_merge_into_the_dense_formula(monkeypatch, count, backend, options):
    monkeypatch.setattr(torch_compat, "varlen_flash_attention", flash_by_contract)
    monkeypatch.setattr(torch_compat, "varlen_flash_attention_backward", flash_backward_by_contract)
    *qkv, grad = random((640, 4, 16), (640, 2, 16), (640, 2, 16), (640, 4, 16))
    expected = dense(*qkv, params := AttentionParams(0.2, **options))
    with torch.no_grad():
        got = around_a_ring(backend, count, qkv, grad, params)
    torch.testing.assert_close(got, [expected, *torch.autograd.grad(expected, qkv, grad)], rtol=1e-4, atol=5e-5)


def test_torchs_own_flash_kernel_accepts_our_blocks():
    *qkv, grad = (torch.empty(640, heads, 16, device="meta", dtype=torch.bfloat16) for heads in (4, 2, 2, 4))
    softmax, schedule, totals = (
        blockwise_attention.OnlineSoftmax.empty(grad),
        blockwise_attention.block_schedule(FOREST),
        [x.float() for x in qkv],
    )
    attention_cuda.BLOCK_KERNEL.merge_into(softmax, *qkv, schedule, AttentionParams(0.2))
    output, lse = softmax.finished(None, torch.bfloat16)
    attention_cuda.BLOCK_KERNEL.add_gradients(totals, grad, *qkv, output, lse, schedule, AttentionParams(0.2))
    assert lse.shape == (640, 4)
    leaves = [x.requires_grad_() for x in qkv]
    attention_cuda.attend(*leaves, FOREST, AttentionParams(0.2, 25)).sum().backward()
    assert [x.grad.shape for x in leaves] == [x.shape for x in leaves]


def test_every_rank_of_a_ring_has_an_even_share_of_the_causal_work():
    def work(query_rank):
        blocks = [
            block
            for key_rank in range(4)
            for block in blockwise_attention.block_schedule(FOREST, 4, query_rank, key_rank).blocks()
        ]
        return sum((q.stop - q.start) * (k.stop - k.start) / (1 + causal) for q, k, causal in blocks)

    assert max(map(work, range(4))) < 1.03 * min(map(work, range(4)))


@pytest.mark.parametrize("feature", ["window", "softcap", "sinks"])
@pytest.mark.filterwarnings("ignore")
@harness.needs_torch_2_9
def test_flex_attention_equals_the_dense_formula(monkeypatch, feature):
    """Forward only and uncompiled, which is all that torch has of it on a CPU."""
    monkeypatch.setattr(attention_flex, "compiled", lambda function: function)
    *qkv, sinks = (x.detach() for x in random((640, 4, 16), (640, 2, 16), (640, 2, 16), (4,)))
    params = AttentionParams(0.2, **{feature: {"window": 25, "softcap": 1.5, "sinks": sinks}[feature]})
    torch.testing.assert_close(attention_flex.attend(*qkv, FOREST, params), dense(*qkv, params), rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gpus_head_is_right_and_compiles_to_one_graph(monkeypatch, dtype):
    traced = torch.compile(head_cuda._softmax, backend="aot_eager", fullgraph=True, dynamic=True)
    monkeypatch.setattr(head_cuda, "compiled", lambda _: traced)
    hidden, matrix = random((101, 8), (500, 8))
    targets, grads = torch.randint(500, (101,)), torch.rand(101)
    expected = -nn.functional.cross_entropy(hidden @ matrix.T, targets, reduction="none")
    with torch.no_grad():
        got = head_cuda.run(hidden.to(dtype), matrix, targets, 24, grads)
    for ours, theirs in zip(got, [expected, *torch.autograd.grad(expected, [hidden, matrix], grads)], strict=True):
        assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 2e-2) * theirs.norm()
