"""Where `--fork` points, and the options that a fork takes from its parent."""

import re
from pathlib import Path
from typing import Any

from skylift.config import yaml_file
from skylift.errors import SkyliftError

_NOT_INHERITED = ("output", "fork", "fork_skip", "overwrite", "profile", "record")
# Giving one option of a set replaces the parent's values of all in it.
_ALTERNATIVES = (
    {"steps", "epochs"},
    {"optim.warmup", "optim.warmup_share"},
    {"optim.decay_share", "optim.decay_after"},
    {"eval_data", "data.validation"},
)


def locate(fork: str) -> tuple[Path, str | None]:
    """The parent run's folder, and the name of the checkpoint if `fork` is one."""
    path = Path(fork).expanduser().absolute()
    is_checkpoint = re.fullmatch(r"step-\d+", path.name) and path.parent.name == "checkpoints"
    run, name = (path.parent.parent, path.name) if is_checkpoint else (path, None)
    found = sorted(x.name for x in (run / "checkpoints").glob("step-*"))
    if not (run / "run.json").is_file():
        raise SkyliftError(
            f"--fork {fork} is neither a run's folder nor one of its checkpoints/step-N. "
            "To start from weights alone, use --model."
        )
    if name:
        name = next((x for x in found if x.removeprefix("step-").lstrip("0") == name[5:].lstrip("0")), name)
    if not found or (name and name not in found):
        raise SkyliftError(f"--fork {fork} is not there. That run has the checkpoints: {', '.join(found) or 'none'}.")
    return run, name


def with_inherited(given: dict[str, Any]) -> dict[str, Any]:
    """`given` options, by their dotted names, on top of those of the run that their "fork" names."""
    if not given.get("fork"):
        return given
    own = Path(given.get("output") or "").expanduser() / "config.yaml"
    has_started = bool(given.get("output")) and own.is_file() and not Path(given["fork"]).expanduser().exists()
    inherited = yaml_file.load(own if has_started else locate(given["fork"])[0] / "config.yaml")
    dropped = [*_NOT_INHERITED, *(key for keys in _ALTERNATIVES if keys & given.keys() for key in keys)]
    dropped += ["data.weights", "data.weights_from"] if "data.files" in given else []
    dropped += ["optim.min_lr", "optim.decay_share", "optim.decay_after"] if "optim.schedule" in given else []
    return {key: value for key, value in inherited.items() if key not in dropped} | given
