"""metrics.jsonl and its copy for TensorBoard."""

import json
import math
from contextlib import ExitStack
from itertools import islice

from torch.utils.tensorboard import SummaryWriter

from skylift.files import write_text
from skylift.runs.folder import RunFolder


class Metrics(ExitStack):
    def __init__(self, run: RunFolder, steps_done: int) -> None:
        """Lines past `steps_done` belong to steps that a crash undid, and are dropped."""
        super().__init__()
        if run.metrics.exists():
            with run.metrics.open(encoding="utf-8", errors="replace") as file:
                write_text(run.metrics, "".join(line for line in islice(file, steps_done) if line.endswith("\n")))
        self._file = self.enter_context(run.metrics.open("a", encoding="utf-8"))
        self._board = self.enter_context(SummaryWriter(str(run.tensorboard), purge_step=steps_done + 1))

    def write(self, line: dict[str, float]) -> None:
        # JSON has no NaN.
        self._file.write(json.dumps({name: x if math.isfinite(x) else None for name, x in line.items()}) + "\n")
        self._file.flush()
        for name, value in line.items():
            if name != "step":
                self._board.add_scalar(name, value, line["step"])
