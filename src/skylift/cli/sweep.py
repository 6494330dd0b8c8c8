"""`skylift sweep`."""

import gc
from pathlib import Path
from typing import Any

import skylift
from skylift.cli.flags import Parser, overridden
from skylift.cli.report import write_report
from skylift.config import Config, fork
from skylift.config.values import FIELDS, build, flag
from skylift.console import muted, printable, say, warn
from skylift.dispatch import checked
from skylift.distributed import env
from skylift.engine import preflight
from skylift.errors import Interrupted, SkyliftError
from skylift.tools import sweep
from skylift.tools.records import RunLogs, ranked


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("sweep", summary, FIELDS)
    parser.usage = "%(prog)s SWEEP.yaml [--output DIR] [options of train]"
    parser.epilog = "SWEEP.yaml is a config with one more key, such as `grid: {lr: [1e-5, 1e-4], lora.rank: [8, 64]}`."
    parser.add_argument("--dry-run", action="store_true", help="Check and list the runs, and train none.")
    given, parsed = parser.read_flags(arguments)
    if not parsed.config:
        parser.error("give the sweep's YAML file")
    if env.current().size > 1:
        raise SkyliftError("sweep starts its own processes. Run it without a launcher, with --nproc.")
    shared, points = sweep.read(Path(parsed.config))
    if both := [key for key in given if any(key in point.values for point in points)]:
        raise SkyliftError(f"{flag(both[0])} is in the grid of {parsed.config}. Leave out the flag.")
    shared = overridden(shared, given)
    if not shared.get("output"):
        raise SkyliftError("--output is required: the folder that is to hold the runs.")
    folder = Path(shared["output"]).expanduser()
    if (folder / "run.json").exists():
        raise SkyliftError(f"{folder} holds a run, and a sweep needs a folder of its own. Choose another --output.")
    configs = {point.name: _config(shared, point, folder) for point in points}
    if parsed.dry_run:
        return print(printable("\n".join(config.output for config in configs.values())))
    failed = [
        name for number, name in enumerate(configs, 1) if not _train(configs[name], f"{number} of {len(configs)}")
    ]
    runs = [RunLogs.read(folder / name) for name in configs if (folder / name / "config.yaml").is_file()]
    if runs:
        _show(runs, failed)
        write_report(runs, folder / "report.html")
    if failed:
        raise SkyliftError(f"{len(failed)} of {len(configs)} runs failed: {'; '.join(failed)}. See the warnings above.")


def _config(shared: dict[str, Any], point: sweep.Point, folder: Path) -> Config:
    """Every run is checked before the first one starts."""
    try:
        config = build(fork.with_inherited(overridden(shared, point.values) | {"output": str(folder / point.name)}))
        with muted(True):  # The run itself will give the warnings.
            preflight.check_training(checked(config))
    except SkyliftError as error:
        raise SkyliftError(f"in the run {point.name}, {error}") from None
    return config


def _train(config: Config, place: str) -> bool:
    """Whether it succeeded. A rate that diverges is one of a sweep's results, and no reason to stop the others."""
    say(f"Run {place}: {config.output}")
    try:
        skylift.train(config)
    except Interrupted:
        raise
    except SkyliftError as error:
        warn(f"{config.output} has failed: {error}")
        return False
    finally:
        gc.collect()  # Its model must be gone before the next is loaded.
    return True


def _show(runs: list[RunLogs], failed: list[str]) -> None:
    width = max(len(run.path.name) for run in runs)
    for run in ranked(runs):
        best = run.best()
        result = f"{best.metric} {best.value:.4f} at step {best.step:,}" if best else "no validation"
        print(printable(f"{run.path.name:{width}}  {result}{'  (failed)' * (run.path.name in failed)}"))
