"""A stand-in for torch_npu on the CPU: the documented maths, and an error for whatever the documents forbid.

Each rule names its source in Ascend/op-plugin (at 517f2e7d), unless it says MindSpeed. Nothing here imports Skylift.
Autograd differentiates the forward ops. The backward ops that Skylift never calls itself are for npu_wheel.py.
"""

from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F

ATTENTION = "docs/zh/custom_APIs/torch_npu/torch_npu-npu_fusion_attention.md"
NORM = "docs/zh/custom_APIs/torch_npu/（beta）torch_npu-npu_rms_norm.md"
SWIGLU = "docs/zh/custom_APIs/torch_npu/（beta）torch_npu-npu_swiglu.md"
ROTARY = "docs/zh/custom_APIs/torch_npu/torch_npu-npu_rotary_mul.md"
GROUPED = "docs/zh/custom_APIs/torch_npu/torch_npu-npu_grouped_matmul.md"
INDEXER = "docs/zh/custom_APIs/torch_npu/torch_npu-npu_lightning_indexer.md"
SPARSE = "docs/zh/custom_APIs/torch_npu/torch_npu-npu_sparse_flash_attention.md"
PERMUTE = "codegen/templates/_op_plugin_docs.py"
DERIVATIVES = "op_plugin/config/derivatives.yaml"
MX = "MindSpeed: mindspeed/fsdp/quantization/module/linear_mxfp8.py"
MC2 = "docs/zh/custom_APIs/torch_npu/torch_npu-npu_all_gather_base_mm.md, and npu_mm_reduce_scatter_base.md"
MC2_TYPES, MC2_LEAST = (torch.float16, torch.bfloat16), 256
communicators = {}
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
float8_e8m0fnu = object()
calls = Counter()
chip = "Ascend910B2"

npu = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 8,
    set_device=lambda index: None,
    current_device=lambda: 0,
    get_device_name=lambda index=None: chip,
    is_bf16_supported=lambda: True,
    set_compile_mode=lambda jit_compile: calls.update({"jit_compile": jit_compile}),
    mem_get_info=lambda: (60 << 30, 64 << 30),
    memory_reserved=lambda: 0,
    memory_allocated=lambda: 0,
    max_memory_allocated=lambda: 0,
    empty_cache=lambda: None,
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
    **{name: getattr(torch.cpu, name) for name in ("Stream", "Event", "stream", "current_stream", "synchronize")},
)


def require(condition, source, rule):
    if not condition:
        raise RuntimeError(f"{rule} ({source})")


def op(function):
    """Counts the call. Autocast does not reach into a kernel."""

    def call(*args, **kwargs):
        calls[function.__name__] += 1
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return call


