"""`skylift convert`. Every source first becomes a Hugging Face folder, from which Megatron's format is written."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from skylift.checkpoint import export, imported
from skylift.checkpoint.imported import ImportedState, Position
from skylift.console import say
from skylift.errors import SkyliftError
from skylift.files import new_folder
from skylift.mindspeed.checkpoints import is_megatron, skylift_run
from skylift.mindspeed.checkpoints.from_megatron import Reader
from skylift.mindspeed.checkpoints.to_megatron import Layout, Writer
from skylift.models.source import open_source
from skylift.models.weights import StoredWeights

# With --to hf, these layout flags stand in for the args of a source that records none.
_EXPERT_ARGS = {"etp": "expert_tensor_parallel_size", "tp_extend_ep": "moe_tp_extend_ep"}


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
    export_dtype: str = "auto"


def convert(request: Request, layout: dict[str, Any]) -> None:
    """`layout` has the fields of `Layout` that were given."""
    path, megatron = Path(request.model).expanduser(), is_megatron(request.model)
    is_run = not megatron and skylift_run.is_skylift_run(path)
    is_full_model = not (megatron or is_run or open_source(request.model, {}).adapter)
    to = request.to or ("megatron" if is_full_model or layout else "hf")
    if is_full_model and to == "hf":
        raise SkyliftError(f"{request.model} is a whole Hugging Face model already.")
    if (request.config or request.lora) and not megatron:
        raise SkyliftError("--config and --lora are for a Megatron checkpoint.")
    if request.keep_adapter and not (is_run and to == "hf"):
        raise SkyliftError("--keep-adapter is for a Skylift checkpoint, with --to hf.")
    if request.export_dtype != "auto" and (megatron or is_full_model or request.keep_adapter):
        raise SkyliftError("--export-dtype has no effect here: it is for merging an adapter, or a run's full weights.")
    if request.allow_pickle and megatron:
        reason = "a Megatron checkpoint is read without running its pickles"
        raise SkyliftError(f"--allow-pickle has no effect here: {reason}.")
    if to == "hf" and (unused := layout.keys() - (_EXPERT_ARGS if megatron else ())):
        raise SkyliftError(f"--{min(unused).replace('_', '-')} has no effect here: it needs --to megatron.")
    with new_folder(request.output) as target:
        if to == "hf":
            _to_hugging_face(request, target, {_EXPERT_ARGS[name]: value for name, value in layout.items()})
        elif is_full_model:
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
    if is_megatron(path):
        reader = Reader(path, request.config, request.lora, expert_args)
        reader.write(target, resumable=not request.weights_only)
        return reader.position
    if skylift_run.is_skylift_run(path):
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
