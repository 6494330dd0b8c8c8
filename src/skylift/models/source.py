"""What `--model` names: its config and tokenizer, read before any weight is."""

import copy
import json
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

from skylift.console import say
from skylift.errors import SkyliftError, first_line
from skylift.models import hubs, structure, vocabulary
from skylift.models.in_memory import InMemoryModel
from skylift.models.overrides import apply_overrides
from skylift.models.tokenizer import load_tokenizer

DEFAULT_LENGTH = 2048
OVERRIDES_FILE = "skylift_model_config.json"  # beside an adapter, which has no config of its own
OVERRIDES_VERSION = 1
SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}  # published under a name that transformers does not have


@dataclass(frozen=True)
class ModelSource:
    base: str  # the name of the full model, good from any working directory
    folder: Path  # the full model's files
    adapter: Path | None
    config: Any  # with `overrides` applied
    overrides: dict[str, Any]
    tokenizer: Any
    with_media: bool = False  # whether the data has images, video or audio, so that the encoders are needed
    in_memory: InMemoryModel | None = None  # the user's own instance; `folder` then has no weights
    base_vocab_size: int | None = None  # of the full model's files, if the adapter and so `config` have another
    _said: set[str] = field(default_factory=set, compare=False, repr=False)

    def say_once(self, message: str) -> None:
        """A run loads and exports its model several times, and what there is to say of its files stays the same."""
        if message not in self._said:
            self._said.add(message)
            say(message)

    def warn_once(self, message: str) -> None:
        self.say_once(f"warning: {message}")

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def quantisation(self) -> dict[str, Any]:
        """The `quantization_config` of the release, or nothing. Kimi-K2.5 has it in the text part."""
        schemes = (getattr(part, "quantization_config", None) for part in (self.config, self.text_config))
        return dict(next(filter(None, schemes), {}))

    @property
    def width(self) -> int:
        return getattr(structure.layer_config(self.text_config), "hidden_size", 0)

    @property
    def positions(self) -> int | None:
        return getattr(self.text_config, "max_position_embeddings", None)

    @property
    def is_scorer(self) -> bool:
        return any("SequenceClassification" in name for name in self.config.architectures or ())

    def max_length(self, given: int | None, new_tokens: int = 0) -> int:
        """--max-length or its default, which leaves room for `new_tokens` to be generated."""
        usual = DEFAULT_LENGTH + new_tokens
        return given or min(usual, self.positions or usual)

    @property
    def processor_folder(self) -> Path:
        return self.adapter if self.adapter and any(self.adapter.glob("*processor_config.json")) else self.folder

    @property
    def tokenizer_folder(self) -> Path:
        return _tokenizer_folder(self.folder, self.adapter)

    def stop_ids(self) -> list[int]:
        """The tokens at which the full model stops generating, as it was published."""
        stops = self.generation_config().eos_token_id
        return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)

    def generation_config(self) -> Any:
        if (self.folder / "generation_config.json").exists():
            return transformers.GenerationConfig.from_pretrained(self.folder)
        return transformers.GenerationConfig.from_model_config(self.config)


def open_source(name: str, overrides: dict[str, Any]) -> ModelSource:
    folder = hubs.fetch(name)
    base, adapter = name, None
    if (folder / "adapter_config.json").exists():
        adapter = hubs.fetch(name, weights=True)
        base = read_json(adapter / "adapter_config.json").get("base_model_name_or_path") or ""
        if not base:
            raise SkyliftError(f"{adapter / 'adapter_config.json'} names no model. Set base_model_name_or_path in it.")
        try:
            folder = hubs.fetch(base)
        except SkyliftError as error:
            raise SkyliftError(f"{name} is an adapter, and {error}") from None
        if (adapter / OVERRIDES_FILE).exists():
            overrides = read_json(adapter / OVERRIDES_FILE)["model_config"] | overrides
    if Path(base).expanduser().is_dir():
        base = str(folder.resolve())
    config, base_size = apply_overrides(load_config(folder), overrides), None
    if adapter and "vocab_size" not in overrides:
        config, base_size = _with_vocabulary_of(adapter, config)
    tokenizer = load_tokenizer(home := _tokenizer_folder(folder, adapter))
    if structure.is_composite(config) and (home / "chat_template.json").exists() and not any(home.glob("*.jinja")):
        tokenizer.chat_template = read_json(home / "chat_template.json").get("chat_template")  # the processor's
    return ModelSource(base, folder, adapter, config, overrides, tokenizer, base_vocab_size=base_size)


