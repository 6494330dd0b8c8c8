"""How tensor parallelism shards each kind of module, recognised by the names of its layers.

transformers' own plans need every size to divide evenly, keep all tokens on every rank, and leave out GPT-2, Mamba-2,
GPT-OSS's attention, fused projections and gated-delta layers. For a family that the tests do not cover, its plan is
still the evidence that its forward can take fewer heads.
"""

from dataclasses import dataclass, field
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
    vectors: tuple[str, ...] = ()  # parameters with an entry for each head
    counts: tuple[str, ...] = ()  # integer attributes, such as head counts, that shrink with the share
    kv_heads: dict[str, int] = field(default_factory=dict)  # replicated layers, of which a rank uses one KV head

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
    planners = (_mlp, _attention, _other_mixer) if known else (_mlp, _attention)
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


def _mlp(module: Any, ranks: int) -> Plan | None:
    for columns, row in _MLPS:
        if set(structure.weighted_members(module)) == {*columns, row} and isinstance(getattr(module, row), nn.Module):
            width = features(getattr(module, row))[0]
            units = width // gcd(width, 16) if width >= 16 * ranks else width  # kernels want multiples of 16
            sections = {name: [width] * fused for name, fused in columns.items()}
            return Plan(units, _shares(units, ranks, "columns in an MLP"), sections, row)
    return None


def _attention(module: Any, ranks: int) -> Plan | None:
    names = set(structure.weighted_members(module))
    row = next((name for name in _OUTPUTS if name in names), "")
    norms = {name for name in names if name.endswith("norm")}
    if names - norms - {"sinks"} != {"q_proj", "k_proj", "v_proj", row} or not hasattr(module, "head_dim"):
        return None
    if any(x.shape != (module.head_dim,) for name in norms for x in getattr(module, name).parameters()):
        return None  # a norm that spans several heads cannot be sharded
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


def _other_mixer(module: Any, ranks: int) -> Plan | None:
    names = set(structure.weighted_members(module))

    def unfused(*layers: str) -> dict[str, list[int]]:
        return {name: [features(getattr(module, name))[1]] for name in layers if name in names}

    if "kv_b_proj" in names:  # multi-head latent attention: the down-projections and GLM-5's indexer are replicated
        shares = _shares(module.num_heads, ranks, "attention heads")
        return Plan(module.num_heads, shares, unfused("q_proj", "q_b_proj", "kv_b_proj"), "o_proj")
    if "c_attn" in names:  # GPT-2
        shares = _shares(module.num_heads, ranks, "attention heads")
        return Plan(module.num_heads, shares, {"c_attn": [module.split_size] * 3}, "c_proj", counts=("split_size",))
    if hasattr(module, "num_k_heads"):  # Gated DeltaNet
        fused = [module.key_dim, module.key_dim, module.value_dim]
        columns = unfused("in_proj_z", "in_proj_a", "in_proj_b", "in_proj_qkvz", "in_proj_ba")
        columns |= {name: fused for name in ("in_proj_qkv", "conv1d") if name in names}
        counts = ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")
        shares = _shares(module.num_k_heads, ranks, "key heads in its linear attention")
        return Plan(module.num_k_heads, shares, columns, "out_proj", ("dt_bias", "A_log"), counts)
    if "in_proj" in names:  # Mamba-2: its norm spans the heads, so only the largest matrix is sharded
        width = features(module.in_proj)[1]
        return Plan(width, _shares(width, ranks, "columns in a mixer"), unfused("in_proj"), None)
    return None
