"""The model that a script means: its flags are checked against a checkpoint's config, or else build one."""

import copy
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers
from filelock import FileLock

from skylift.config import DataConfig, yaml_file
from skylift.data.preprocess import cache_folder
from skylift.errors import SkyliftError, first_line
from skylift.files import checksum, fingerprint, new_folder
from skylift.mindspeed import architecture, families
from skylift.mindspeed.architecture import Field
from skylift.mindspeed.checkpoints import description, is_megatron
from skylift.mindspeed.checkpoints.folder import DESCRIPTION
from skylift.mindspeed.flags import Flags
from skylift.mindspeed.translation import Setting
from skylift.models import hubs
from skylift.models.overrides import overridden
from skylift.models.source import open_source, read_json

_SPECS = re.compile(
    r"mindspeed_llm\.tasks\.models\.spec\.(qwen3|qwen3_next|qwen2_moe|gemma2|deepseek|deepseek4|bailing|phi35_moe|"
    r"longcat|minimax|plm)_spec layer_spec"
)
_DEPTH = ("num_layers", "num_hidden_layers")
# Fields that no weight's shape depends on.
_TUNABLE = """rms_norm_eps rope_parameters index_topk num_experts_per_tok moe_topk norm_topk_prob n_group topk_group
    topk_method routed_scaling_factor router_scaling_factor attn_logit_softcapping final_logit_softcapping swiglu_limit
    query_pre_attn_scalar sliding_window input_jitter_noise router_jitter_noise hc_eps hc_sinkhorn_iters"""
_RATES = ("attention_dropout", "residual_dropout", "resid_pdrop")
_ROPE_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "partial_rotary_factor": 1, "mscale": 1, "mscale_all_dim": 0}


@dataclass(frozen=True)
class Model:
    path: str
    config: Any = None  # None if it can be neither read nor built
    overrides: dict[str, Any] = field(default_factory=dict)
    described_by: str | None = None

    def options(self) -> dict[str, Any]:
        return {"model": self.path} | ({"model_config": self.overrides} if self.overrides else {})

    @property
    def type(self) -> str | None:
        return self.config and self.config.model_type


def tokenizer_folder(flags: Flags) -> str:
    file = flags.text("tokenizer-model")
    return flags.text("tokenizer-name-or-path") or (str(Path(file).parent) if Path(file).suffix else file)


def resolve(flags: Flags, setting: Setting, output: str | None) -> Model:
    """`output` is None for a job that does not train."""
    trains, words = output is not None, tokenizer_folder(flags)
    load, configs = _weights(flags, output), flags.text("hf-cfg-dir")
    required = flags.on("exit-on-missing-checkpoint") or flags.on("finetune") or not trains
    flags.accept("model-type-hf finetune")
    if (spec := " ".join(flags.words("spec"))) and not _SPECS.fullmatch(spec):
        flags.refuse("spec", "it names code of its own, and the model's code comes from transformers")
    if load and _has_config(load) and not is_megatron(load):
        _compare_tokenizers(flags, load, words)
        return _checked(flags, load, load, open_source(load, {}).config, trains)
    if load and is_megatron(load) and _has_config(own := str(Path(load, DESCRIPTION))):
        return _checked(flags, load, own, open_source(own, {}).config, trains)
    if load and not is_megatron(load) and setting.running:
        if required or any(Path(load).expanduser().glob("[!.]*")):
            raise SkyliftError(f"--load {load} holds no Hugging Face model, Megatron checkpoint or Skylift run.")
        flags.change(f"--load {load} holds nothing, so the weights are random, as they would be in MindSpeed.")
        load = ""
    if not (load or trains):
        raise SkyliftError("--load is required.")
    if (load and not is_megatron(load)) or not (setting.running or Path(words).expanduser().is_dir()):
        return _unseen(flags, load, words, trains)
    if not words:
        raise SkyliftError("--tokenizer-name-or-path is required.")
    home = hubs.fetch(words)
    return _described(flags, load, home, configs if _has_config(configs) else str(home), trains)


