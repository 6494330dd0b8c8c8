"""How tensor parallelism shards each kind of module, recognised by the names of its layers.

transformers' own plans need every size to divide evenly, keep all tokens on every rank, and leave out GPT-2, Mamba-2,
GPT-OSS's attention, fused projections and recurrent layers. For a family that the tests do not cover, its plan is
still the evidence that its forward can take fewer heads.
"""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import gcd
from typing import Any

from torch import nn

from skylift.models import structure, support
from skylift.models.hf_compat import unwrap_peft
from skylift.region import even_spans

_OUTPUTS = ("o_proj", "dense", "out_proj")
_MLPS = (
    ({"gate_proj": 1, "up_proj": 1}, "down_proj"),
    ({"gate_up_proj": 2}, "down_proj"),
    ({"c_fc": 1}, "c_proj"),
    ({"fc1": 1}, "fc2"),
    ({"w1": 1, "w3": 1}, "w2"),
)


class Unsupported(Exception):
    """The model cannot use this kind of parallelism. The message says why."""


@dataclass(frozen=True)
class Plan:
    """A module's work comes in `units` (heads, or runs of columns). Rank i takes the span `shares[i]` of them."""

    units: int
    shares: list[range]
    columns: dict[str, list[int]]  # the column-parallel layers, each with the sizes of its fused sections
    row: str | None  # the row-parallel layer. Without one, the outputs of `columns` are all-gathered
    vectors: tuple[str, ...] = ()  # parameters, or modules of them, with entries for each head
    counts: tuple[str, ...] = ()  # integer attributes, such as head counts, that shrink with the share
    kv_heads: dict[str, int] = field(default_factory=dict)  # replicated layers, of which a rank uses one KV head
    wide_norms: tuple[str, ...] = ()  # RMSNorms over all the heads at once, whose statistic the ranks add up

    def spans(self, sections: list[int]) -> tuple[tuple[range, ...], ...]:
        """For each rank, its part of a dim made of `sections`."""
        runs = [(end - size, size // self.units) for size, end in zip(sections, accumulate(sections), strict=True)]
        return tuple(
            tuple(range(start + share.start * width, start + share.stop * width) for start, width in runs)
            for share in self.shares
        )


def features(layer: Any) -> tuple[int, int]:
    """A linear layer's (in_features, out_features). GPT-2's Conv1D has other names for them."""
    layer = unwrap_peft(layer)
    return (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)


def plans(model: Any, ranks: int) -> dict[nn.Module, Plan]:
    """Norms, routers, experts and MTP's projection get no plan: they work token by token, on the rank's own tokens."""
    config = model.config.get_text_config()
    hf_plan = {path.rpartition(".")[2]: style for path, style in (config.base_model_tp_plan or {}).items()}
    known = structure.family(model) in support.KNOWN
    if not known and hf_plan.get("q_proj") != "colwise":
        raise Unsupported("transformers has no tensor-parallel plan for its attention")
    planners = (_mlp, _attention, _wide_norm_attention, _other_attention, _recurrent) if known else (_mlp, _attention)
    found: dict[nn.Module, Plan] = {}
    for block in structure.block_list(model)[1]:
        for name, module in block.named_children():
            if structure.has_experts(module):
                found |= {x: plan for x in module.children() if x is not module.experts and (plan := _mlp(x, ranks))}
            elif plan := next(filter(None, (planner(module, ranks) for planner in planners)), None):
                found[module] = plan
            elif name != "eh_proj" and any(parameter.ndim > 1 for parameter in module.parameters()):
                raise Unsupported(f"there is no plan for its {name} ({type(module).__name__})")
    return found


def _shares(units: int, ranks: int, what: str) -> list[range]:
    if ranks > units:
        raise Unsupported(f"it has only {units} {what}")
    return even_spans(units, ranks)


def _aligned_units(width: int, ranks: int) -> int:
    """In how many runs to hand out `width` independent columns. Kernels want multiples of 16."""
    return width // gcd(width, 16) if width >= 16 * ranks else width


def _unfused(module: Any, *layers: str) -> dict[str, list[int]]:
    """Those of `layers` that the module has, each as one section."""
    return {name: [features(x)[1]] for name, x in module.named_modules() if name in layers}


def _mlp(module: Any, ranks: int) -> Plan | None:
    for columns, row in _MLPS:
        if set(structure.weighted_members(module)) == {*columns, row} and isinstance(getattr(module, row), nn.Module):
            width = features(getattr(module, row))[0]
            units = _aligned_units(width, ranks)
            sections = {name: [width] * fused for name, fused in columns.items()}
            return Plan(units, _shares(units, ranks, "columns in an MLP"), sections, row)
    return None


def _attention(module: Any, ranks: int, wide_norms: tuple[str, ...] = ()) -> Plan | None:
    names = set(structure.weighted_members(module))
    row = next((name for name in _OUTPUTS if name in names), "")
    norms = {name for name in names if name.endswith("norm")}
    if names - norms - {"sinks"} != {"q_proj", "k_proj", "v_proj", row} or not hasattr(module, "head_dim"):
        return None
    narrow = (getattr(module, name) for name in norms.difference(wide_norms))
    if any(x.shape != (module.head_dim,) for norm in narrow for x in norm.parameters()):
        return None  # a norm that spans several heads, by a formula that we do not know
    width = {name: [features(getattr(module, name))[1]] for name in ("q_proj", "k_proj", "v_proj")}
    heads, groups = features(getattr(module, row))[0] // module.head_dim, width["k_proj"][0] // module.head_dim
    vectors = ("sinks",) if "sinks" in names else ()
    if ranks <= groups:
        return Plan(groups, even_spans(groups, ranks), width, row, vectors)
    # With more ranks than KV heads, the ranks that have the same KV head split its query heads.
    _shares(heads, ranks, "attention heads")
    size = heads // groups
    shares = [
        range(group * size + span.start, group * size + span.stop)
        for group, members in enumerate(even_spans(ranks, groups))
        for span in even_spans(size, len(members))
    ]
    replicated = {"k_proj": groups, "v_proj": groups}
    return Plan(heads, shares, {"q_proj": width["q_proj"]}, row, vectors, kv_heads=replicated)


def _wide_norm_attention(module: Any, ranks: int) -> Plan | None:
    """MiniMax-M2's, which normalises all the query heads as one vector, and all the key heads as another."""
    norms = ("q_norm", "k_norm")
    if not (set(norms) <= set(structure.weighted_members(module)) and (plan := _attention(module, ranks, norms))):
        return None
    if not plan.kv_heads:
        return replace(plan, wide_norms=norms)
    # Every rank computes all the keys, so it takes its own head after their norm.
    return replace(plan, wide_norms=("q_norm",), kv_heads=dict.fromkeys(("k_norm", "v_proj"), plan.kv_heads["k_proj"]))


def _other_attention(module: Any, ranks: int) -> Plan | None:
    names = structure.weighted_members(module)
    if "kv_b_proj" in names:  # multi-head latent attention: the down-projections and GLM-5's indexer are replicated
        shares = _shares(module.num_heads, ranks, "attention heads")
        return Plan(module.num_heads, shares, _unfused(module, "q_proj", "q_b_proj", "kv_b_proj"), "o_proj")
    if "c_attn" in names:  # GPT-2
        shares = _shares(module.num_heads, ranks, "attention heads")
        return Plan(module.num_heads, shares, {"c_attn": [module.split_size] * 3}, "c_proj", counts=("split_size",))
    return None


def _recurrent(module: Any, ranks: int) -> Plan | None:
    """Each head has a state of its own, and the convolutions are depthwise, so they are divided with their channels."""
    names = set(structure.weighted_members(module))
    if names & {"in_proj_qkv", "in_proj_qkvz"}:
        return _gated_delta(module, ranks)
    if "forget_gate" in names:
        return _kimi_delta(module, ranks)
    if {"in_proj", "conv1d", "D"} <= names:
        return _mamba2(module, ranks)
    if names == {"in_proj", "conv", "out_proj"}:  # LFM2's gated convolution, whose channels never meet
        width = features(module.out_proj)[0]
        units, columns = _aligned_units(width, ranks), {"in_proj": [width] * 3, "conv": [width]}
        return Plan(units, _shares(units, ranks, "channels in a convolution"), columns, "out_proj")
    return None


def _gated_delta(module: Any, ranks: int) -> Plan:
    fused = [module.key_dim, module.key_dim, module.value_dim]
    columns = _unfused(module, "in_proj_z", "in_proj_a", "in_proj_b", "in_proj_qkvz", "in_proj_ba")
    columns |= {name: fused for name in ("in_proj_qkv", "conv1d") if hasattr(module, name)}
    counts = ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")
    shares = _shares(module.num_k_heads, ranks, "key heads in its linear attention")
    return Plan(module.num_k_heads, shares, columns, "out_proj", ("dt_bias", "A_log"), counts)


def _kimi_delta(module: Any, ranks: int) -> Plan:
    """The two gates have low rank. Their down-projections are replicated."""
    columns = _unfused(module, "q_proj", "k_proj", "v_proj", "b_proj", "g_b_proj", "forget_gate.f_b_proj")
    columns["conv1d"] = [module.qkv_dim] * 3
    vectors, counts = ("forget_gate.dt_bias", "forget_gate.A_log"), ("num_heads", "qkv_dim", "conv_dim")
    shares = _shares(module.num_heads, ranks, "heads in its linear attention")
    return Plan(module.num_heads, shares, columns, "o_proj", vectors, counts)


def _mamba2(module: Any, ranks: int) -> Plan:
    """The heads of a group share B, C and a norm, so a rank takes whole groups."""
    groups, inner = module.n_groups, module.intermediate_size
    if ranks > groups or not hasattr(module.norm, "group_size"):  # Only the largest matrix is divided then.
        width = features(module.in_proj)[1]
        return Plan(width, _shares(width, ranks, "columns in a mixer"), _unfused(module, "in_proj"), None)
    convolved = [inner, groups * module.ssm_state_size, groups * module.ssm_state_size]
    columns = {"in_proj": [inner, *convolved, module.num_heads], "conv1d": convolved}
    counts = ("num_heads", "n_groups", "intermediate_size", "conv_dim")
    return Plan(groups, even_spans(groups, ranks), columns, "out_proj", ("dt_bias", "A_log", "D", "norm"), counts)
