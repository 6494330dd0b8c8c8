"""`skylift.train`: pick the recipe for a config, start its processes, and run it in each."""

from __future__ import annotations

import importlib
import inspect
import traceback
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skylift.config import Config, rl_rules
from skylift.config.rules import validated
from skylift.console import warn
from skylift.engine import preflight
from skylift.errors import SkyliftError, first_line

if TYPE_CHECKING:
    from skylift import Callback, LossFunction


def train(
    config: Config, *, data: Any = None, loss: LossFunction | None = None, callbacks: Iterable[Callback] | Callback = ()
) -> Path:
    """Run or resume the job that `config` describes, and return the folder of the trained model.

    `data` is a list of rows or a `datasets.Dataset`, in place of `config.data`'s files. `loss` takes the place of the
    method's own, with the same inputs and normalisation. `callbacks` are called after each step. All three also reach
    the processes that `nproc` starts. A benchmark has no model, and returns the run's folder.
    """
    config = checked(config, has_data=data is not None)
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, [*callbacks, *([] if loss is None else [loss])])):
        raise SkyliftError(
            "loss= and callbacks= take functions. For FILE.py:NAME, use the Config fields of those names."
        )
    if loss and config.loss:
        raise SkyliftError("the loss is given twice, as loss= and as --loss. Leave out one of them.")
    if loss:  # so that the run's folder is not resumed with another
        function = getattr(loss, "func", loss)
        config = config.updated({"loss": f"<python>:{getattr(function, '__name__', type(function).__name__)}"})
    if data is not None and config.data.files:
        warn("the config's data files are not read: data= takes their place.")
        config = config.updated({"data.files": ()})
    preflight.check_training(config)
    try:
        import torch  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:  # torch_npu loads with it, and needs CANN's libraries
        raise SkyliftError(f"torch cannot be imported: {first_line(error)} `skylift doctor` can tell why.") from None
    from skylift.distributed import env, launch

    if data is not None:
        from skylift.engine.resolve import data_entries  # slow, and a launcher needs it for nothing else

        data = data_entries(config, data)
    job, here = partial(_train_here, config, data, loss, callbacks, _run_stamp(config)), env.current()
    if count := launch.processes(here, config.nproc, config.parallel):
        launch.run(job, here, count, config.parallel, config.device, 1 + (config.rl.engine == "process"))
    else:
        job()
    return Path(config.output).expanduser().absolute() / ("" if config.is_benchmark else "model")


def checked(config: Config, *, has_data: bool = False, to_train: bool = True) -> Config:
    """`config` with its values typed and its method's defaults, or an error that says what to set."""
    from skylift import recipes

    config = validated(config)
    if not (config.data.files or has_data):
        raise SkyliftError("--data is required.")
    if not to_train:
        return config
    if not config.output:
        raise SkyliftError("--output is required.")
    if not (config.data.validation or config.eval_data or config.eval_tasks):
        keys = ["eval_every", "checkpoint.best", "early_stop", "eval_samples"]
        config.refuse_changed(keys, "needs --eval-data, --data.validation or --eval-tasks")
    for flag, names in (("--loss", filter(None, [config.loss])), ("--callbacks", config.callbacks)):
        for name in names:
            rl_rules.check_function(flag, name)
    recipes.refuse_foreign_options(config)
    recipe = recipes.pick(config)
    if recipe.VIEW == "prompts":
        rl_rules.check_on_policy(config)
    rl_rules.check(config)
    return recipe.configure(config)


def _run_stamp(config: Config) -> int | None:
    """Changes whenever a run starts in the output folder."""
    record = Path(config.output).expanduser() / "run.json"
    return record.stat().st_mtime_ns if config.overwrite and record.is_file() else None


def _train_here(config: Config, data: Any, loss: Any, callbacks: list[Any], stamp_at_launch: int | None) -> None:
    import torch

    from skylift import devices, recipes
    from skylift.checkpoint.run_folder import recorded_precision
    from skylift.distributed import env
    from skylift.distributed.join import process_group
    from skylift.rl.user_code import load_module

    if _run_stamp(config) != stamp_at_launch:  # Our launcher has restarted the job, which must not delete itself.
        config = config.updated({"overwrite": False})
    here, deterministic = env.current(), torch.are_deterministic_algorithms_enabled()
    device = devices.select(config.device, here.device_index)
    if device.is_host and config.precision == "auto" and not config.overwrite:
        # A CPU's choice depends on the machine and the release. A run goes on in the precision that it began in.
        config = config.updated(recorded_precision(config))
    for module in ("skylift.run", "skylift.trainer"):  # Once the ranks have met, a slow import looks like a stall.
        importlib.import_module(module)
    try:
        with process_group(here, device.backend, config.parallel.timeout) as world:
            load_module.cache_clear()  # a notebook may have edited the files since its last run
            with world.propagate_errors():
                loss = loss or (config.loss and _load("--loss", config.loss))
                callbacks = [*(_load("--callbacks", name) for name in config.callbacks), *callbacks]
            recipes.pick(config).train(config, data, loss, callbacks)
    finally:
        torch.use_deterministic_algorithms(deterministic)


def _load(flag: str, name: str) -> Any:
    """The function that FILE.py:NAME names, or an instance if it names a class."""
    from skylift.rl.user_code import load_function

    try:
        found = load_function(name)
        found = found() if inspect.isclass(found) else found
    except Exception as error:  # the user's file may raise anything
        raise SkyliftError(f"{flag} {name} cannot be loaded: {_where(error, name)}") from None
    if not callable(found):
        raise SkyliftError(f"{flag} {name} is a class that cannot be called. Give it a __call__ method.")
    return found


def _where(error: Exception, name: str) -> str:
    file = Path(name.rpartition(":")[0]).name
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name == file]
    kind = "" if isinstance(error, SkyliftError) else f"{type(error).__name__}: "
    return f"{f'line {lines[-1]}: ' if lines else ''}{kind}{first_line(error)}"
