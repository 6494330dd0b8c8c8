"""A checkpoint of one of Skylift's own runs as the source of a conversion."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from skylift import load_data, recipes
from skylift.checkpoint import checkpoints, run_folder
from skylift.checkpoint import export as exporting
from skylift.checkpoint.checkpoints import Checkpoint
from skylift.checkpoint.imported import Position
from skylift.checkpoint.storage_groups import StorageGroups
from skylift.config import Config, yaml_file
from skylift.config.diffusion import METHODS as DIFFUSION_METHODS
from skylift.config.values import build
from skylift.console import say, warn
from skylift.distributed.world import World
from skylift.engine.resolve import open_model
from skylift.errors import SkyliftError
from skylift.models import model_card
from skylift.models.fingerprint import of_language_model
from skylift.models.options import ModelOptions
from skylift.models.source import ModelSource, open_source
from skylift.models.weights import StoredWeights


def export(path: Path, target: Path, keep_adapter: bool, export_dtype: str) -> Position:
    path = path.resolve()
    run, only = (path, None) if (path / "run.json").is_file() else (path.parent.parent, path.name)
    if not (run / "config.yaml").is_file():
        raise SkyliftError(f"{path} is not in its run's folder, whose config.yaml says what it is of. Put it back.")
    config = build(yaml_file.load(run / "config.yaml"))
    if export_dtype != "auto" and not config.lora.rank:
        config = config.updated({"export_dtype": export_dtype})
    checkpoint = checkpoints.latest_intact(run / "checkpoints", StorageGroups(World(), [0]), only)
    if not checkpoint:
        raise SkyliftError(f"{run} has no checkpoint.")
    if keep_adapter and not config.lora.rank:
        raise SkyliftError(f"--keep-adapter has no effect here: {run} trains every weight.")
    say(f"Exporting {checkpoint.folder}")
    if config.method in DIFFUSION_METHODS:
        _denoiser(checkpoint, config, target, keep_adapter)
        model_card.write(target, config, None, run / "metrics.jsonl", checkpoint.progress["step"])
    elif keep_adapter or not config.lora.rank:
        _language_model(run, checkpoint, config, target)
    else:
        with TemporaryDirectory(dir=target) as adapter:
            _language_model(run, checkpoint, config, Path(adapter))
            exporting.merged(target, open_source(adapter, {}), config.allow_pickle, export_dtype)
    return Position(checkpoint.progress["step"], checkpoint.progress["position"])


def _language_model(run: Path, checkpoint: Checkpoint, config: Config, target: Path) -> None:
    view = recipes.pick(config).VIEW
    source, reading = open_model(config, view)
    _check_model(run, source, config)
    data = None
    try:  # the data tells whether the towers were in use, and which tokens end a turn
        data = load_data(config.updated({"device": "cpu", "deterministic": False}), view=view)
        stop_ids, with_media = data._stop_ids, data._has_media
    except SkyliftError as error:
        warn(f"the model keeps the stop tokens that it started with, since the run's data cannot be read: {error}")
        stop_ids, with_media = [], any(".language_model." in key for key in checkpoint.keys())  # noqa: SIM118
    exporting.from_checkpoint(
        target, checkpoint, ModelOptions.of(config, view == "scored"), replace(source, with_media=with_media), stop_ids
    )
    if with_media and reading.processor:
        reading.processor.save(target)
    model_card.write(target, config, data, run / "metrics.jsonl", checkpoint.progress["step"])


def _check_model(run: Path, source: ModelSource, config: Config) -> None:
    """Fail unless `source` is the model that the run started from, which supplies all that it did not train."""
    try:
        record = run_folder.read_record(run)
        sampled, whole = record["contents"]["model"], record.get("inputs", {}).get("models", {}).get("")
    except (KeyError, TypeError, ValueError):
        warn(f"{run / 'run.json'} is damaged, so it cannot show that {config.model} is as it was when the run began.")
        return
    stored = StoredWeights(source, config.allow_pickle)
    change = whole and of_language_model(source, stored, config).change_since(whole)
    if change := change or (stored.fingerprint() != sampled and "its weights differ"):
        raise SkyliftError(f"{config.model} has changed since {run} started from it ({change}). Put it back.")


def _denoiser(checkpoint: Checkpoint, config: Config, target: Path, keep_adapter: bool) -> None:
    if config.lora.rank and not keep_adapter:
        raise SkyliftError("Skylift does not merge a diffusion model's adapter. Add --keep-adapter.")
    from skylift.diffusion.pipeline import open_pipeline

    pipeline, saved = open_pipeline(config.model), checkpoint.reader()

    from skylift.diffusion.denoiser import Denoiser  # once it is known that diffusers is there

    denoiser, kind = (
        Denoiser(pipeline, ModelOptions.of(config), config.diffusion),
        "average" if config.diffusion.ema else "model",
    )

    def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
        return saved.whole(f"{kind}/{name}", tuple(denoiser.model.get_parameter(name).shape)).to(dtype)

    denoiser.export(target, denoiser.tensors(fetch))
