"""`skylift convert`. Every source first becomes a Hugging Face folder, from which Megatron's format is written."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from skylift.checkpoint import export, imported
from skylift.checkpoint.imported import ImportedState, Position
from skylift.console import say
from skylift.files import new_folder
from skylift.mindspeed.checkpoints import skylift_run
from skylift.mindspeed.checkpoints.from_megatron import Reader
from skylift.mindspeed.checkpoints.request import EXPERT_ARGS, Request
from skylift.mindspeed.checkpoints.to_megatron import Layout, Writer
from skylift.models.source import open_source
from skylift.models.weights import StoredWeights


def convert(request: Request, layout: dict[str, Any]) -> None:
    """`layout` has the fields of `Layout` that were given."""
    path, to = Path(request.model).expanduser(), request.target(layout)
    with new_folder(request.output) as target:
        if to == "hf":
            _to_hugging_face(request, target, {EXPERT_ARGS[name]: value for name, value in layout.items()})
        elif request.source == "model":
            state = next(filter(imported.has_imported_state, (path, path / imported.FOLDER)), None)
            _to_megatron(request, request.model, target, layout, ImportedState(state).position if state else None)
        else:
            with TemporaryDirectory(dir=target) as scratch:
                position = _to_hugging_face(replace(request, weights_only=True), Path(scratch), {})
                _to_megatron(request, scratch, target, layout, position)
    say(f"The {'model' if to == 'hf' else 'checkpoint'} is in {request.output}")
    if (resumable := request.output / imported.FOLDER).is_dir():
        say(f"To go on with the run, train with --model {resumable}")


def _to_hugging_face(request: Request, target: Path, expert_args: dict[str, Any]) -> Position | None:
    path = Path(request.model).expanduser()
    if request.source == "megatron":
        reader = Reader(path, request.config, request.lora, expert_args)
        reader.write(target, resumable=not request.weights_only)
        return reader.position
    if request.source == "run":
        return skylift_run.export(path, target, request.keep_adapter, request.export_dtype)
    export.merged(target, open_source(request.model, {}), request.allow_pickle, request.export_dtype)
    return None


def _to_megatron(request: Request, model: str, target: Path, layout: dict[str, Any], position: Position | None) -> None:
    source, position = open_source(model, {}), None if request.weights_only else position
    Writer(source, StoredWeights(source, request.allow_pickle), Layout(**layout)).write(target, position)
    if position:
        lost = "The optimizer's state, the order of the samples and the random state do not."
        say(f"These come along: step {position.step:,}, and the count of {position.samples:,} samples taken. {lost}")
    say("Load it with --ckpt-format torch --no-load-optim --no-load-rng.")
