"""metrics.jsonl and its copy for TensorBoard."""

import json
import math
import re
from contextlib import ExitStack

from skylift.checkpoint.run_folder import RunFolder
from skylift.files import write_text

_WHOLE_LINE = re.compile(r'\{"step": (\d+),.*\}\n')


class MetricsWriter(ExitStack):
    def __init__(self, run: RunFolder, steps_done: int) -> None:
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

    def write(self, line: dict[str, float]) -> None:
        if not self._is_writer:
            return
        # JSON has no NaN.
        self._file.write(json.dumps({name: x if math.isfinite(x) else None for name, x in line.items()}) + "\n")
        self._file.flush()
        for name, value in line.items():
            if name != "step":
                self._board.add_scalar(name, value, line["step"])
