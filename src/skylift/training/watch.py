"""What is observed of a step besides its metrics: its use of the machine and, on request, a profile and its modules."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from skylift.config.watch_rules import includes
from skylift.devices.measure import peak_flops
from skylift.files import step_name, write_text
from skylift.monitoring.profile import profiled
from skylift.monitoring.usage import MODULES_VERSION, Usage
from skylift.training.job import Job


class Watch(Usage):
    def __init__(self, job: Job) -> None:
        super().__init__(job.run)
        self._job = job
        self._seconds: dict[str, float] = {}
        flops, published = peak_flops(job.device, job.engine.dtype)
        self._peak = {"peak_flops": flops * job.world.size, "published": int(published)}

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[f"{name}_seconds"] = time.perf_counter() - began

    @contextmanager
    def observing(self, step: int) -> Iterator[None]:
        """Around all that the step waits for and does."""
        job, name = self._job, step_name(step)
        with ExitStack() as stack:
            if includes(job.config.profile, step):
                stack.enter_context(profiled(job.run.path / "profile" / name, job.device, job.world))
            recorder = stack.enter_context(job.engine.recording()) if includes(job.config.record, step) else None
            yield
            if recorder:
                record = {"version": MODULES_VERSION, **recorder.gathered()}
                if job.run.storage.is_writer:
                    (job.run.path / "modules").mkdir(exist_ok=True)
                    write_text(job.run.path / "modules" / f"{name}.json", json.dumps(record))

    def note(self, step: int, computed_tokens: float) -> None:
        used = {"peak_bytes": self._job.device.peak_bytes(), "flops": computed_tokens * self._job.flops_per_token}
        self.write({"step": step, **self._seconds, **used, **self._peak})
        self._seconds.clear()
