"""Finds the model that a script means. Its architecture flags are checked against a config, or else build one."""

import copy
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers
from filelock import FileLock

from skylift.config import DataConfig, yaml_file
from skylift.data.cache import cache_folder
from skylift.errors import SkyliftError, first_line
from skylift.files import checksum, fingerprint, new_folder
from skylift.mindspeed import architecture, families
from skylift.mindspeed.checkpoints import HF_SUBFOLDER, hf_files, is_megatron
from skylift.mindspeed.flags import Flags
from skylift.models import hubs
from skylift.models.overrides import apply_overrides
from skylift.models.source import open_source, read_json

_KNOWN_SPECS = re.compile(
    r"mindspeed_llm\.tasks\.models\.spec\.(qwen3|qwen3_next|qwen2_moe|gemma2|deepseek|deepseek4|bailing|phi35_moe|"
    r"longcat|minimax|plm)_spec layer_spec"
)
_LAYER_COUNTS = ("num_layers", "num_hidden_layers")
# No weight's shape depends on these fields, so the flags may change them on a checkpoint.
_TUNABLE = """rms_norm_eps rope_parameters index_topk num_experts_per_tok moe_topk norm_topk_prob n_group topk_group
    topk_method routed_scaling_factor router_scaling_factor attn_logit_softcapping final_logit_softcapping swiglu_limit
    query_pre_attn_scalar sliding_window input_jitter_noise router_jitter_noise hc_eps hc_sinkhorn_iters"""
_DROPOUT_RATES = ("attention_dropout", "residual_dropout", "resid_pdrop")
_ROPE_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "partial_rotary_factor": 1, "mscale": 1, "mscale_all_dim": 0}


@dataclass(frozen=True)
class Model:
    path: str
    config: Any = None  # None if it can be neither read nor built
    overrides: dict[str, Any] = field(default_factory=dict)
    config_folder: str | None = None  # for a Megatron checkpoint that has no config of its own

    def options(self) -> dict[str, Any]:
        return {"model": self.path} | ({"model_config": self.overrides} if self.overrides else {})

    @property
    def type(self) -> str | None:
        return self.config and self.config.model_type


def tokenizer_folder(flags: Flags) -> str:
    file = flags.text("tokenizer-model")
    return flags.text("tokenizer-name-or-path") or (str(Path(file).parent) if Path(file).suffix else file)


def resolve(flags: Flags, output: str | None) -> Model:
    """`output` is the run folder, or None for a command that does not train."""
    trains, running, tokenizer = output is not None, flags.invocation.running, tokenizer_folder(flags)
    load, config_folder = weights_path(flags, output), flags.text("hf-cfg-dir")
    needs_weights = flags.on("exit-on-missing-checkpoint") or flags.on("finetune") or not trains
    flags.accept("model-type-hf finetune")
    if (spec := " ".join(flags.values("spec"))) and not _KNOWN_SPECS.fullmatch(spec):
        flags.refuse("spec", "it names code of its own, and the model's code comes from transformers")
    megatron = bool(load) and is_megatron(load)
    if _has_config(folder := str(Path(load, HF_SUBFOLDER)) if megatron else load):
        if not megatron:
            _check_same_vocabulary(flags, load, tokenizer)
        return _from_config(flags, load, folder, open_source(folder, {}).config, trains)
    if load and not megatron and running:
        if needs_weights or any(Path(load).expanduser().glob("[!.]*")):
            raise SkyliftError(f"--load {load} holds no Hugging Face model, Megatron checkpoint or Skylift run.")
        flags.note(f"--load {load} holds nothing, so the weights are random, as they would be in MindSpeed.")
        load = ""
    if not (load or trains):
        raise SkyliftError("--load is required.")
    if (load and not megatron) or not (running or Path(tokenizer).expanduser().is_dir()):
        return _on_another_machine(flags, load, tokenizer, trains)
    if not tokenizer:
        raise SkyliftError("--tokenizer-name-or-path is required.")
    fetched = hubs.fetch(tokenizer)
    return _from_tokenizer(flags, load, fetched, config_folder if _has_config(config_folder) else str(fetched), trains)


