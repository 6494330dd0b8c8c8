"""Translates Megatron's architecture flags into the fields of a config of transformers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from skylift.mindspeed import families
from skylift.mindspeed.flags import Flags, flag_table

_MLA_SIZES = "q-lora-rank kv-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim"
_MOE_FLAGS = """moe-ffn-hidden-size moe-router-topk first-k-dense-replace moe-layer-freq n-shared-experts norm-topk-prob
    moe-shared-expert-intermediate-size moe-router-load-balancing-type moe-router-num-groups moe-router-group-topk
    moe-router-topk-scaling-factor moe-router-pre-softmax"""
# Megatron's defaults, where a family's own default may differ.
_DEFAULTS: dict[str, Any] = {"norm-epsilon": 1e-5, "num-experts": 0, "moe-router-topk": 2, "index-n-heads": 64}
_DEFAULTS |= {"swiglu-limit": 1e30, "q-lora-rank": None, "sliding-window": None}
_DEFAULTS |= {"attn-logit-softcapping": None, "output-logit-softcapping": None}
_TOPK_FIRST = ("none", "aux_loss", "seq_aux_loss")  # routers that take the softmax over the chosen experts only
_SOFTMAX_FIRST = ("softmax_topk", "pai_megatron_aux_loss", "sparsemixer_topk")
_COMPRESSION = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
_PARTIAL_ROPE = ("glm", "glm4", "glm4_moe", "qwen3_next", "minimax_m2", "phi3")
_ORIGINAL_LENGTH = "rope-scaling-original-max-position-embeddings"
# For each flag: its key in rope_parameters, and Megatron's default.
_YARN = {"beta-fast": ("beta_fast", 32), "beta-slow": ("beta_slow", 1)}
_MLA_YARN = {"rope-scaling-mscale": ("mscale", 1), "rope-scaling-mscale-all-dim": ("mscale_all_dim", 0)}
_LLAMA3 = {"low-freq-factor": ("low_freq_factor", 1), "high-freq-factor": ("high_freq_factor", 4)}
_FACTOR = {"rope-scaling-factor": ("factor", 1)}


class Field(NamedTuple):
    """A value that the flags ask of the model's config."""

    name: str  # until `config_fields` has picked one, every family's spelling of it, separated by spaces
    value: Any
    flag: str = ""  # `config_fields` leaves it empty if the value follows from the flag's absence
    implied: Any = object()  # the value that a family without this field behaves as if it had


def config_fields(flags: Flags, family: str, base: Any, trains: bool) -> list[Field]:
    """`base` is the checkpoint's config or the family's default one. It fills in for the flags that are absent."""
    fields: dict[str, Field] = {}
    defaults, layers = families.defaults(family), _layers_in_flags(flags) or layer_count(base)
    wanted = [*_direct(flags, family), *_sizes(flags, family, base, layers), *_dropout(flags, trains)]
    wanted += [*_layer_types(flags, family, layers), *_experts(flags, family, base, layers)]
    for names, value, flag, implied in [*wanted, *_rope(flags, family, base)]:
        if name := next((x for x in names.split() if hasattr(defaults, x) or x == "head_dim"), None):
            key = f"{name}.{flag}" if name == "rope_parameters" else name  # several flags each give a part of that
            if flag in flags or key not in fields:
                fields[key] = Field(name, value, flag if flag in flags else "")
        elif flag in flags and value != implied:
            flags.refuse(flag, f"a {family} model of transformers has no such setting")
    return list(fields.values())