def _weights(flags: Flags, output: str | None) -> str:
    """What --save wrote is a run folder now."""
    load = flags.text("load")
    if adapter := flags.text("lora-load"):
        if is_megatron(adapter):
            flags.refuse("lora-load", "merge it first, with convert_ckpt_v2.py, and give the result to --load")
        load = adapter
    run = Path(load).expanduser()
    if not load or not (run / "run.json").is_file():
        return load
    if output and run.resolve() == Path(output).expanduser().resolve():
        return str(yaml_file.load(run / "config.yaml")["model"])  # the same command again, which resumes
    if not (run / "model").is_dir():
        raise SkyliftError(f"the run in {load} has not finished. Export a checkpoint of it with `skylift convert`.")
    if output is not None and not flags.on("finetune"):
        flags.change(
            f"This run starts at step 1, from the weights of {load}. To resume that one, give it to --save too."
        )
    return str(run / "model")


def _has_config(folder: str) -> bool:
    return bool(folder) and any(
        Path(folder, name).expanduser().is_file() for name in ("config.json", "adapter_config.json")
    )


def _compare_tokenizers(flags: Flags, load: str, words: str) -> None:
    files = [Path(folder, "tokenizer.json").expanduser() for folder in (load, words)]
    if words and all(map(Path.is_file, files)):
        vocabularies = [dict(read_json(file).get("model") or {}).get("vocab") for file in set(files)]
        if vocabularies[0] != vocabularies[-1]:
            name = "tokenizer-name-or-path" if "tokenizer-name-or-path" in flags else "tokenizer-model"
            flags.refuse(name, f"the tokenizer in {load} is used, and has another vocabulary. Copy this one there")


def _checked(flags: Flags, load: str, home: str, config: Any, trains: bool) -> Model:
    text = config.get_text_config()
    overrides, clashes = _differences(flags, text, trains)
    for name, clash in clashes.items():
        flags.refuse(name, f"{Path(home, 'config.json')} {clash}")
    flags.skip("the weights are loaded", "init-method-std")
    return Model(load, text if clashes else overridden(config, overrides).get_text_config(), overrides)


def _differences(flags: Flags, own: Any, trains: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """(what to override in `own`, and for each flag that its weights could not follow, what it has instead)."""
    clashes = dict.fromkeys(
        families.strangers(flags, own.model_type), f"is of a {own.model_type}, which has no such part"
    )
    found, changed, notes = architecture.fields(flags, own.model_type, own, trains), [], []
    for wish in found:
        name, has = wish.name, getattr(own, wish.name, None)
        if name == "head_dim" and has is None:
            has = own.hidden_size // own.num_attention_heads
        if isinstance(wish.value, dict):
            has = {key: (has or {}).get(key, _ROPE_DEFAULTS.get(key)) for key in wish.value}
        elif name.endswith("_types") and has:
            has = has[: len(wish.value)]
        if (
            wish.value == has
            or name == "initializer_range"
            or (name in ("n_group", "topk_group") and not has and wish.value == 1)
        ):
            continue
        if not wish.flag:
            if "hidden-size" in flags and name not in _DEPTH:
                notes.append(f"No flag gives {name}: it stays {has}, as in the model's config, and not {wish.value}.")
        elif name in _RATES or (name == "max_position_embeddings" and wish.value > (has or 0)):
            changed.append(wish)
        elif name in _TUNABLE.split() or (name in _DEPTH and wish.value < has):
            changed.append(wish)
            notes.append(f"{flags[wish.flag].spelling} changes the model's {name} from {has} to {wish.value}.")
        elif name != "max_position_embeddings" and not _is_padding(wish, has):
            clashes[wish.flag] = f"has {name} {has}, not {wish.value}"
    for note in [] if clashes else notes:
        flags.change(note)
    return architecture.merged(changed), clashes


def _is_padding(wish: Field, has: Any) -> bool:
    return wish.name == "vocab_size" and (wish.value > has or wish.flag == "vocab-size")


def _built(flags: Flags, likely: str | None, trains: bool) -> Model:
    """Its overrides are the whole architecture."""
    if "hidden-size" not in flags:
        raise SkyliftError("no config.json describes the model. Give --hidden-size and the other architecture flags.")
    for name in ("num-layers", "num-attention-heads"):
        if name not in flags:
            raise flags.error("hidden-size", f"needs --{name} beside it")
    if not (kind := families.family(flags, likely)):
        flags.set_aside("model", "no model could be built")
        return Model("")
    values = architecture.merged(architecture.fields(flags, kind, families.blank(kind), trains))
    if kind == "glm4_moe" and "bailing" in " ".join(flags.words("spec")):
        flags.change("Ling is built as glm4_moe, which has the same layers. Its published weights cannot be loaded.")
    return Model("", _config(kind, values), values)


def _config(kind: str, values: dict[str, Any]) -> Any:
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(values))
    except Exception as error:  # each family validates its fields with errors of its own
        raise SkyliftError(f"the flags give no valid {kind} config: {' '.join(str(error).split())[:300]}") from None