def _blocks(query, key, value, heads, layout, scale, atten_mask, sparse_mode, qlen, kvlen, before=0, after=0):
    """For each sequence: its rows of the queries and of the keys, and its masked scores [heads, queries, keys]."""
    require(layout == "TND" and query.ndim == 3 and heads == query.shape[1], ATTENTION, "TND, and head_num is N")
    require(query.dtype == key.dtype == value.dtype and query.dtype in FLOATS, ATTENTION, "one floating type")
    require(key.shape == value.shape and query.shape[2] == key.shape[2] <= 768, ATTENTION, "k and v alike, D <= 768")
    require(heads <= 256 and heads % key.shape[1] == 0, ATTENTION, "Nq <= 256, and a multiple of Nkv")
    for ends, tensor in ((qlen, query), (kvlen, key)):
        require(type(ends) is list and all(type(x) is int for x in ends), ATTENTION, "lengths are List[int]")
        require(ends[0] > 0 and ends == sorted(ends) and ends[-1] == len(tensor), ATTENTION, "running totals, no 0")
        require(len(ends) <= 1024 and len(tensor) <= 2**20, ATTENTION, "at most 1K sequences and 1M tokens")
    if atten_mask is not None:
        require(sparse_mode in (3, 4), ATTENTION, "this double has modes 3 and 4 only")
        compressed = atten_mask.shape == (2048, 2048) and atten_mask.dtype in (torch.bool, torch.uint8)
        require(compressed and atten_mask[0, 1] and not atten_mask[1, :2].any(), ATTENTION, "the 2048x2048 mask")
    for (a, b), (c, d) in zip(pairwise([0, *qlen]), pairwise([0, *kvlen]), strict=True):
        keys = key[c:d].repeat_interleave(heads // key.shape[1], 1)
        scores = torch.einsum("qnd,knd->nqk", query[a:b].float(), keys.float()) * scale
        if atten_mask is not None:  # with no mask, sparse_mode has no effect
            behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
            hidden = behind < 0 if sparse_mode == 3 else (behind > before) | (behind < -after)
            require(not hidden.all(dim=1).any(), ATTENTION, "no row is masked whole")
            scores = scores.masked_fill(hidden, -torch.inf)
        yield slice(a, b), slice(c, d), scores


def _statistics(parts, softmax_layout):
    """[T, N, 8]. By default the data lies head by head within each sequence, whatever the shape says."""
    require(softmax_layout in ("", "TND"), ATTENTION, "softmax_layout is TND or empty")
    flat = torch.cat([(part.T if softmax_layout else part).flatten() for part in parts])
    return flat.view(-1, len(parts[0]), 1).repeat(1, 1, 8).detach()


@op
def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, pre_tockens=2**31 - 1,
    next_tockens=2**31 - 1, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0, softmax_layout="", sink=None
):  # fmt: skip
    require(sink is None or (sink.dtype, sink.shape) == (torch.float32, (head_num,)), ATTENTION, "sink is fp32 [N]")
    rule = scale, atten_mask, sparse_mode, actual_seq_qlen, actual_seq_kvlen, pre_tockens, next_tockens
    outputs, largest, sums = [], [], []
    for _, seen, scores in _blocks(query, key, value, head_num, input_layout, *rule):
        largest.append(scores.amax(-1).detach())
        weights = (scores - largest[-1][..., None]).exp()
        sums.append(weights.sum(-1) + (0 if sink is None else (sink[:, None] - largest[-1]).exp()))
        values = value[seen].repeat_interleave(head_num // key.shape[1], 1).float()
        outputs.append(torch.einsum("nqk,knd->qnd", weights / sums[-1][..., None], values))
    statistics = (_statistics(parts, softmax_layout) for parts in (largest, sums))
    return torch.cat(outputs).to(query.dtype), *statistics, torch.empty(0), 0, 0, 0


@op
def npu_fusion_attention_grad(
    query, key, value, dy, head_num, input_layout, *, atten_mask=None, softmax_max=None, softmax_sum=None,
    attention_in=None, scale_value=1.0, pre_tockens=2**31 - 1, next_tockens=2**31 - 1, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0, softmax_layout="", softmax_in=None, sink=None
):  # fmt: skip
    for given in (softmax_max, softmax_sum):
        require((given.dtype, given.shape) == (torch.float32, (*query.shape[:2], 8)), ATTENTION, "fp32 [T, N, 8]")
    require(dy.dtype == attention_in.dtype == query.dtype, DERIVATIVES, "dy and attention_in are as the output")
    group, grads = head_num // key.shape[1], [torch.zeros_like(x, dtype=torch.float32) for x in (query, key, value)]
    rule = scale_value, atten_mask, sparse_mode, actual_seq_qlen, actual_seq_kvlen, pre_tockens, next_tockens
    sink_grad = torch.empty(0) if sink is None else torch.zeros_like(sink)
    for rows, seen, scores in _blocks(query, key, value, head_num, input_layout, *rule):
        stored = (x[rows, :, 0] for x in (softmax_max, softmax_sum))
        largest, total = ((x.T if softmax_layout else x.reshape(head_num, -1))[..., None] for x in stored)
        weights, slope = (scores - largest).exp() / total, dy[rows].float()
        keys, values = (x[seen].repeat_interleave(group, 1).float() for x in (key, value))
        mean_gain = (slope * attention_in[rows]).sum(-1).T[..., None]
        gains = torch.einsum("qnd,knd->nqk", slope, values) - mean_gain
        if sink is not None:
            sink_grad -= ((sink[:, None, None] - largest).exp() / total * mean_gain).sum((1, 2))
        grads[0][rows] = torch.einsum("nqk,knd->qnd", weights * gains * scale_value, keys)
        for grad, left, right in ((grads[1], weights * gains * scale_value, query[rows]), (grads[2], weights, slope)):
            grad[seen] = torch.einsum("nqk,qnd->knd", left, right.float()).unflatten(1, (-1, group)).sum(2)
    return *(grad.to(query.dtype) for grad in grads), torch.empty(0), sink_grad


@op
def npu_rms_norm(x, gamma, epsilon=1e-6):
    require(2 <= x.ndim <= 8 and gamma.shape == x.shape[-gamma.ndim :], NORM, "2 to 8 dims; gamma is the last ones")
    require(x.dtype in FLOATS and gamma.dtype in (x.dtype, torch.float32), NORM, "gamma is fp32 or as x")
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x.float() * inverse * gamma).to(x.dtype), inverse.detach()


