"""metrics.jsonl and its copies for TensorBoard and, on request, Weights & Biases."""

import json
import math
import os
import re
from contextlib import ExitStack
from typing import Any

from skylift.checkpoint.run_folder import RunFolder
from skylift.config import Config
from skylift.config.values import flatten
from skylift.errors import SkyliftError, first_line
from skylift.files import fingerprint, write_text

_WHOLE_LINE = re.compile(r'\{"step": (\d+),.*\}\n')


class MetricsWriter(ExitStack):
    def __init__(self, run: RunFolder, steps_done: int, config: Config, is_first: bool) -> None:
        """Lines past `steps_done` belong to steps that a crash undid, and are dropped."""
        super().__init__()
        self._is_writer = run.storage.is_writer
        if not self._is_writer:
            return
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and most ranks have no use for it

        if run.metrics.exists():
            with run.metrics.open(encoding="utf-8", errors="replace") as file:
                lines = filter(None, map(_WHOLE_LINE.fullmatch, file))
                write_text(run.metrics, "".join(line[0] for line in lines if int(line[1]) <= steps_done))
        self._file = self.enter_context(run.metrics.open("a", encoding="utf-8"))
        self._board = self.enter_context(SummaryWriter(str(run.tensorboard), purge_step=steps_done + 1))
        self._wandb = _wandb_run(run, config) if config.wandb and is_first else None
        if self._wandb:
            self.callback(self._wandb.finish)

    def write(self, line: dict[str, float]) -> None:
        if not self._is_writer:
            return
        # JSON has no NaN.
        self._file.write(json.dumps({name: x if math.isfinite(x) else None for name, x in line.items()}) + "\n")
        self._file.flush()
        for name, value in line.items():
            if name != "step":
                self._board.add_scalar(name, value, line["step"])
        if self._wandb:
            self._wandb.log(line, step=int(line["step"]))


def _wandb_run(run: RunFolder, config: Config) -> Any:
    """The same command, resumed, goes on in the same run there."""
    import wandb

    name = fingerprint([config.output, config.model, config.data.files])
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        given = {"project": config.wandb, "name": run.path.name, "config": flatten(config), "dir": str(run.path)}
        return wandb.init(**given, id=name, resume="allow")
    except wandb.Error as error:
        raise SkyliftError(f"--wandb: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline.") from None
