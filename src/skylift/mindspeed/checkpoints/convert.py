"""`skylift convert`: whatever the source is, it becomes a whole Hugging Face folder, and that a Megatron checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from skylift.checkpoint import export, imported
from skylift.checkpoint.imported import ImportedState, Position
from skylift.console import say
from skylift.errors import SkyliftError
from skylift.files import new_folder
from skylift.mindspeed.checkpoints import skylift_run
from skylift.mindspeed.checkpoints.folder import is_megatron
from skylift.mindspeed.checkpoints.from_megatron import Reader
from skylift.mindspeed.checkpoints.layout import Layout
from skylift.mindspeed.checkpoints.to_megatron import Writer
from skylift.models.source import open_source
from skylift.models.weights import StoredWeights

_OF_THE_SOURCE = {"etp": "expert_tensor_parallel_size", "tp_extend_ep": "moe_tp_extend_ep"}


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    output: Path
    to: str | None = None
    config: str | None = None
    lora: Path | None = None
    weights_only: bool = False
    keep_adapter: bool = False
    allow_pickle: bool = False


def convert(request: Request, layout: dict[str, Any]) -> None:
    """`layout` has the fields of `Layout` that were given."""
    path, megatron = Path(request.model).expanduser(), is_megatron(request.model)
    of_a_run = not megatron and skylift_run.is_one(path)
    whole = not (megatron or of_a_run or open_source(request.model, {}).adapter)
    to = request.to or ("megatron" if whole or layout else "hf")
    faults = {
        f"{request.model} is a whole Hugging Face model already": whole and to == "hf",
        "--config and --lora are for a Megatron checkpoint": (request.config or request.lora) and not megatron,
        "--keep-adapter is for a Skylift checkpoint, with --to hf": request.keep_adapter
        and not (of_a_run and to == "hf"),
        "--allow-pickle has no effect here: a Megatron checkpoint is read without running its pickles": (
            request.allow_pickle and megatron
        ),
    }
    for name in layout.keys() - (_OF_THE_SOURCE.keys() if megatron else set()) if to == "hf" else ():
        faults[f"--{name.replace('_', '-')} has no effect here: it needs --to megatron"] = True
    for message in filter(faults.get, faults):
        raise SkyliftError(f"{message}.")
    with new_folder(request.output) as target:
        if to == "hf":
            _to_hugging_face(request, target, {_OF_THE_SOURCE[name]: value for name, value in layout.items()})
        elif whole:
            homes = filter(imported.has_imported_state, (path, path / imported.FOLDER))
            _to_megatron(request, request.model, target, layout, next((ImportedState(x).position for x in homes), None))
        else:
            with TemporaryDirectory(dir=target) as scratch:
                position = _to_hugging_face(replace(request, weights_only=True), Path(scratch), {})
                _to_megatron(request, scratch, target, layout, position)
    say(f"The {'model' if to == 'hf' else 'checkpoint'} is in {request.output}")
    if (resumable := request.output / imported.FOLDER).is_dir():
        say(f"To go on with the run, train with --model {resumable}")


def _to_hugging_face(request: Request, target: Path, told: dict[str, Any]) -> Position | None:
    path = Path(request.model).expanduser()
    if is_megatron(path):
        reader = Reader(path, request.config, request.lora, told)
        reader.write(target, resumable=not request.weights_only)
        return reader.position
    if skylift_run.is_one(path):
        return skylift_run.export(path, target, request.keep_adapter)
    export.merged(target, open_source(request.model, {}), request.allow_pickle)
    return None


def _to_megatron(request: Request, model: str, target: Path, layout: dict[str, Any], position: Position | None) -> None:
    source, position = open_source(model, {}), None if request.weights_only else position
    Writer(source, StoredWeights(source, request.allow_pickle), Layout(**layout)).write(target, position)
    if position:
        say(
            f"These come along: step {position.step:,}, and the count of {position.samples:,} samples taken. The "
            "optimizer's state, the order of the samples and the random state do not."
        )
    say("Load it with --ckpt-format torch --no-load-optim --no-load-rng.")