@op
def npu_rms_norm_backward(dy, x, gamma, rstd):
    normed, slope = x * rstd, dy.float() * gamma
    x_grad = (slope - normed * (slope * normed).mean(-1, keepdim=True)) * rstd
    return x_grad.to(x.dtype), (dy * normed).flatten(0, -2).sum(0)


@op
def npu_swiglu(x, dim=-1):
    require(x.is_contiguous() and x.numel() and x.shape[dim] % 2 == 0, SWIGLU, "contiguous, not empty, and even")
    first, second = x.float().chunk(2, dim)
    return (F.silu(first) * second).to(x.dtype)


@op
def npu_swiglu_backward(grad, x, dim=-1):
    first, second = x.float().chunk(2, dim)
    slope = first.sigmoid() * (1 + first * (1 - first.sigmoid()))
    return torch.cat([grad * second * slope, grad * F.silu(first)], dim).to(x.dtype)


def _quarter_turn(x, rotary_mode):
    require(rotary_mode in ("half", "interleave"), ROTARY, "rotary_mode is half or interleave")
    if rotary_mode == "half":
        return torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


@op
def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    require(x.ndim == 4 and r1.shape == r2.shape == (1, x.shape[1], 1, x.shape[3]), ROTARY, "BSND with 1S1D")
    require(x.shape[3] < 896 and x.shape[3] % 2 == 0 and x.shape[2] < 1000, ROTARY, "D < 896 and even; N < 1000")
    require(x.dtype == r1.dtype == r2.dtype, ROTARY, "one type")
    require(max(r1.abs().max(), r2.abs().max()) <= 1, ROTARY, "r1 and r2 lie in [-1, 1]")
    return (x.float() * r1 + _quarter_turn(x.float(), rotary_mode) * r2).to(x.dtype)


@op
def npu_rotary_mul_backward(grad, x, r1, r2, rotary_mode="half"):
    table_grads = ((grad * each).sum(2, keepdim=True) for each in (x, _quarter_turn(x, rotary_mode)))
    return (grad.float() * r1 - _quarter_turn(grad.float() * r2, rotary_mode)).to(x.dtype), *table_grads


@op
@torch.no_grad()  # it has no entry in DERIVATIVES
def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    (left,), (right,) = x, weight
    require(left.dtype == right.dtype and left.dtype in FLOATS and left.ndim == 2, GROUPED, "2-D x, of weight's type")
    require(split_item in (2, 3) and group_type in (0, 2) and group_list_type == 0, GROUPED, "one x, one y")
    require(group_list.dtype == torch.int64 and len(group_list) <= 1024, GROUPED, "at most 1024 groups, in int64")
    require(max(right.shape[1:]) < 65536, GROUPED, "the inner axes are below 65536")
    spans = list(pairwise([0, *group_list.tolist()]))
    require(all(a <= b for a, b in spans) and spans[-1][1] == left.shape[group_type // 2], GROUPED, "running totals")
    if group_type == 2:
        require(left.T.is_contiguous() and right.ndim == 2, "MindSpeed: core/transformer/moe", "x comes transposed")
        return [torch.stack([left[:, a:b] @ right[a:b] for a, b in spans])]
    require(left.is_contiguous() and right.ndim == 3, GROUPED, "x is not transposed, and weight is 3-D")
    return [torch.cat([left[a:b] @ matrix for (a, b), matrix in zip(spans, right, strict=True)])]


@op
def npu_moe_token_permute(tokens, indices, num_out_tokens=None, padded_mode=False):
    require(tokens.dtype == torch.bfloat16 and indices.dtype == torch.int64, PERMUTE, "bf16 tokens, int64 indices")
    require(tokens.ndim == indices.ndim == 2 and indices.shape[1] <= 512 and not padded_mode, PERMUTE, "2-D; K <= 512")
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices.shape[1]], order.argsort().int()


@op
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    require(permuted_tokens.dtype == probs.dtype == torch.bfloat16, PERMUTE, "bf16 tokens and probs")
    rows = permuted_tokens[sorted_indices.long()].view(*probs.shape, -1)
    return (rows.float() * probs[..., None]).sum(1).bfloat16()


@op
def npu_moe_token_permute_grad(tokens, grad, indices, sorted_indices):
    return npu_moe_token_permute_grad_v2(grad, sorted_indices, len(tokens), tokens.dtype, indices.shape[1])


@op
def npu_moe_token_unpermute_grad(permuted_tokens, grad, sorted_indices, probs=None):
    rows_grad = torch.empty_like(permuted_tokens)
    rows_grad[sorted_indices.long()] = (grad[:, None] * probs[..., None]).flatten(0, 1)
    rows = permuted_tokens[sorted_indices.long()].view(*probs.shape, -1)
    return rows_grad, (rows.float() * grad[:, None]).sum(-1).to(probs.dtype)


# Newer releases differentiate through these three instead, so as to save fewer tensors.
@op
def npu_moe_token_permute_grad_v2(grad, sorted_indices, tokens, dtype, top_k):
    return grad[sorted_indices.long()].view(tokens, top_k, -1).float().sum(1).to(dtype)


def _npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    return npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs), permuted_tokens.clone()


