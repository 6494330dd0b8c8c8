"""The model's transformers processor: the tokens that stand for a media item, and the tensors for its encoder."""

import importlib.util
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from skylift.config import MediaConfig
from skylift.data.batching.tree import common_length
from skylift.data.media import decode, resize, sources
from skylift.data.templates.template import MARK, Template
from skylift.errors import RowError, SkyliftError, first_line, require_extra
from skylift.files import checksum, fingerprint
from skylift.types import MediaItem

_ARGUMENTS = {"image": "images", "video": "videos", "audio": "audio"}
_COMPONENTS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
_GAP = "\n.\n"  # text around each item, against which multimodal RoPE positions are measured
# Qwen3-Omni's encoder pads the sounds of a batch to its window of one second, but not one that is shorter and alone.
_ALONE_UP_TO_TOKENS = {"qwen3_omni_moe": 13, "qwen3_omni_moe_thinker": 13}


@dataclass(frozen=True)
class MediaBatch:
    """Media of one kind that were processed as one sequence, into which each item's `start` now points."""

    media: list[MediaItem]
    inputs: dict[str, Any]

    @property
    def tokens(self) -> int:
        return sum(len(item.tokens) for item in self.media)

    def on(self, put: Callable[[Any], Any]) -> dict[str, Any]:
        return {name: put(x) if hasattr(x, "device") else x for name, x in self.inputs.items()}


