"""Checks of paths and options that need no torch. They run first, so that a slip is reported within a second."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

from skylift.config import Config, DataConfig, fork
from skylift.config.eval_tasks import EvalTask
from skylift.config.rl_rules import REWARD_MODEL
from skylift.data.entry_names import HUB, check_exists
from skylift.devices.kinds import candidate_kinds
from skylift.distributed import env
from skylift.errors import SkyliftError
from skylift.models import hubs

_TEMPLATE_FILES = (".jinja", ".j2", ".txt")
_CONFIGS = ("config.json", "adapter_config.json", "model_index.json", "skylift_pipeline.json")


def check_training(config: Config) -> None:
    """For `train`. On a Ray cluster the ranks may see other files than this process does, so they check their own."""
    candidate_kinds(config.device)
    if config.parallel.ray:
        return
    check_output(Path(config.output).expanduser())
    _check_single_process(config)
    tasks = [EvalTask.parse(entry).path for entry in config.eval_tasks]
    _check_exist([*config.eval_data, *tasks])
    if config.rl.replay and not Path(config.rl.replay).expanduser().is_dir():
        raise SkyliftError(f"--rl.replay: there is no folder {config.rl.replay}. Give a run's --output.")
    if config.fork and not (Path(config.output).expanduser() / "checkpoints").exists():
        fork.locate(config.fork)
    check_inputs(config)
    rewards = [name.removeprefix(REWARD_MODEL) for name in config.rl.reward if name.startswith(REWARD_MODEL)]
    teacher = None if config.distill.teacher_is_server else config.distill.teacher
    for name in filter(None, [config.rl.critic, teacher, *rewards]):
        check_model(name)
    if config.distill.tokenizer:
        hubs.fetch(config.distill.tokenizer)
    check_data(config.eval_data, config.data, training=False)
    check_data(tasks, config.data, training=None)


def check_inputs(config: Config) -> None:
    """The device, data, chat template and model of any command. The quickest checks come first."""
    candidate_kinds(config.device)
    _check_exist(config.data.files)
    template = config.data.chat_template
    if template and template != "none" and not Path(template).expanduser().is_file():
        if Path(template).suffix in _TEMPLATE_FILES:
            raise SkyliftError(f"--data.chat-template: the file {template} does not exist.")
        hubs.fetch(template)
    check_model(config.model)
    check_data(config.data.files, config.data)


def check_data(entries: Iterable[str], options: DataConfig, training: bool | None = True) -> None:
    """Fail unless each entry has files of a format that is read."""
    if local := _check_exist(entries):
        from skylift.data.locate import locate  # It imports pyarrow, which takes a tenth of a second.

        for entry in local:
            locate(entry, options, training)


def _check_exist(entries: Iterable[str]) -> list[str]:
    """Returns those that are local."""
    for entry in (local := [entry for entry in entries if not entry.startswith(HUB)]):
        check_exists(entry)
    return local


def check_model(name: str) -> None:
    folder = hubs.fetch(name)
    if any((folder / file).exists() for file in _CONFIGS):
        return
    if (folder / "run.json").is_file():
        raise SkyliftError(
            f"{name} is a run's folder, and has no config.json. Give {folder / 'model'}. "
            "If the run has not finished, `skylift convert` exports its last checkpoint."
        )
    raise SkyliftError(f"{folder} has no config.json. --model takes a Hugging Face folder, such as a run's model/.")


def is_run(path: Path) -> bool:
    """Whether it is a run's folder, or one of its checkpoints."""
    return (path / "run.json").is_file() or (path / "checkpoint.json").is_file()


def check_output(path: Path, is_file: bool = False) -> None:
    """Fail if `path` could not be made. A folder's parents are made as needed, and a file's must exist."""
    if is_file and not path.absolute().parent.is_dir():
        raise SkyliftError(f"--output {path} cannot be written: there is no folder {path.absolute().parent}.")
    place = path.absolute().parent if is_file else path.absolute()
    nearest = next(folder for folder in (place, *place.parents) if os.path.exists(folder))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise SkyliftError(f"--output {path} cannot be written: {nearest} is not a folder that you may write in.")


def _check_single_process(config: Config) -> None:
    """The commonest wrong layout is a forgotten --nproc. For any other, the model decides what to suggest."""
    here, parallel = env.current(), config.parallel
    sizes = {name: size for name in ("tp", "pp", "cp", "replicas", "ep") if (size := getattr(parallel, name)) > 1}
    if sizes and here.size * (config.nproc or here.devices) == 1:
        needed = parallel.pp * parallel.replicas * math.lcm(parallel.tp * parallel.cp, parallel.ep)
        name = next(iter(sizes))
        raise SkyliftError(
            f"--parallel.{name} {sizes[name]} does not divide the 1 process of this job. Add --nproc {needed}."
        )