def as_dict(fields: list[Field]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value, *_ in fields:
        values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    return values


def layer_count(config: Any) -> int:
    return int(getattr(config, "num_layers", None) or config.num_hidden_layers)


def _layers_in_flags(flags: Flags) -> int:
    """--num-layers also counts the no-op layers, which only balance a pipeline."""
    total, noop = flags.integer("num-layers", 0), set(flags.numbers("noop-layers"))
    if total > 4096:
        raise flags.error("num-layers", "is more than any model has")
    if noop and not noop < set(range(total)):
        raise flags.error("noop-layers", "must name some of the layers that --num-layers counts, from 0")
    return int(total - len(noop))


def _direct(flags: Flags, family: str) -> Iterator[Field]:
    """The fields that take a flag's value as it is."""
    unused = "" if flags.on("multi-latent-attention") else _MLA_SIZES
    if family == "deepseek_v4":
        yield Field("head_dim", flags.integer("qk-head-dim", 512), "qk-head-dim")
        unused = "kv-lora-rank v-head-dim"
    unused = unused if "hidden-size" in flags else ""
    flags.skip(f"the attention of {family} has no such size", unused)
    for flag, names in flag_table()["model"]["fields"].items():
        if flag in unused.split() or (family == "deepseek_v4" and flag.startswith("qk-")):
            continue
        if flag in flags:
            is_float = flag.endswith(("epsilon", "eps", "softcapping", "limit"))
            yield Field(names, float(flags.number(flag)) if is_float else flags.integer(flag), flag)
        elif flag in _DEFAULTS and (family == "mistral" or flag != "sliding-window"):
            yield Field(names, _DEFAULTS[flag], flag)


def _sizes(flags: Flags, family: str, base: Any, layers: int) -> Iterator[Field]:
    hidden = flags.integer("hidden-size", base.hidden_size)
    heads = flags.integer("num-attention-heads", base.num_attention_heads)
    yield Field("num_layers num_hidden_layers", layers, "num-layers")
    if size := flags.integer("padded-vocab-size", flags.integer("vocab-size")):
        yield Field("vocab_size", size, "padded-vocab-size" if "padded-vocab-size" in flags else "vocab-size")
    if positions := flags.integer("max-position-embeddings"):
        yield Field("max_position_embeddings", positions, "max-position-embeddings")
    yield Field("initializer_range", float(flags.number("init-method-std", 0.02)), "init-method-std")
    untied = "untie-embeddings-and-output-weights"
    yield Field("tie_word_embeddings", not flags.on(untied), untied)
    # Experts without a size of their own take that of the dense layers.
    sized_experts = "num-experts" in flags and "moe-ffn-hidden-size" in flags
    if not sized_experts or family == "longcat_flash" or flags.number("first-k-dense-replace", 0) > 0:
        ffn = flags.integer("ffn-hidden-size", int(8 * hidden / 3 / 64) * 64 if flags.on("swiglu") else 4 * hidden)
        yield Field("ffn_hidden_size intermediate_size", ffn, "ffn-hidden-size")
        if "num-experts" in flags and not sized_experts:
            yield Field("moe_intermediate_size", ffn)
    else:
        flags.skip("every layer has experts", "ffn-hidden-size")
    if flags.on("multi-latent-attention"):
        flags.skip("latent attention has its own head sizes", "kv-channels num-query-groups group-query-attention")
        yield Field("num_key_value_heads", 1 if family == "deepseek_v4" else heads)
        if family == "longcat_flash":
            yield Field("head_dim", flags.integer("qk-pos-emb-head-dim", base.head_dim), "qk-pos-emb-head-dim")
        return
    if flags.on("group-query-attention") or "hidden-size" not in flags:
        yield Field("num_key_value_heads", flags.integer("num-query-groups", 1), "num-query-groups")
    else:
        flags.skip("it needs --group-query-attention", "num-query-groups")
        yield Field("num_key_value_heads", heads)
    if (head_dim := flags.integer("kv-channels", hidden // heads)) != hidden // heads or hasattr(base, "head_dim"):
        yield Field("head_dim", head_dim, "kv-channels")
    if family not in ("qwen2", "qwen2_moe"):
        yield Field("attention_bias", flags.on("add-qkv-bias"), "add-qkv-bias", implied=False)
    yield Field("attention_out_bias", flags.on("add-dense-bias"), "add-dense-bias", implied=family == "phimoe")
    yield Field("lm_head_bias", flags.on("add-output-layer-bias"), "add-output-layer-bias", implied=False)
    yield Field("use_qk_norm", flags.on("qk-layernorm"), "qk-layernorm", implied=flags.on("qk-layernorm"))


def _dropout(flags: Flags, trains: bool) -> Iterator[Field]:
    if not trains:
        return flags.skip("only training drops anything", "attention-dropout hidden-dropout")
    for flag, names in (("attention-dropout", "attention_dropout"), ("hidden-dropout", "residual_dropout resid_pdrop")):
        if flag not in flags and "hidden-size" in flags:
            flags.note(f"Without --{flag}, Megatron drops 10%. Skylift drops nothing.")
        if rate := flags.number(flag):
            yield Field(names, float(rate), flag)


def _layer_types(flags: Flags, family: str, layers: int) -> Iterator[Field]:
    if every := flags.integer("full-attention-interval", 0, least=0):
        types = ["linear_attention" if (index + 1) % every else "full_attention" for index in range(layers)]
        yield Field("layer_types", types, "full-attention-interval")
    if (every := flags.integer("index-topk-freq", 1)) > 1:
        first = flags.integer("index-skip-topk-offset", 2, least=0) - 1
        types = ["shared" if index > first and (index - first) % every else "full" for index in range(layers)]
        yield Field("indexer_types", types, "index-topk-freq")
    else:
        flags.skip("every layer has its own indexer", "index-skip-topk-offset")
    if family == "deepseek_v4":
        if ratios := flags.numbers("compress-ratios"):
            if len(ratios) < layers or not set(ratios) <= set(_COMPRESSION):
                raise flags.error("compress-ratios", "needs 0, 4 or 128 for each layer")
            yield Field("layer_types", [_COMPRESSION[ratio] for ratio in ratios[:layers]], "compress-ratios")
        hashed = flags.integer("n-hash-layers", 0, least=0)
        yield Field("mlp_layer_types", ["hash_moe" if x < hashed else "moe" for x in range(layers)], "n-hash-layers")


def _experts(flags: Flags, family: str, base: Any, layers: int) -> Iterator[Field]:
    if "num-experts" not in flags:
        return flags.skip("the model has no experts", _MOE_FLAGS if "hidden-size" in flags else "")
    if flags.number("moe-layer-freq", 1) not in (1, -1):
        flags.refuse("moe-layer-freq", "after the first dense layers, every layer must have experts")
    flag = "first-k-dense-replace"
    dense = len(set(range(min(flags.integer(flag, 0, least=-1), layers))) - set(flags.numbers("noop-layers")))
    if family == "hy_v3":
        yield Field("mlp_layer_types", ["dense"] * dense + ["sparse"] * (layers - dense), flag)
    elif hasattr(base, "mlp_only_layers"):
        yield Field("mlp_only_layers", list(range(dense)), flag)
    else:
        yield Field("first_k_dense_replace", dense, flag, implied=0)
    expert_size = flags.integer("moe-ffn-hidden-size") or flags.integer("ffn-hidden-size", 1)
    flag = "moe-shared-expert-intermediate-size"
    shared_size = flags.integer(flag, expert_size * flags.integer("n-shared-experts", 0, least=0), least=0)
    flag = flag if flag in flags else "n-shared-experts"
    if hasattr(base, "shared_expert_intermediate_size"):
        yield Field("shared_expert_intermediate_size", shared_size, flag)
    elif shared_size % expert_size:
        flags.refuse(flag, "it must be a multiple of an expert's width")
    else:
        yield Field("n_shared_experts num_shared_experts", shared_size // expert_size, flag, implied=0)
    yield from _router(flags, family)


def _router(flags: Flags, family: str) -> Iterator[Field]:
    flag = "moe-router-load-balancing-type"
    router = flags.choice(flag, (*_TOPK_FIRST, *_SOFTMAX_FIRST, "group_limited_greedy"), "aux_loss")
    if (router == "sparsemixer_topk") != (family == "phimoe") and flag in flags:
        flags.refuse(flag, f"a {family} model of transformers has another router")
    softmax = flags.text("moe-router-score-function", "softmax") == "softmax"
    topk_first = not flags.on("moe-router-pre-softmax") and router in _TOPK_FIRST
    normalized = flags.on("norm-topk-prob") or not softmax or topk_first
    yield Field("norm_topk_prob", normalized, "norm-topk-prob", implied=family not in ("phimoe", "longcat_flash"))
    if family == "minimax_m2" and softmax:
        flags.note("The routers score by a sigmoid, as MiniMax-M2's do, and not by Megatron's softmax.")
    flag = "moe-router-topk-scaling-factor"
    yield Field("routed_scaling_factor router_scaling_factor", float(flags.number(flag, 1)), flag, implied=1.0)
    groups, top_groups = flags.integer("moe-router-num-groups", 1), flags.integer("moe-router-group-topk")
    if router in _SOFTMAX_FIRST or top_groups in (None, groups):
        flags.skip("the router chooses among all experts", "moe-router-num-groups moe-router-group-topk")
        yield from (Field("n_group", 1), Field("topk_group", 1))
        return
    yield Field("n_group", groups, "moe-router-num-groups")
    yield Field("topk_group", top_groups, "moe-router-group-topk")
    if family == "deepseek_v2":
        yield Field("topk_method", "group_limited_greedy", "moe-router-group-topk")


def _rope(flags: Flags, family: str, base: Any) -> Iterator[Field]:
    theta = float(flags.number("rotary-base", 10000))
    if family == "deepseek_v4":
        yield from _deepseek_v4_rope(flags, theta, base)
        return
    yield Field("rope_parameters", {"rope_theta": theta}, "rotary-base")
    flag = "partial-rotary-factor" if flags.number("partial-rotary-factor") else "rotary-percent"
    fraction = float(flags.number(flag, 0.5 if flags.on("use-glm-rope") else 1))
    if family in _PARTIAL_ROPE:
        yield Field("rope_parameters", {"partial_rotary_factor": fraction}, flag)
    elif fraction != 1:
        flags.refuse(flag, f"a {family} model of transformers rotates whole heads")
    yield Field("rope_parameters", _rope_scaling(flags, family, base), "rope-scaling-type")


def _rope_scaling(flags: Flags, family: str, base: Any) -> dict[str, Any]:
    rope_type = flags.choice("rope-scaling-type", ("default", "yarn", "llama3", "longrope"), "default")
    if rope_type == "default":
        others = f"{_ORIGINAL_LENGTH} original-max-position-embeddings longrope-freqs-type"
        flags.skip("it needs --rope-scaling-type", " ".join([*_YARN, *_MLA_YARN, *_LLAMA3, *_FACTOR, others]))
        return {"rope_type": rope_type}
    if not (original := flags.integer(_ORIGINAL_LENGTH, flags.integer("original-max-position-embeddings"))):
        raise flags.error("rope-scaling-type", f"needs --{_ORIGINAL_LENGTH}")
    values = {"rope_type": rope_type, "original_max_position_embeddings": original}
    if rope_type == "llama3":
        return values | _floats(flags, _LLAMA3 | _FACTOR)
    if rope_type == "longrope":
        if flags.text("longrope-freqs-type", "mul") != "outer":
            flags.refuse("rope-scaling-type", "transformers has LongRoPE only as --longrope-freqs-type outer")
        values |= {f"{x}_factor": list(map(float, flags.numbers(f"{x}-factor"))) for x in ("short", "long")}
        scales = {"short-mscale": ("short_mscale", 1), "long-mscale": ("long_mscale", 1)}
        return values | _floats(flags, scales if family == "phimoe" else {})
    if flags.on("multi-latent-attention"):
        return values | _floats(flags, _YARN | _MLA_YARN | _FACTOR)
    flags.skip("MindSpeed takes YaRN's factor from the two lengths", " ".join(_FACTOR | _MLA_YARN))
    longest = flags.integer("max-position-embeddings", base.max_position_embeddings)
    return values | _floats(flags, _YARN) | {"factor": longest / original}


def _deepseek_v4_rope(flags: Flags, theta: float, base: Any) -> Iterator[Field]:
    """It has plain RoPE for its sliding windows, and YaRN for its compressed layers."""
    unused = " ".join([*_MLA_YARN, *_FACTOR, _ORIGINAL_LENGTH, "rope-scaling-type"])
    flags.skip("DeepSeek-V4 scales by --rope-factor and --original-seq-len", unused)
    fraction = flags.integer("qk-pos-emb-head-dim", 64) / flags.integer("qk-head-dim", base.head_dim)
    main = {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": fraction}
    yarn = main | _floats(flags, _YARN | {"rope-factor": ("factor", 4), "compress-rope-theta": ("rope_theta", 40000)})
    yarn["original_max_position_embeddings"] = flags.integer("original-seq-len", 65536)
    yarn |= {"rope_type": "yarn", "attention_factor": 1.0}
    yield Field("rope_parameters", {"main": main}, "rotary-base")
    yield Field("rope_parameters", {"compress": yarn}, "compress-rope-theta")


def _floats(flags: Flags, table: dict[str, tuple[str, int]]) -> dict[str, float]:
    return {key: float(flags.number(flag, default)) for flag, (key, default) in table.items()}
