"""What each step took of the machine (usage.jsonl) and, on request, its profile and its modules' statistics.

These are kept apart from the metrics, which do not depend on the machine.
"""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from skylift.checkpoint.run_folder import RunFolder
from skylift.config.rules import listed_steps
from skylift.devices.measure import peak_flops
from skylift.files import step_name, write_text
from skylift.monitoring.profile import profiled
from skylift.monitoring.versions import MODULES_VERSION, USAGE_VERSION


class StepMonitor(ExitStack):
    def __init__(self, folder: RunFolder, engine: Any, profile: tuple[str, ...], record: tuple[str, ...]) -> None:
        """After a resume a step may have two lines in usage.jsonl, of which the later counts."""
        super().__init__()
        self._folder, self._engine, self._file = folder, engine, None
        self._profile, self._record = listed_steps(profile), listed_steps(record)
        self._seconds: dict[str, float] = {}
        flops, published = peak_flops(engine.device, engine.dtype)
        self._peak = {"peak_flops": flops * engine.mesh.world.size, "published": int(published)}
        if folder.storage.is_writer:
            path = folder.path / "usage.jsonl"
            self._file = self.enter_context(path.open("ab", buffering=0))
            self._file.truncate(path.read_bytes().rfind(b"\n") + 1)  # a line that a crash cut short

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[f"{name}_seconds"] = time.perf_counter() - began

    @contextmanager
    def observing(self, step: int) -> Iterator[None]:
        """Around all that the step waits for and does."""
        engine, path, name = self._engine, self._folder.path, step_name(step)
        with ExitStack() as stack:
            if any(step in span for span in self._profile):
                stack.enter_context(profiled(path / "profile" / name, engine.device, engine.mesh.world))
            recorder = stack.enter_context(engine.recording()) if any(step in x for x in self._record) else None
            yield
            record = recorder and {"version": MODULES_VERSION, **recorder.all_reduce()}
            if record and self._file:
                (path / "modules").mkdir(exist_ok=True)
                write_text(path / "modules" / f"{name}.json", json.dumps(record))

    def write(self, step: int, flops: float) -> None:
        used = {"step": step, **self._seconds, "peak_bytes": self._engine.device.peak_bytes(), "flops": flops}
        self._seconds.clear()
        if self._file:
            self._file.write(json.dumps({"version": USAGE_VERSION, **used, **self._peak}).encode() + b"\n")
