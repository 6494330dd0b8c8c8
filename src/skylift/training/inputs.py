"""The model's description and the data, opened and checked before any weight is read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skylift.config import RL_METHODS, Config
from skylift.config.changed import group, refuse_changed
from skylift.config.rl_rules import REWARD_MODEL
from skylift.config.values import updated
from skylift.console import say, warn
from skylift.data.dataset import TokenizedData, open_entries
from skylift.data.locate import absolute
from skylift.data.media.processor import Processor
from skylift.data.order import ConcatSamples, SampleOrder, Samples
from skylift.data.reading import ReadOptions
from skylift.data.schemas import KIND_NAMES
from skylift.data.template import verbatim_template
from skylift.errors import SkyliftError
from skylift.files import fingerprint
from skylift.models.hf_compat import is_composite
from skylift.models.load import as_scorer
from skylift.models.source import ModelSource, chat_template, open_source
from skylift.rl import tools

_TAKES = {
    "sft": ("chats", "documents", "captions", "pairs", "labelled"),
    "pretrain": ("documents", "captions"),
    "dpo": ("pairs", "labelled"),
    "reward": ("pairs", "labelled", "steps"),
    **dict.fromkeys(RL_METHODS, ("prompts",)),
}
# These look positions up in a table, and so fail beyond it. With RoPE, going beyond is the user's choice.
_LEARNED_POSITIONS = {"gpt2", "gpt_neo", "gpt_bigcode", "opt", "biogpt", "xglm", "gptj", "codegen", "ctrl"}


@dataclass(frozen=True)
class Data:
    order: SampleOrder
    validation: Samples
    kind: str  # "documents" only if there is nothing else
    longest: int
    stop_ids: list[int]
    content: str
    has_media: bool = False


def open_model(config: Config) -> tuple[Config, ModelSource, ReadOptions]:
    """`config` with its paths made absolute and its length decided; the model; and how to read data for it."""
    if config.method == "diffusion":
        raise SkyliftError("diffusion has no tokens to show or to prepare. `skylift train` caches its latents.")
    source = open_source(config.model, config.model_config)
    tokenizer, text = source.tokenizer, source.text_config
    if name := config.data.chat_template:
        tokenizer.chat_template = verbatim_template(tokenizer) if name == "none" else chat_template(name)
    length, limit = source.length(config), source.positions
    if limit and length > limit:
        if text.model_type in _LEARNED_POSITIONS:
            raise SkyliftError(f"--max-length {length} is beyond this model's {limit} positions. Lower it.")
        warn(f"--max-length {length} is beyond the model's {limit} positions. --model-config can extend its RoPE.")
    if config.method == "reward":
        as_scorer(source)
    changes = {
        "max_length": length,
        "model": anchored(config.model),
        "data.chat_template": name and anchored(name),
        "rl.reward": list(map(_anchored_function, config.rl.reward)),
        "rl.tools": list(map(_anchored_function, config.rl.tools)),
        "rl.critic": config.rl.critic and anchored(config.rl.critic),
        "rl.replay": config.rl.replay and absolute(config.rl.replay),
    }
    config = updated(config, changes)
    schemas = tools.schemas(config.rl) if config.method in RL_METHODS else None
    facts = length, text.vocab_size, _pad_id(source), schemas, processor_of(source, config)
    view: Any = {"sft": "supervised", "reward": "scored", **dict.fromkeys(RL_METHODS, "prompts")}.get(
        config.method, "all"
    )
    return config, source, ReadOptions(tokenizer, config.data, view, *facts)


def processor_of(source: ModelSource, config: Config) -> Processor | None:
    if not is_composite(source.config):
        return None
    return Processor(source.processor_folder, source.config, source.tokenizer, config.media)


def has_media(parts: list[TokenizedData], config: Config) -> bool:
    """Also fails on an option for media of a kind that they do not have."""
    kinds = {kind for part in parts for kind in part.facts.get("media_kinds", ())}
    if "video" not in kinds:
        refuse_changed(config, ["media.video_fps", "media.video_frames"], "needs data with video")
    if not kinds:
        refuse_changed(config, group("media"), "needs data with images, video or audio")
    return bool(kinds)


def anchored(name: str) -> str:
    return absolute(name) if name != "none" and Path(name).expanduser().exists() else name


def _anchored_function(name: str) -> str:
    if name.startswith(REWARD_MODEL):
        return REWARD_MODEL + anchored(name.removeprefix(REWARD_MODEL))
    file, _, function = name.rpartition(":")
    return f"{anchored(file)}:{function}" if file else name


def _pad_id(source: ModelSource) -> int | None:
    return getattr(source.text_config, "pad_token_id", None)


def report(parts: list[TokenizedData]) -> None:
    for part in parts:
        say(part.summary())
        for note in part.warnings():
            warn(note)


def open_data(config: Config, reading: ReadOptions) -> Data:
    sources = open_entries(config.data.files, reading)
    parts = [part for source in sources for part in source]
    held_out = [part for source in open_entries(config.eval_data, reading, training=False) for part in source]
    report(parts + held_out)
    check_kinds(parts + held_out, config)
    validation: list[Any] = [part.samples for part in held_out]
    training = []
    for source in sources:
        splits = [_split(part, config.data.validation, sum(len(each.samples) for each in source)) for part in source]
        training.append(ConcatSamples([kept for kept, _ in splits]))
        validation += [held for _, held in splits]
    kind = next((part.kind for part in parts if part.kind != "documents"), "documents")
    longest = max(reading.max_length if part.kind == "documents" else int(part.lengths.max()) for part in parts)
    longest += config.rl.max_new_tokens * (config.method in RL_METHODS)
    stop_ids = [stop for part in parts for stop in part.facts.get("stop_ids", ())]
    if any(part.kind == "documents" for part in parts) and reading.tokenizer.eos_token_id is not None:
        stop_ids.append(reading.tokenizer.eos_token_id)
    return Data(
        SampleOrder(training, config.data.weights, config.seed, config.shuffle, config.media.together),
        ConcatSamples(validation),
        kind,
        min(longest, reading.max_length),
        list(dict.fromkeys(stop_ids)),
        fingerprint([part.facts["content"] for part in parts]),
        has_media(parts + held_out, config),
    )


def _split(part: TokenizedData, wanted: float, source_size: int) -> tuple[Samples, Samples]:
    size = len(part.samples)
    if not wanted:
        return part.samples, ()
    return part.samples.split(held_out_count(part.name, size, wanted, source_size))


def held_out_count(name: str, size: int, wanted: float, source_size: int) -> int:
    count = max(1, round(wanted * size if wanted < 1 else wanted * size / source_size))
    if count >= size:
        raise SkyliftError(f"--data.validation would hold out all {size} samples of {name}. Lower it.")
    return count


def check_kinds(parts: list[TokenizedData], config: Config) -> None:
    for part in parts:
        if part.kind not in _TAKES[config.method]:
            methods = [f"--method {method}" for method, kinds in _TAKES.items() if part.kind in kinds]
            fix = f"Use {' or '.join(methods)}."
            fix += " Or map their answers with --data.columns answer=YOURS." * (part.kind == "prompts")
            raise SkyliftError(
                f"{part.name} holds {KIND_NAMES[part.kind]}, which {config.method} cannot train on. {fix}"
            )
        if config.method in ("dpo", "reward") and part.kind != parts[0].kind:
            raise SkyliftError(
                f"{parts[0].name} holds {KIND_NAMES[parts[0].kind]} and {part.name} holds {KIND_NAMES[part.kind]}, "
                "which take different losses. Train on one kind at a time."
            )
        if not len(part.samples):
            raise SkyliftError(
                f"{part.name} gives no samples: no answer to learn from lies within --max-length {config.max_length}. "
                "Raise it, or look at the rows with `skylift inspect`."
            )