def weights_path(flags: Flags, output: str | None) -> str:
    """--load may name what an earlier script's --save wrote, which here is a Skylift run folder."""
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
        flags.note(f"This run starts at step 1, from the weights of {load}. To resume that one, give it to --save too.")
    return str(run / "model")


def _has_config(folder: str) -> bool:
    files = [Path(folder, name).expanduser() for name in ("config.json", "adapter_config.json")]
    return bool(folder) and any(map(Path.is_file, files))


def _check_same_vocabulary(flags: Flags, load: str, tokenizer: str) -> None:
    files = {Path(folder, "tokenizer.json").expanduser() for folder in (load, tokenizer)}
    if tokenizer and all(map(Path.is_file, files)):
        vocabularies = [dict(read_json(file).get("model") or {}).get("vocab") for file in files]
        if vocabularies[0] != vocabularies[-1]:
            name = "tokenizer-name-or-path" if "tokenizer-name-or-path" in flags else "tokenizer-model"
            flags.refuse(name, f"the tokenizer in {load} is used, and has another vocabulary. Copy this one there")


def _from_config(flags: Flags, load: str, folder: str, config: Any, trains: bool) -> Model:
    overrides, conflicts = _compare(flags, config.get_text_config(), trains)
    for name, conflict in conflicts.items():
        flags.refuse(name, f"{Path(folder, 'config.json')} {conflict}")
    flags.skip("the weights are loaded", "init-method-std")
    return Model(load, (config if conflicts else apply_overrides(config, overrides)).get_text_config(), overrides)


def _compare(flags: Flags, config: Any, trains: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields to override in `config`, and what it has instead for each flag that its weights cannot follow."""
    family, changed, notes = config.model_type, [], []
    conflicts = dict.fromkeys(families.unsupported_flags(flags, family), f"is of a {family}, which has no such part")
    for wanted in architecture.config_fields(flags, family, config, trains):
        name, value, flag, _ = wanted
        current = _current_value(config, name, value)
        ungrouped = name in ("n_group", "topk_group") and not current and value == 1
        if value == current or name == "initializer_range" or ungrouped:
            continue
        only_padding = name == "vocab_size" and (value > current or flag == "vocab-size")
        if not flag:
            if "hidden-size" in flags and name not in _LAYER_COUNTS:
                notes.append(f"No flag gives {name}: it stays {current}, as in the model's config, and not {value}.")
        elif name in _DROPOUT_RATES or (name == "max_position_embeddings" and value > (current or 0)):
            changed.append(wanted)
        elif name in _TUNABLE.split() or (name in _LAYER_COUNTS and value < current):
            changed.append(wanted)
            notes.append(f"{flags[flag].spelling} changes the model's {name} from {current} to {value}.")
        elif name != "max_position_embeddings" and not only_padding:
            conflicts[flag] = f"has {name} {current}, not {value}"
    for note in [] if conflicts else notes:
        flags.note(note)
    return architecture.as_dict(changed), conflicts


def _current_value(config: Any, name: str, wanted: Any) -> Any:
    """The config's value of a field, cut down to the keys or layers that `wanted` has."""
    value = getattr(config, name, None)
    if name == "head_dim" and value is None:
        return config.hidden_size // config.num_attention_heads
    if isinstance(wanted, dict):
        return {key: (value or {}).get(key, _ROPE_DEFAULTS.get(key)) for key in wanted}
    return value[: len(wanted)] if name.endswith("_types") and value else value


def _from_flags(flags: Flags, preferred_family: str | None, trains: bool) -> Model:
    """A model whose overrides are its whole architecture."""
    if "hidden-size" not in flags:
        raise SkyliftError("no config.json describes the model. Give --hidden-size and the other architecture flags.")
    for name in ("num-layers", "num-attention-heads"):
        if name not in flags:
            raise flags.error("hidden-size", f"needs --{name} beside it")
    if not (family := families.find_family(flags, preferred_family)):
        flags.skip_unread("no model could be built", section="model")
        return Model("")
    values = architecture.as_dict(architecture.config_fields(flags, family, families.defaults(family), trains))
    if family == "glm4_moe" and "bailing" in " ".join(flags.values("spec")):
        flags.note("Ling is built as glm4_moe, which has the same layers. Its published weights cannot be loaded.")
    try:
        return Model("", transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(values)), values)
    except Exception as error:  # each family validates its fields with errors of its own
        raise SkyliftError(f"the flags give no valid {family} config: {' '.join(str(error).split())[:300]}") from None


