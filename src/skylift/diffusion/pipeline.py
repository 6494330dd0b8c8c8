"""What `--model` names for diffusion: a diffusers pipeline, or an adapter of ours on one."""

import hashlib
import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from skylift.config import DiffusionConfig
from skylift.diffusion.families import FAMILIES, Family
from skylift.errors import SkyliftError, first_line, require_extra
from skylift.files import fingerprint, read_versioned
from skylift.models import hubs
from skylift.models.source import read_json

INDEX = "model_index.json"
RECORD, RECORD_VERSION = "skylift_pipeline.json", 1  # in an export: the sizes that it was trained at, and its base
ADAPTER = "pytorch_lora_weights.safetensors"


def is_pipeline(name: str) -> bool:
    folder = hubs.fetch(name)
    return (folder / INDEX).exists() or (folder / RECORD).exists()


@dataclass(frozen=True)
class Pipeline:
    base: str  # its name, good from any working directory
    folder: Path
    index: dict[str, Any]
    record: dict[str, Any]
    adapter: Path | None

    @property
    def family(self) -> Family:
        return FAMILIES[self.index["_class_name"]]

    @property
    def kind(self) -> Any:
        import diffusers

        return getattr(diffusers, self.index["_class_name"])

    def text_length(self, options: DiffusionConfig) -> int:
        return options.text_length or inspect.signature(self.kind.__call__).parameters["max_sequence_length"].default

    def config(self, part: str) -> dict[str, Any]:
        return read_json(self.folder / part / ("scheduler_config.json" if part == "scheduler" else "config.json"))

    def build(self, part: str) -> Any:
        """One of diffusers' own parts, from its config alone."""
        import diffusers

        try:
            return getattr(diffusers, self.index[part][1]).from_config(self.config(part))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SkyliftError(f"the {part} of {self.base} cannot be built: {first_line(error)}") from None

    def load(self, dtype: torch.dtype, without: tuple[str, ...] = ()) -> Any:
        """The VAE stays in fp32, as several need to."""
        absent = {name: None for name, x in self.index.items() if x == [None, None] or name.startswith(without)}
        try:
            types = {"vae": torch.float32, "default": dtype}
            pipeline = self.kind.from_pretrained(self.folder, dtype=types, use_safetensors=True, **absent)
        except Exception as error:  # each part has errors of its own
            raise SkyliftError(f"the pipeline {self.base} cannot be loaded: {first_line(error)}") from None
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def fingerprint(self, *parts: str) -> str:
        """Of the parts whose names start so. Tells their weights from others without reading them whole."""
        digest = hashlib.sha256()
        for file in sorted(x for part in parts for x in self.folder.glob(f"{part}*/*") if x.is_file()):
            size = file.stat().st_size
            with file.open("rb") as opened:
                for start in range(0, size, max(1 << 16, size // 64)):
                    opened.seek(start)
                    digest.update(opened.read(1 << 16))
        return fingerprint([self.index["_class_name"], digest.hexdigest()])

    def write_record(self, folder: Path, options: DiffusionConfig, is_adapter: bool) -> None:
        sizes = {"resolution": options.resolution, "frames": options.frames, "text_length": options.text_length}
        record = {"version": RECORD_VERSION, "sizes": sizes, "base": self.base if is_adapter else None}
        (folder / RECORD).write_text(json.dumps(record, indent=2))


def open_pipeline(name: str) -> Pipeline:
    require_extra("diffusers", "Diffusion", "diffusion")
    given, record = hubs.fetch(name, parts=True), {}
    try:
        record = read_versioned(given / RECORD, RECORD_VERSION) if (given / RECORD).exists() else {}
    except ValueError as error:
        raise SkyliftError(f"{given / RECORD} is damaged ({first_line(error)}). Copy it from its run again.") from None
    base = record.get("base") or name
    folder = hubs.fetch(base, parts=True)
    if not (folder / INDEX).exists():
        raise SkyliftError(f"{folder} has no {INDEX}. For diffusion, --model takes a diffusers pipeline.")
    index = read_json(folder / INDEX)
    if str(index.get("_class_name")) not in FAMILIES:
        raise SkyliftError(f"{name} is a {index.get('_class_name')}. Skylift trains {', '.join(FAMILIES)}.")
    for part, home in index.items():
        if isinstance(home, list) and home[:1] not in (["diffusers"], ["transformers"], [None]):
            raise SkyliftError(f"{folder / INDEX}: the {part} is the model's own code, which Skylift never runs.")
    if index.get("boundary_ratio") or index.get("expand_timesteps"):
        raise SkyliftError(f"{name} is a Wan 2.2, with two transformers or a time for each token. Use Wan 2.1.")
    base = str(folder.resolve()) if Path(base).expanduser().is_dir() else base
    return Pipeline(base, folder, index, record, given if record.get("base") else None)