def _tokenizer_folder(folder: Path, adapter: Path | None) -> Path:
    return adapter if adapter and (adapter / "tokenizer_config.json").exists() else folder


def _with_vocabulary_of(adapter: Path, config: Any) -> tuple[Any, int | None]:
    """The config at the adapter's vocabulary size and, if that is a change, the size that it had."""
    text = config.get_text_config()
    size = vocabulary.adapter_size(adapter, read_json(adapter / "adapter_config.json"), text.vocab_size)
    if size == text.vocab_size:
        return config, None
    padding = {"pad_token_id": None} if (getattr(text, "pad_token_id", None) or 0) >= size else {}
    return apply_overrides(config, {"vocab_size": size} | padding), text.vocab_size


def source_in_memory(model: Any, tokenizer: Any) -> ModelSource:
    """For a model that the user holds. `tokenizer` may be a processor, and then the model can be given media."""
    in_memory, folder = InMemoryModel(model), Path(tempfile.mkdtemp(prefix="skylift-"))
    weakref.finalize(in_memory, shutil.rmtree, folder, ignore_errors=True)
    text_tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(text_tokenizer, "backend_tokenizer"):
        raise SkyliftError("a model object needs its tokenizer: pass tokenizer=AutoTokenizer.from_pretrained(...).")
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in (config, tokenizer):  # the processor is loaded from here, and the export copies its files
        part.save_pretrained(folder)
    if getattr(model, "generation_config", None):
        model.generation_config.to_json_file(folder / "generation_config.json")
    name, with_media = model.name_or_path or type(model).__name__, text_tokenizer is not tokenizer
    return ModelSource(name, folder, None, config, {}, copy.deepcopy(text_tokenizer), with_media, in_memory)


def config_alone(name: str, overrides: dict[str, Any]) -> ModelSource:
    """With no tokenizer, for estimates."""
    folder = hubs.fetch(name)
    return ModelSource(name, folder, None, apply_overrides(load_config(folder), overrides), overrides, None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise SkyliftError(f"{path} cannot be read: {first_line(error)}. Repair it or download it again.") from None


def chat_template(name: str) -> str:
    """The template in a Jinja file, or that of a model."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.read_text(encoding="utf-8-sig", errors="replace")
    if path.suffix in (".jinja", ".j2", ".txt"):
        raise SkyliftError(f"--data.chat-template: the file {name} does not exist.")
    template = load_tokenizer(hubs.fetch(name)).chat_template
    if not template:
        raise SkyliftError(f"--data.chat-template: {name} has no chat template either. Name an instruct model.")
    return template


def load_config(folder: Path) -> Any:
    if (folder / "model_index.json").exists():
        raise SkyliftError(f"{folder} holds a diffusers pipeline. Train it with --method diffusion.")
    if not (folder / "config.json").exists():
        raise SkyliftError(f"{folder} has no config.json. --model takes a Hugging Face folder, such as a run's model/.")
    values = read_json(folder / "config.json")
    kind = SAME_ARCHITECTURE.get(str(values.get("model_type")), str(values.get("model_type")))
    if kind not in transformers.CONFIG_MAPPING:
        raise SkyliftError(
            f"{folder / 'config.json'}: transformers {transformers.__version__} has no model type {kind!r}, and "
            "Skylift never runs a model's own code. Upgrade transformers, or use a version of the model made for it."
        )
    if kind == "qwen3_asr" and "thinker_config" in values:  # transformers would read it as a model of default sizes
        raise SkyliftError(
            f"{folder} holds Qwen3-ASR in the layout of the qwen-asr package. "
            "Use its release for transformers, such as Qwen/Qwen3-ASR-1.7B-hf."
        )
    try:
        if kind == values["model_type"]:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        else:
            config = transformers.CONFIG_MAPPING[kind].from_dict(values | {"model_type": kind})
    except Exception as error:  # each family validates its fields with errors of its own
        raise SkyliftError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())[:300]}") from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not structure.is_composite(config):
        raise SkyliftError(f"{folder} holds a {kind} model, which is not a causal language model.")
    return config