def npu_moe_token_unpermute_grad_v2(grad, sorted_indices, _rows, _dtype, probs=None, permuted_tokens=None):
    return npu_moe_token_unpermute_grad(permuted_tokens, grad, sorted_indices, probs)


def _causal_pairs(query_ends, key_ends, source):
    """[queries, keys], true within a sequence under sparse_mode 3; and each query's first key."""
    require(query_ends.dtype == key_ends.dtype == torch.int32, source, "running totals in int32")
    spans = list(zip(pairwise([0, *query_ends.tolist()]), pairwise([0, *key_ends.tolist()]), strict=True))
    blocks = [torch.ones(q1 - q0, k1 - k0).tril(k1 - k0 - q1 + q0) for (q0, q1), (k0, k1) in spans]
    return torch.block_diag(*blocks).bool(), torch.cat([torch.full((q1 - q0, 1), k0) for (q0, q1), (k0, _) in spans])


@op
def npu_lightning_indexer(
    query,
    key,
    weights,
    *,
    actual_seq_lengths_query,
    actual_seq_lengths_key,
    layout_query,
    layout_key,
    sparse_count=2048,
):
    require(layout_query == layout_key == "TND" and key.shape[1:] == (1, 128), INDEXER, "one key head of 128")
    require(query.dtype == key.dtype == weights.dtype and query.dtype in FLOATS[:2], INDEXER, "one half type")
    require(query.shape[1] <= 64 and 1 <= sparse_count <= 2048, INDEXER, "at most 64 heads and 2048 picks")
    require(all(x.is_contiguous() for x in (query, key, weights)), INDEXER, "contiguous tensors")
    visible, first = _causal_pairs(actual_seq_lengths_query, actual_seq_lengths_key, INDEXER)
    scores = torch.einsum("tn,tns->ts", weights.float(), (query.float() @ key[:, 0].float().T).relu())
    values, picks = F.pad(scores.masked_fill(~visible, -torch.inf), (0, sparse_count), value=-torch.inf).topk(
        sparse_count
    )
    return (picks - first).masked_fill(values.isinf(), -1).int()[:, None], query.new_empty(0)


def _sparse_weights(query, key, picks, scale, query_rope, key_rope, query_ends, key_ends):
    visible, first = _causal_pairs(query_ends, key_ends, SPARSE)
    rows = (picks[:, 0] + first).masked_fill(picks[:, 0] < 0, len(key))
    picked = F.pad(torch.zeros_like(visible), (0, 1)).scatter(1, rows, True)[:, :-1]
    scores = torch.cat([query, query_rope], -1).float() @ torch.cat([key, key_rope], -1)[:, 0].float().T * scale
    return scores.masked_fill(~(picked & visible)[:, None], -torch.inf).softmax(dim=-1)


@op
def npu_sparse_flash_attention(
    query, key, value, sparse_indices, scale_value, *, actual_seq_lengths_query, actual_seq_lengths_kv, query_rope,
    key_rope, layout_query, layout_kv, attention_mode, return_softmax_lse=False
):  # fmt: skip
    tensors = query, key, value, query_rope, key_rope
    require(layout_query == layout_kv == "TND" and attention_mode == 2, SPARSE, "one layout, and the absorbed form")
    require(key.shape[1:] == (1, 512) and key_rope.shape[1:] == (1, 64) and value.equal(key), SPARSE, "512 and 64")
    require(query.shape[1] in [2**n for n in range(8)], SPARSE, "a power of two of heads, up to 128")
    require({x.dtype for x in tensors} == {query.dtype} <= set(FLOATS[:2]), SPARSE, "one half type")
    require(all(x.is_contiguous() for x in (*tensors, sparse_indices)), SPARSE, "contiguous tensors")
    is_ordered = ((sparse_indices < 0).int().diff() >= 0).all()
    require(sparse_indices.dtype == torch.int32 and is_ordered, SPARSE, "int32, with the valid indices first")
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    weights = _sparse_weights(query, key, sparse_indices, scale_value, query_rope, key_rope, *lengths)
    statistics = torch.zeros((1, *query.shape[:2]) if return_softmax_lse else 0)  # The double's backward needs none.
    return (weights @ value[:, 0].float()).to(query.dtype), statistics, statistics.clone()