def _on_another_machine(flags: Flags, load: str, tokenizer: str, trains: bool) -> Model:
    path = load or tokenizer
    if "hidden-size" not in flags:
        return Model(path)
    model = _from_flags(flags, None, trains)
    flags.note(f"{path} cannot be read here, so model_config holds the whole architecture, that of a {model.type}.")
    if load:  # the checkpoint's own values of these will do
        model.overrides.pop("initializer_range", None)
        if "rope-scaling-type" not in flags:
            model.overrides.pop("max_position_embeddings", None)
    else:
        flags.note("For random weights, that folder must have a config and a tokenizer, and no weights.")
    return replace(model, path=path)


def _from_tokenizer(flags: Flags, load: str, tokenizer: Path, folder: str, trains: bool) -> Model:
    """For random weights, or Megatron's. The config in `folder` is used only if the flags agree with it."""
    try:
        config = open_source(folder, {}).config
    except SkyliftError:  # a tokenizer alone, or that of a model which transformers does not have
        config = None
    agrees = config is not None and (bool(load) or "hidden-size" not in flags)
    if agrees and "hidden-size" in flags:
        agrees = not _compare(flags.peek(), config.get_text_config(), trains)[1]
    if agrees:
        model = _from_config(flags, load, folder, config, trains)
        if load and not model.overrides.keys() & set(_LAYER_COUNTS):
            return replace(model, config_folder=folder)
    else:
        model = _from_flags(flags, config and config.model_type, trains)
    if model.config is None:
        return model
    if not load:
        if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            fix = "Give --load, or --hidden-size and the other architecture flags."
            raise SkyliftError(f"transformers cannot build the language model of {folder} on its own. {fix}")
        if "init-method-std" in flags and agrees:
            flags.refuse("init-method-std", "give the other architecture flags too")
        flags.note("Random weights follow the family's rule: Megatron draws each layer's last matrices smaller.")
    has_vocab_size = agrees or "vocab-size" in flags or "padded-vocab-size" in flags
    cache = cache_folder(DataConfig(cache=flags.overrides().get("data.cache")), "models")
    folder = str(_save_without_weights(model.config, tokenizer, has_vocab_size, cache))
    return Model(load or folder, model.config, {}, folder if load else None)


def _save_without_weights(config: Any, tokenizer_path: Path, has_vocab_size: bool, cache: Path) -> Path:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_path, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise SkyliftError(f"the tokenizer in {tokenizer_path} cannot be loaded: {first_line(error)}") from None
    config.bos_token_id, config.eos_token_id, config.pad_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id, None
    config.vocab_size = config.vocab_size if has_vocab_size else len(tokenizer)
    files = [file for file in hf_files.files(tokenizer_path) if file.name != "config.json"]
    target = cache / fingerprint([config.to_dict(), list(map(checksum, files))])
    with FileLock(f"{target}.lock"):
        if not target.is_dir():
            with new_folder(target) as folder:
                for file in files:
                    shutil.copyfile(file, folder / file.name)
                config.save_pretrained(folder)
    return target