def _unseen(flags: Flags, load: str, words: str, trains: bool) -> Model:
    path = load or words
    if "hidden-size" not in flags:
        return Model(path)
    model = _built(flags, None, trains)
    flags.change(f"{path} cannot be read here, so model_config holds the whole architecture, that of a {model.type}.")
    if not load:
        flags.change("For random weights, that folder must have a config and a tokenizer, and no weights.")
    moot = ["initializer_range", *["max_position_embeddings"] * ("rope-scaling-type" not in flags)] if load else []
    return replace(model, path=path, overrides={name: x for name, x in model.overrides.items() if name not in moot})


def _described(flags: Flags, load: str, tokenizer: Path, home: str, trains: bool) -> Model:
    """Random weights, or Megatron's. The config beside the tokenizer serves only if the flags agree with it."""
    own = _config_in(home)
    overrides: dict[str, Any] = {}
    agrees = own is not None and (bool(load) or "hidden-size" not in flags)
    if agrees:
        overrides, clashes = _differences(flags.trial(), own.get_text_config(), trains)
        agrees = not clashes or "hidden-size" not in flags
    if agrees:
        model = _checked(flags, load, home, own, trains)
        if load and not overrides.keys() & set(_DEPTH):
            return replace(model, described_by=home)
    else:
        model = _built(flags, own and own.model_type, trains)
    if model.config is None:
        return model
    if not load:
        if "init-method-std" in flags and agrees:
            flags.refuse("init-method-std", "give the other architecture flags too")
        flags.change("Random weights follow the family's rule: Megatron draws each layer's last matrices smaller.")
    sized = agrees or "vocab-size" in flags or "padded-vocab-size" in flags
    folder = str(_written(model.config, tokenizer, sized, DataConfig(cache=flags.own_options().get("data.cache"))))
    return Model(load or folder, model.config, {}, folder if load else None)


def _config_in(folder: str) -> Any:
    try:
        return open_source(folder, {}).config
    except SkyliftError:  # a tokenizer alone, or that of a model which transformers does not have
        return None


def _written(config: Any, home: Path, sized: bool, options: DataConfig) -> Path:
    """A model folder without weights, in the cache."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise SkyliftError(f"the tokenizer in {home} cannot be loaded: {first_line(error)}") from None
    config.bos_token_id, config.eos_token_id, config.pad_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id, None
    config.vocab_size = config.vocab_size if sized else len(tokenizer)
    files = [file for file in description.files(home) if file.name != "config.json"]
    target = cache_folder(options, "models") / fingerprint([config.to_dict(), list(map(checksum, files))])
    with FileLock(f"{target}.lock"):
        if not target.is_dir():
            with new_folder(target) as folder:
                for file in files:
                    shutil.copyfile(file, folder / file.name)
                config.save_pretrained(folder)
    return target
