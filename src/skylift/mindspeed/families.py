"""Finds the model family of transformers that Megatron's architecture flags describe.

A feature is a switch that is on, such as `swiglu`, or a flag with its value, such as `normalization=RMSNorm`.
"""

from typing import Any

import transformers

from skylift.mindspeed.flags import Flags

_SWITCHES = """swiglu gelu-tanh squared-relu add-qkv-bias add-dense-bias add-output-layer-bias qk-layernorm post-norm
    use-glm-rope add-rmsnorm-offset input-embeds-norm multi-latent-attention enable-dsa-indexer enable-mhc kv-compress
    moe-router-enable-expert-bias shared-expert-gate no-enable-linear-qkv enable-mla-scale-q-lora
    enable-mla-scale-kv-lora disable-bias-linear"""
_COUNTS = ("num-experts", "num-zero-experts", "full-attention-interval")
_DEFAULT_CHOICES = {"normalization": "", "position-embedding-type": "", "moe-router-score-function": "softmax"}
_ROPE = "disable-bias-linear position-embedding-type=rope"
_DENSE = f"{_ROPE} swiglu normalization=RMSNorm"
_MOE = f"{_DENSE} num-experts"
_MLA = f"{_MOE} multi-latent-attention qk-layernorm"
_BIAS = "moe-router-enable-expert-bias"
_SIGMOID = f"{_BIAS} moe-router-score-function=sigmoid"
_DELTANET = "full-attention-interval add-rmsnorm-offset no-enable-linear-qkv"
_LAYERNORM_MOE = f"{_ROPE} swiglu normalization=LayerNorm num-experts"
_COMPRESSED = "enable-dsa-indexer enable-mhc kv-compress"
_SCALED_MLA = "enable-mla-scale-q-lora enable-mla-scale-kv-lora"

# For each model type: its required features, its optional ones, and its name in --model-type-hf or --spec.
FAMILIES = {
    "llama": (_DENSE, "", "llama"),
    "mistral": (_DENSE, "", "istral"),
    "phi3": (_DENSE, "", "phi3"),
    "qwen2": (f"{_DENSE} add-qkv-bias", "", "qwen"),
    "seed_oss": (f"{_DENSE} add-qkv-bias", "add-dense-bias", "seed-oss"),
    "qwen3": (f"{_DENSE} qk-layernorm", "", "qwen3"),
    "glm": (f"{_DENSE} use-glm-rope", "add-qkv-bias", "glm"),
    "glm4": (f"{_DENSE} use-glm-rope post-norm", "add-qkv-bias", "glm4"),
    "gemma2": (f"{_ROPE} gelu-tanh normalization=RMSNorm post-norm add-rmsnorm-offset input-embeds-norm", "", "gemma2"),
    "mixtral": (_MOE, "", "mixtral"),
    "qwen2_moe": (f"{_MOE} add-qkv-bias shared-expert-gate", "", "qwen2"),
    "qwen3_moe": (f"{_MOE} qk-layernorm", "", "qwen3"),
    "qwen3_next": (f"{_DENSE} qk-layernorm {_DELTANET}", "num-experts shared-expert-gate", "next"),
    "glm4_moe": (f"{_MOE} {_SIGMOID}", "add-qkv-bias qk-layernorm", "glm45"),
    "hy_v3": (f"{_MOE} {_SIGMOID} qk-layernorm", "", "hyv3"),
    "minimax_m2": (f"{_MOE} {_BIAS} qk-layernorm", _SIGMOID, "minimax"),
    "phimoe": (f"{_LAYERNORM_MOE} add-qkv-bias add-dense-bias", "add-output-layer-bias", "phi"),
    "deepseek_v2": (_MLA, "", "deepseek2"),
    "deepseek_v3": (f"{_MLA} {_SIGMOID}", "", "deepseek3"),
    "deepseek_v32": (f"{_MLA} {_SIGMOID} enable-dsa-indexer", "", "deepseek32"),
    "glm_moe_dsa": (f"{_MLA} {_SIGMOID} enable-dsa-indexer", "", "glm5"),
    "deepseek_v4": (f"{_MLA} {_BIAS} moe-router-score-function=sqrtsoftplus {_COMPRESSED}", "", "deepseek4"),
    "longcat_flash": (f"{_MLA} {_BIAS} num-zero-experts {_SCALED_MLA}", "", "longcat"),
}


def _features(flags: Flags) -> set[str]:
    features = {name for name in _SWITCHES.split() if flags.on(name)}
    features |= {name for name in _COUNTS if flags.integer(name, 0, least=0)}
    for name, default in _DEFAULT_CHOICES.items():
        if (value := flags.text(name, default)) != default:
            features.add(f"{name}={'rope' if value == 'deepseek4' else value}")
    if flags.on("use-rotary-position-embeddings"):
        features.add("position-embedding-type=rope")
    return features


def unsupported_flags(flags: Flags, family: str) -> list[str]:
    """The flags that ask for a feature which this family does not have."""
    required, optional, _ = FAMILIES.get(family, (_MOE, "", ""))
    return sorted(feature.partition("=")[0] for feature in _features(flags) - {*required.split(), *optional.split()})


def find_family(flags: Flags, preferred: str | None) -> str | None:
    """Families with the same layers are told apart by what the script names, and then by their vocabulary size."""
    given, named = _features(flags), " ".join(flags.values("model-type-hf") + flags.values("spec")).lower()
    vocab_size = flags.integer("padded-vocab-size") or flags.integer("vocab-size")
    mismatches = {
        family: sorted((given ^ set(required.split())) - set(optional.split()))
        for family, (required, optional, _) in FAMILIES.items()
        if family in transformers.CONFIG_MAPPING
    }
    if fits := [family for family in mismatches if not mismatches[family]]:
        if flags.peek().integer("index-topk-freq", 1) > 1:  # Not every family with an indexer can share it.
            fits = [family for family in fits if hasattr(defaults(family), "indexer_types")] or fits
        return max(fits, key=lambda x: (x == preferred, FAMILIES[x][2] in named, defaults(x).vocab_size == vocab_size))
    nearest = min(mismatches, key=lambda family: len(mismatches[family]))
    edits = ", ".join(f"{'without' if x in given else 'with'} --{x.replace('=', ' ')}" for x in mismatches[nearest])
    problem = f"transformers {transformers.__version__} has no model with these layers"
    culprits = unsupported_flags(flags, nearest) or ["hidden-size"]
    flags.refuse(culprits[0], f"{problem}. The nearest is {nearest}, {edits}")
    return None


def defaults(family: str) -> Any:
    """The family's default config."""
    return transformers.CONFIG_MAPPING[family]()