@op
def npu_sparse_flash_attention_grad(
    query, key, value, sparse_indices, d_out, out, softmax_max, softmax_sum, scale_value, sparse_block_size, *,
    query_rope, key_rope, actual_seq_qlen, actual_seq_kvlen, layout, attention_mode
):  # fmt: skip
    require(softmax_max.numel() and softmax_sum.numel(), DERIVATIVES, "return_softmax_lse in the forward pass")
    require((layout, attention_mode, sparse_block_size) == ("TND", 2, 1), DERIVATIVES, "as in the forward pass")
    weights = _sparse_weights(
        query, key, sparse_indices, scale_value, query_rope, key_rope, actual_seq_qlen, actual_seq_kvlen
    )
    gains = d_out.float() @ value[:, 0].float().T
    slopes = weights * (gains - (weights * gains).sum(-1, keepdim=True)) * scale_value

    def of_keys(left, right):
        return torch.einsum("tns,tnd->sd", left, right.float())[:, None]

    grads = slopes @ key[:, 0].float(), of_keys(slopes, query), of_keys(weights, d_out)
    return tuple(x.to(query.dtype) for x in (*grads, slopes @ key_rope[:, 0].float(), of_keys(slopes, query_rope)))


def _check_mc2(x1, x2, hcom, world_size):
    require(x1.dtype == x2.dtype and x1.dtype in MC2_TYPES and x1.ndim == x2.ndim == 2, MC2, "2-D, half precision")
    require(x1.is_contiguous() and MC2_LEAST <= x1.shape[1] == len(x2) < 65535, MC2, "x1 as it lies; k in [256, 65535)")
    require(type(hcom) is str and world_size == communicators[hcom].size() in (2, 4, 8), MC2, "2, 4 or 8 ranks")


@op
@torch.no_grad()  # neither has an entry in DERIVATIVES
def npu_all_gather_base_mm(x1, x2, hcom, world_size, *, gather_output=True):
    _check_mc2(x1, x2, hcom, world_size)
    parts = [torch.empty_like(x1) for _ in range(world_size)]
    dist.all_gather(parts, x1, communicators[hcom])
    return torch.cat(parts) @ x2, torch.cat(parts) if gather_output else torch.empty(0)


@op
@torch.no_grad()
def npu_mm_reduce_scatter_base(x1, x2, hcom, world_size):
    _check_mc2(x1, x2, hcom, world_size)
    require(len(x1) % world_size == 0, MC2, "m is a multiple of world_size")
    dist.all_reduce(total := x1 @ x2, group=communicators[hcom])
    return total.chunk(world_size)[communicators[hcom].rank()].clone()


def backend_of(group, device):
    """What HCCL's process group has and gloo's lacks: the name by which the MC2 kernels know it."""
    communicators[group.group_name] = group
    return SimpleNamespace(get_hccl_comm_name=lambda rank: group.group_name)


@op
def npu_dynamic_mx_quant(x, *, axis=-1, dst_type=None):
    require(chip.startswith("Ascend950") and dst_type == torch.float8_e4m3fn and axis == -1, MX, "e4m3 on Ascend 950")
    require(x.dtype in FLOATS[:2], MX, "half precision")
    blocks = F.pad(x.detach().float(), (0, -x.shape[1] % 64)).unflatten(1, (-1, 32))
    powers = (blocks.abs().amax(-1).log2().floor() - 8).clamp(min=-127)  # the OCP rule: e4m3 goes up to 2^8
    small = (blocks / 2 ** powers[..., None]).clamp(-448, 448).flatten(1)[:, : x.shape[1]]
    return small.to(dst_type), (powers + 127).to(torch.uint8).unflatten(1, (-1, 2))


@op
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale, output_dtype, scale_dtype, pertoken_scale_dtype, group_sizes):
    require(scale_dtype is pertoken_scale_dtype is float8_e8m0fnu and group_sizes == [1, 1, 32], MX, "e8m0 for each 32")
    require(scale.shape == (-(-len(x2) // 64), x2.shape[1], 2), MX, "the scales of x2 are transposed with it")

    def restored(small, scales):
        return small.float() * (2 ** (scales.flatten(1).float() - 127)).repeat_interleave(32, 1)[:, : small.shape[1]]

    return (restored(x1, pertoken_scale) @ restored(x2.T, scale.transpose(0, 1)).T).to(output_dtype)
