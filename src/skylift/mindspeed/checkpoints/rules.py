"""Maps each Megatron tensor to the blocks of Hugging Face tensors that it concatenates along dim 0.

The same rules serve reading and writing, and both the weights and Adam's moments.
"""

from dataclasses import dataclass, replace

from skylift.mindspeed.checkpoints.meta_model import EMBEDDING, HEAD, NORM, MetaModel
from skylift.region import Region

WORD_EMBEDDINGS, OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
EXPERT = "mlp.experts.local_experts."


@dataclass(frozen=True)
class Rule:
    sources: tuple[str, ...]  # Hugging Face names; one that is named twice gives its first half, then its second
    tp_dim: int | None = None  # the dim that tensor parallelism shards
    groups: int = 0  # the sources are interleaved in this many groups, such as heads; 0 is one for each shard
    rows: range | None = None  # the rows that are taken from each group, if not all
    padded: bool = False  # whether padding rows may follow, as they do for the vocabulary

    def renamed(self, prefix: str = "", suffix: str = "") -> "Rule":
        return replace(self, sources=tuple(prefix + name + suffix for name in self.sources))

    def full_shape(self, meta: MetaModel) -> tuple[int, ...]:
        shapes = [meta.shape(name) for name in dict.fromkeys(self.sources)]
        return self.groups * len(self.rows) if self.rows else sum(x[0] for x in shapes), *shapes[0][1:]

    def blocks(self, meta: MetaModel, shards: int, index: int, shard_rows: int) -> list[tuple[str, Region]]:
        """The source and region of each block in shard `index`, which has `shard_rows` rows."""
        full = {name: Region.whole(meta.shape(name)) for name in self.sources}
        if self.tp_dim == 1:
            ((name, whole),) = full.items()
            width = whole.shape[1] // shards
            return [(name, whole.narrowed(1, [range(index * width, (index + 1) * width)]))]
        groups, skip, result = self.groups or (1 if self.padded else shards), index * shard_rows, []
        for group in range(groups):
            for position, name in enumerate(self.sources):
                size = full[name].shape[0] // self.sources.count(name) // groups
                start = (self.sources[:position].count(name) * groups + group) * size
                rows = self.rows or range(size)
                span = range(start + rows.start, start + rows.stop)
                if in_shard := span[max(0, skip) : max(0, skip + shard_rows)]:
                    result.append((name, full[name].narrowed(0, [in_shard])))
                skip -= len(span)
        return result

    def divides(self, meta: MetaModel, shards: int) -> bool:
        if self.tp_dim is None or self.padded:
            return True
        units = self.groups or meta.shape(self.sources[0])[self.tp_dim] // self.sources.count(self.sources[0])
        return units % shards == 0


OUTSIDE_LAYERS = {
    WORD_EMBEDDINGS: Rule((EMBEDDING,), 0, padded=True),
    FINAL_NORM: Rule((NORM,)),
    OUTPUT_LAYER: Rule((HEAD,), 0, padded=True),
}


def _mlp(megatron: str, hf: str) -> dict[str, Rule]:
    return {
        f"{megatron}.linear_fc1": Rule((f"{hf}.gate_proj", f"{hf}.up_proj"), 0),
        f"{megatron}.linear_fc2": Rule((f"{hf}.down_proj",), 1),
    }


def _attention(meta: MetaModel) -> dict[str, Rule]:
    config, heads = meta.config, meta.config.num_attention_heads
    if not meta.has_mla:
        return {
            "linear_qkv": Rule(("q_proj", "k_proj", "v_proj"), 0, config.num_key_value_heads),
            "q_layernorm": Rule(("q_norm",)),
            "k_layernorm": Rule(("k_norm",)),
        }
    nope, query = config.qk_nope_head_dim, "q_a_proj" if config.q_lora_rank else "q_proj"
    return {
        "linear_qkv": Rule((query, "kv_a_proj_with_mqa"), None, 1),
        "q_layernorm": Rule(("q_a_layernorm",)),
        "kv_layernorm": Rule(("kv_a_layernorm",)),
        "linear_q_up_proj": Rule(("q_b_proj",), 0, heads),
        "linear_kv_up_proj": Rule(("kv_b_proj",), 0, heads),
        "linear_qk_nope": Rule(("q_b_proj",), 0, heads, range(nope)),
        "linear_qk_rope": Rule(("q_b_proj",), 0, heads, range(nope, nope + config.qk_rope_head_dim)),
        "linear_kv_nope": Rule(("kv_b_proj",), 0, heads, range(nope)),
        "linear_v": Rule(("kv_b_proj",), 0, heads, range(nope, nope + config.v_head_dim)),
        "linear_q_proj": Rule(("q_proj",), 0, heads),
        "linear_q_down_proj": Rule(("q_a_proj",), 0),
        "linear_kv_down_proj": Rule(("kv_a_proj_with_mqa",), 0),
        **{f"dsa_indexer.{name}": Rule((f"indexer.{name}",)) for name in ("wq_b", "wk", "k_norm", "weights_proj")},
    }


def layer_rules(meta: MetaModel) -> dict[str, Rule]:
    """The rule of every tensor that a layer of this model may have, by Megatron's name within the layer."""
    attention = _attention(meta) | {"linear_proj": Rule(("o_proj",), 1)}
    modules = {
        "input_layernorm": Rule(("input_layernorm",)),
        **{f"self_attention.{name}": rule.renamed("self_attn.") for name, rule in attention.items()},
        "post_attn_norm": Rule(("post_self_attn_layernorm",)),
        "pre_mlp_layernorm": Rule(("post_attention_layernorm",)),
        "mlp.router": Rule(("mlp.gate",)),
        **_mlp("mlp", "mlp"),
        **_mlp("mlp.shared_experts", "mlp.shared_experts"),
        "post_mlp_layernorm": Rule(("post_mlp_layernorm",)),
        "enorm": Rule(("enorm",)),
        "hnorm": Rule(("hnorm",)),
        "eh_proj": Rule(("eh_proj",), 0),
        "final_layernorm": Rule(("shared_head.norm",)),
    }
    if meta.shape("model.layers.0.mlp.gate_up_proj.weight"):
        modules["mlp.linear_fc1"] = Rule(("mlp.gate_up_proj",) * 2, 0)
    for expert in range(meta.experts):
        modules |= _mlp(f"{EXPERT}{expert}", f"mlp.experts.{expert}")
    rules = {"mlp.router.expert_bias": Rule(("mlp.gate.e_score_correction_bias",))}
    for name, rule in modules.items():
        rules[f"{name}.weight"] = rule.renamed(suffix=".weight")
        rules[f"{name}.bias"] = (replace(rule, tp_dim=None) if rule.tp_dim == 1 else rule).renamed(suffix=".bias")
    return {name: x for name, x in rules.items() if all(meta.shape(f"model.layers.0.{y}") for y in x.sources)}


def renumbered(name: str, offset: int) -> str:
    """The name of an expert's tensor with another index, to go between a rank's numbering and the model's."""
    number, _, rest = name.removeprefix(EXPERT).partition(".")
    return f"{EXPERT}{int(number) + offset}.{rest}"
