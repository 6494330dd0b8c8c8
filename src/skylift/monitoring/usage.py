"""usage.jsonl: what each step took of the machine. It is apart from the metrics, which do not depend on the machine."""

import json
from contextlib import ExitStack

from skylift.checkpoint.run_folder import RunFolder

USAGE_VERSION = MODULES_VERSION = 1  # of usage.jsonl, and of the files in modules/


class Usage(ExitStack):
    def __init__(self, run: RunFolder) -> None:
        """After a resume a step may have two lines, of which the later counts."""
        super().__init__()
        self._file = None
        if run.storage.is_writer:
            path = run.path / "usage.jsonl"
            self._file = self.enter_context(path.open("ab", buffering=0))
            self._file.truncate(path.read_bytes().rfind(b"\n") + 1)  # a line that a crash cut short

    def write(self, line: dict[str, float]) -> None:
        if self._file:
            self._file.write(json.dumps({"version": USAGE_VERSION, **line}).encode() + b"\n")