class Processor:
    """Loads the transformers processor at first use, since a run on text needs neither it nor torchvision."""

    def __init__(self, folder: Path, config: Any, tokenizer: Any, options: MediaConfig) -> None:
        self.options, self._folder, self._config, self._tokenizer = options, folder, config, tokenizer
        self._by_size: dict[tuple[int, int], np.ndarray] = {}
        # For each kind, the tokens before and after its placeholder that the processor replaces along with it.
        self.replaced_context: dict[str, tuple[list[int], list[int]]] = {}
        self._placeholder_texts: dict[str, str] = {}
        self._has_margins: set[str] = set()  # the kinds around which the processor writes blank lines

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that decides a media item's tokens."""
        files = [checksum(file) for file in sorted(self._folder.glob("*processor_config.json"))]
        options, sizes = self.options, [self._pixel_range(kind) for kind in ("image", "video")]
        sizes = sizes if any(map(any, sizes)) else []  # which keeps the hash of stores from before these options
        return fingerprint([files, options.processor, options.video_fps, options.video_frames, *sizes])

    @property
    def family(self) -> str:
        return self._config.model_type

    def _pixel_range(self, kind: str) -> resize.PixelRange:
        least, most = (getattr(self.options, f"{kind}_{end}_pixels") for end in ("min", "max"))
        if (least or 0) > (limit := min(most or self.options.limit, self.options.limit)):
            other = f"--media.{kind}-max-pixels" if limit == most else "--media.limit"
            raise SkyliftError(f"--media.{kind}-min-pixels is above {other}. Lower it.")
        return least, most

    @cached_property
    def _hf_processor(self) -> Any:
        kind, options = transformers.AutoProcessor, self.options.processor
        try:
            if not importlib.util.find_spec("torchvision") and type(self._config) in transformers.PROCESSOR_MAPPING:
                kind = _without_video(transformers.PROCESSOR_MAPPING[type(self._config)])
            processor = kind.from_pretrained(self._folder, trust_remote_code=False, **options)
        except Exception as error:  # each family's parts fail with errors of their own
            if "torchvision" in str(error).lower():
                require_extra("torchvision", "This model's processor", "vision")
            raise SkyliftError(
                f"the processor in {self._folder} cannot be loaded: {first_line(error)} "
                "Copy the model's preprocessor_config.json there, and check --media.processor."
            ) from None
        parts = [getattr(processor, name) for name in _COMPONENTS.values() if hasattr(processor, name)]
        known = {name for x in parts for name in getattr(getattr(x, "valid_kwargs", None), "__annotations__", ())}
        if unknown := options.keys() - known:
            choices = f" It has {', '.join(sorted(known))}." if known else ""
            raise SkyliftError(f"--media.processor: this processor has no option {min(unknown)!r}.{choices}")
        return processor

    def placeholder(self, kind: str) -> int:
        """The token that the chat template writes for a media item."""
        token = getattr(self._hf_processor, f"{kind}_token", None)
        if token and kind == "video":
            require_extra("torchvision", "This model's video processor", "vision")
        if not (token and hasattr(self._hf_processor, _COMPONENTS[kind])):
            raise RowError(f"the row has {kind}, which this {self._config.model_type} model does not take.")
        return self._tokenizer.convert_tokens_to_ids(str(token))

    def context_of(self, item: MediaItem) -> tuple[list[int], list[int]]:
        """The tokens before and after its placeholder that the item's own tokens replace as well.

        It is for vLLM, which is sent the placeholder and the file, and must arrive at the same tokens.
        """
        if any(self._pixel_range(item.kind)):
            raise SkyliftError("vLLM does not resize as --media.image-max-pixels does. Use --media.processor instead.")
        if item.kind not in self.replaced_context:
            self.tokens(sources.MediaBytes(item.kind, f"the {item.kind}", sources.read(item)))
        if item.kind in self._has_margins:
            raise SkyliftError(f"--rl.engine vllm takes no images for {self.family} models. Use the built-in engine.")
        return self.replaced_context[item.kind]

    def placeholder_text(self, kind: str) -> str:
        """The placeholder, with what the model expects around it."""
        if kind not in self._placeholder_texts:
            token, text = self._tokenizer.convert_ids_to_tokens(self.placeholder(kind)), ""
            if self._tokenizer.chat_template:
                turn = {"role": "user", "content": f"{MARK}<{kind}>{MARK}", "media": [(kind, None)]}
                text = "".join(Template(self._tokenizer).render([turn]).split(MARK)[1:2])
            self._placeholder_texts[kind] = text if text.count(token) == 1 else token
        return self._placeholder_texts[kind]

    def tokens(self, found: sources.MediaBytes) -> np.ndarray:
        """The tokens that replace the placeholder. This decodes the item, so a broken file is reported with its row.

        Blank space at either end is a margin, which `Expander` tokenises together with the text beside it.
        """
        placeholder = self.placeholder(found.kind)
        try:
            decoded = self._decoded(found.kind, found.data)
            if found.kind == "image" and decoded.size in self._by_size:
                return self._by_size[decoded.size]
            whole = self._call(found.kind, [decoded])["input_ids"][0].numpy().astype(np.int32)
        except RowError as error:
            raise RowError(f"{found.label} {error}") from None
        plain = self._tokenizer.encode(self._text(found.kind, 1), add_special_tokens=False)
        at = plain.index(placeholder)
        before, after = common_length(whole, np.array(plain[:at])), common_length(whole[::-1], np.array(plain[:at:-1]))
        tokens = whole[before : len(whole) - after]
        if not len(tokens):
            raise RowError(f"{found.label} is too small to give a token. Replace it.")
        context = [plain[before:at], plain[at + 1 : len(plain) - after]]
        for side, edge in enumerate((0, -1)):
            if margin := self.blank_text(tokens[edge]):  # It may have merged with a line break of `_GAP`.
                own = self._ids(margin.replace(self._tokenizer.decode(context[side]), "", 1))
                tokens = np.array([*tokens[:-1], *own] if edge else [*own, *tokens[1:]], np.int32)
                context[side] = []
                self._has_margins.add(found.kind)
        self.replaced_context[found.kind] = context[0], context[1]
        if found.kind == "image":
            self._by_size[decoded.size] = tokens
        return tokens

    def blank_text(self, token: int) -> str:
        """The token's text, if that is all white space."""
        return text if token >= 0 and (text := self._tokenizer.decode([token])).isspace() else ""

    def joined(self, first: int, second: int) -> list[int]:
        """Two blank tokens as the tokenizer reads their text."""
        return self._ids(self.blank_text(first) + self.blank_text(second))

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def batches(self, media: list[MediaItem]) -> list[list[MediaItem]]:
        """Batch media of one kind, up to --media.chunk tokens. Videos go alone: some processors want equal lengths."""
        short = _ALONE_UP_TO_TOKENS.get(self.family, 0)
        alone = {x for x in media if x.kind == "video" or (x.kind == "audio" and len(x.tokens) <= short)}
        chunks: list[list[MediaItem]] = []
        for item in (x for x in media if x not in alone):
            alike = chunks and chunks[-1][0].kind == item.kind
            if alike and sum(len(x.tokens) for x in [*chunks[-1], item]) <= self.options.chunk:
                chunks[-1].append(item)
            else:
                chunks.append([item])
        return chunks + [[item] for item in media if item in alone]

    def chunk(self, media: list[MediaItem]) -> MediaBatch:
        kind = media[0].kind
        decoded = [self._decoded(kind, sources.read(item)) for item in media]
        # A sound that is padded to the length of another gets other features at its end, and may get one more token.
        inputs = _collated([self._call(kind, [x]) for x in decoded]) if kind == "audio" else self._call(kind, decoded)
        ids, at, placed = inputs["input_ids"][0].numpy(), 0, []
        for item in media:
            starts = at + np.flatnonzero(ids[at:] == item.tokens[0])
            start = next((x for x in starts if np.array_equal(ids[x : x + len(item.tokens)], item.tokens)), None)
            if start is None:
                raise SkyliftError(
                    f"the processor now gives other tokens for {kind} than when the data was tokenised. "
                    "Delete the prepared data or the cache, which will be made again."
                )
            placed.append(replace(item, start=int(start)))
            at = placed[-1].end
        return MediaBatch(placed, inputs)

    def whole(self, text: str, media: tuple[MediaItem, ...]) -> dict[str, Any]:
        """The inputs of the transformers model's own forward pass for a rendered chat."""
        decoded: dict[str, list[Any]] = {}
        for item in media:
            decoded.setdefault(item.kind, []).append(self._decoded(item.kind, sources.read(item)))
        return self._process(text, decoded)

    def _decoded(self, kind: str, data: bytes) -> Any:
        options = self.options
        if kind == "image":
            return resize.image(decode.decode_image(data, options.limit), self._pixel_range(kind))
        if kind == "video":
            clip = decode.decode_video(data, options.limit, options.video_fps, options.video_frames)
            return resize.clip(clip, self._pixel_range(kind))
        extractor = self._hf_processor.feature_extractor
        sound, rate = decode.decode_audio(data, extractor.sampling_rate), extractor.sampling_rate
        truncates = (getattr(self._hf_processor, "audio_kwargs", None) or {}).get("truncation", True)
        if truncates and len(sound) > (most := getattr(extractor, "n_samples", len(sound))):
            raise RowError(f"lasts {len(sound) / rate:.1f} s, and the model hears only {most / rate:.0f} s. Cut it.")
        return sound

    def _text(self, kind: str, count: int) -> str:
        return _GAP + (self.placeholder_text(kind) + _GAP) * count

    def _call(self, kind: str, decoded: list[Any]) -> dict[str, Any]:
        return self._process(self._text(kind, len(decoded)), {kind: decoded})

    def _process(self, text: str, decoded: dict[str, list[Any]]) -> dict[str, Any]:
        given: dict[str, Any] = {_ARGUMENTS[kind]: values for kind, values in decoded.items()}
        if clips := decoded.get("video"):  # their frames are sampled already
            metadata = [{"total_num_frames": x.total, "fps": x.fps, "frames_indices": x.indices} for x in clips]
            given |= {"videos": [x.frames for x in clips], "video_metadata": metadata, "do_sample_frames": False}
            if self.family.startswith("qwen3_omni"):  # It spaces positions in time by this, and would assume 1.
                given["fps"] = clips[0].fps * len(clips[0].indices) / clips[0].total
        processor, given = self._hf_processor, self.options.processor | given
        try:
            with torch.autocast("cpu", enabled=False):  # A sampler's would round the mel filters' matmul.
                return dict(processor(text=[text], **given, add_special_tokens=False, return_tensors="pt"))
        except (ArithmeticError, RuntimeError, ValueError) as error:
            raise RowError(f"is refused by the model's processor: {first_line(error)}") from None

    def save(self, folder: Path) -> None:
        """Write --media.processor into the config files in `folder`, so that inference sees media as training did."""
        if self.options.processor:
            file = folder / "processor_config.json"
            stored = json.loads(file.read_bytes()) if file.exists() else {}
            file.write_text(json.dumps(stored | json.loads(self._hf_processor.to_json_string()), indent=2))
            if hasattr(self._hf_processor, "image_processor") and (folder / "preprocessor_config.json").exists():
                older = json.loads((folder / "preprocessor_config.json").read_bytes())
                newer = json.loads(self._hf_processor.image_processor.to_json_string())
                (folder / "preprocessor_config.json").write_text(json.dumps(older | newer, indent=2))


def _collated(inputs: list[dict[str, Any]]) -> dict[str, Any]:
    """Join the processor's outputs for single sounds: their texts into one, and their features into a padded batch."""
    result = {}
    for name in inputs[0]:
        parts = [each[name] for each in inputs]
        if all(x.shape == each["input_ids"].shape for x, each in zip(parts, inputs, strict=True)):
            result[name] = torch.cat(parts, dim=1)
        else:
            shape = np.max([x.shape for x in parts], axis=0)
            paddings = [[n for lack in (shape - x.shape)[:0:-1].tolist() for n in (0, lack)] for x in parts]
            result[name] = torch.cat([F.pad(x, padding) for x, padding in zip(parts, paddings, strict=True)])
    return result


def _without_video(kind: Any) -> Any:
    """Every video processor needs torchvision, and most image processors do not."""
    names = [name for name in kind.get_attributes() if name != "video_processor"]
    if names != kind.get_attributes()[: len(names)]:  # its parts are passed by position
        raise ImportError("torchvision")
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: names), "__module__": kind.__module__})
