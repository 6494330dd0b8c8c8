"""Running code that a model wrote, each program in a process of its own. The limits stop accidents, not attacks."""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_FINISHED = 73  # The exit status of a program that ran to its end, so that an early exit(0) does not pass.
_RUNNER = f"""
import os, resource, sys
for kind, limit in (("AS", 4 << 30), ("FSIZE", 16 << 20), ("CORE", 0), ("CPU", int(sys.argv.pop()))):
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (limit, limit))
    except (OSError, ValueError):
        pass
exec(compile(open("program.py", encoding="utf-8").read(), "program.py", "exec"), dict(__name__="program"))
os._exit({_FINISHED})
"""


def run_programs(programs: list[str], seconds: float) -> list[str | None]:
    """Return for each program why it failed, or None if it passed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = ThreadPoolExecutor(min(8, cores or 1))
    try:
        return list(threads.map(lambda program: _run(program, seconds), programs))
    finally:
        threads.shutdown(cancel_futures=True)


def _run(program: str, seconds: float) -> str | None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as errors:
        Path(folder, "program.py").write_text(program, encoding="utf-8")
        variables = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        process = subprocess.Popen(
            [sys.executable, "-I", "-c", _RUNNER, str(int(seconds) + 2)],  # The CPU limit ends it if we are killed.
            cwd=folder,
            env=variables | {"HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"no result within {seconds:g} seconds"
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status == _FINISHED:
            return None
        errors.seek(0)
        last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return last[:300] or f"it ended early, with status {status}"
