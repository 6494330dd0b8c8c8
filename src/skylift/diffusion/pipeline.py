"""What `--model` names for diffusion: a diffusers pipeline, or an adapter of ours on one."""

import hashlib
import inspect
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from skylift.config import DiffusionConfig
from skylift.diffusion.families import FAMILIES, Family
from skylift.diffusion.vae import Sizes
from skylift.errors import SkyliftError, first_line, require_extra
from skylift.files import fingerprint, read_versioned
from skylift.models import hubs
from skylift.models.source import read_json

INDEX = "model_index.json"
# In an export: the sizes that it was trained at, and its base. Version 2 adds an adapter's alpha and image_to_video.
RECORD, RECORD_VERSION = "skylift_pipeline.json", 2
HIGH, LOW = "transformer", "transformer_2"  # Wan 2.2's denoisers, for high and for low noise
_DENOISERS = (HIGH, LOW, "unet")
PICTURE_PARTS = ("vae", "audio_vae", "image_encoder")  # They stay in fp32, as several need to.
_LIBRARIES = (["diffusers"], ["transformers"], ["ltx2"], [None])  # ltx2 is a module of diffusers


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
    def name(self) -> str:
        return self.index["_class_name"]

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    @property
    def kind(self) -> Any:
        import diffusers

        if not hasattr(diffusers, self.name):
            raise SkyliftError(f"diffusers {diffusers.__version__} has no {self.name}. Upgrade it.")
        if self.name.startswith("Wan") and self.family.source:  # These clean a prompt with it, and do not say so.
            require_extra("ftfy", f"A {self.name}", "diffusion")
        return getattr(diffusers, self.name)

    @property
    def parts(self) -> list[str]:
        return [name for name, home in self.index.items() if isinstance(home, list) and home != [None, None]]

    @property
    def denoisers(self) -> list[str]:
        """With two, `boundary` is the noise level from which on the first is used."""
        return [part for part in _DENOISERS if part in self.parts and (part != LOW or self.boundary)]

    @property
    def boundary(self) -> float | None:
        return self.index.get("boundary_ratio")

    def chosen(self, options: DiffusionConfig) -> list[str]:
        """The denoisers to train."""
        return {"high": [HIGH], "low": [LOW]}.get(options.denoiser, self.denoisers)

    def for_task(self, options: DiffusionConfig) -> "Pipeline":
        """The same parts as an image-to-video pipeline, if the options ask for that."""
        if not options.image_to_video:
            return self
        has_one_time = self.name == "WanPipeline" and not self.index.get("expand_timesteps")  # for all of its tokens
        if has_one_time or not self.family.image_to_video:
            raise SkyliftError(
                "--diffusion.image-to-video has no effect here: it is for Wan 2.2 5B and LTX-2. "
                "A pipeline that always starts from an image needs no flag."
            )
        return replace(self, index=self.index | {"_class_name": self.family.image_to_video})

    def default(self, argument: str) -> Any:
        """What the pipeline samples with unless it is told otherwise, or None if it has no such argument."""
        parameter = inspect.signature(self.kind.__call__).parameters.get(argument)
        return parameter.default if parameter else None

    def text_length(self, options: DiffusionConfig) -> int | None:
        if options.text_length and not self.default("max_sequence_length"):
            raise SkyliftError(f"--diffusion.text-length has no effect here: a {self.name} has a fixed one.")
        return options.text_length or self.default("max_sequence_length")

    def guidance(self, options: DiffusionConfig) -> float:
        if options.guidance is not None:
            return options.guidance
        if "guider" in self.parts:
            return self.config("guider").get("guidance_scale", 1.0)
        return 1.0 if self.index.get("is_distilled") else self.default(self.family.guidance)

    def sizes(self, options: DiffusionConfig) -> Sizes:
        with torch.device("meta"):
            vae = self.build("vae")
        sound = self.config("audio_vae") if options.audio and "audio_vae" in self.parts else None
        patch = self.config(self.denoisers[0]).get("patch_size") or 1
        patch = max(self.family.patch, patch[-1] if isinstance(patch, list) else patch)
        return Sizes.of(vae, self.family.video, patch, sound)

    def config(self, part: str) -> dict[str, Any]:
        return read_json(self.folder / part / f"{part + '_' if part in ('scheduler', 'guider') else ''}config.json")

    def build(self, part: str) -> Any:
        """One of diffusers' own parts, from its config alone."""
        import diffusers

        try:
            return getattr(diffusers, self.index[part][1]).from_config(self.config(part))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SkyliftError(f"the {part} of {self.base} cannot be built: {first_line(error)}") from None

    def load(self, dtype: torch.dtype, only: tuple[str, ...] = ("",)) -> Any:
        """Of the parts with weights, the VAE and those whose names start as in `only`."""
        modules = (name for name in self.parts if (self.folder / name / "config.json").exists())
        modules = (name for name in modules if not name.startswith(("tokenizer", "processor")))
        absent = [name for name, home in self.index.items() if home == [None, None]]
        absent += [name for name in modules if not name.startswith(("vae", *only))]
        try:
            types = dict.fromkeys(PICTURE_PARTS, torch.float32) | {"default": dtype}
            pipeline = self.kind.from_pretrained(
                self.folder, dtype=types, use_safetensors=True, **dict.fromkeys(absent)
            )
        except Exception as error:  # each part has errors of its own
            raise SkyliftError(f"the pipeline {self.base} cannot be loaded: {first_line(error)}") from None
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def load_encoders(self, dtype: torch.dtype, device: torch.device, *only: str) -> Any:
        """On `device`, with a meta model for the denoiser, of which some encoders ask a size."""
        pipeline, part = self.load(dtype, only), self.denoisers[0]
        if "vae" not in only:
            pipeline.register_modules(vae=None)
        with torch.device("meta"):
            meta_model = self.build(part)
        pipeline.to(device).register_modules(**{part: meta_model})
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
        return fingerprint([self.name, digest.hexdigest()])

    def write_record(self, folder: Path, options: DiffusionConfig, alpha: float | None) -> None:
        """`alpha` is given for an adapter."""
        sizes = {name: getattr(options, name) for name in ("resolution", "frames", "text_length", "image_to_video")}
        record = {"version": RECORD_VERSION, "sizes": sizes, "base": self.base if alpha else None, "alpha": alpha}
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
        if isinstance(home, list) and home[:1] not in _LIBRARIES:
            raise SkyliftError(f"{folder / INDEX}: the {part} is the model's own code, which Skylift never runs.")
    base = str(folder.resolve()) if Path(base).expanduser().is_dir() else base
    pipeline = Pipeline(base, folder, index, record, given if record.get("base") else None)
    if len(pipeline.denoisers) != 1 + bool(pipeline.boundary):
        needed = f"{HIGH} and {LOW}, as its boundary_ratio asks" if pipeline.boundary else "one transformer or unet"
        raise SkyliftError(f"{folder / INDEX} must list {needed}. Restore it.")
    return pipeline
