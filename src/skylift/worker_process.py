"""A worker process that answers remote calls in JSON lines, and that is killed if a call times out."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from skylift.errors import SkyliftError, first_line


class WorkerFailed(SkyliftError):
    pass


class WorkerProcess:
    def __init__(self, module: str) -> None:
        """Start `python -m module`, which must call `serve`."""
        command, pipe = [sys.executable, "-m", module], subprocess.PIPE
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, name: str, *arguments: Any, seconds: float | None = None) -> Any:
        try:
            self._process.stdin.write(json.dumps([name, arguments]).encode() + b"\n")
            self._process.stdin.flush()
            if not select.select([self._process.stdout], [], [], seconds)[0]:
                self.close()
                raise WorkerFailed(f"no answer within {seconds:g} seconds")
            error, result = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            self.close()
            raise WorkerFailed(f"its process ended with status {self._process.returncode}") from None
        if error:
            raise WorkerFailed(error)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def serve(handler: Any) -> None:
    """Answer each call with `handler`'s method of that name, on the main thread, for as long as the parent lives."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # The parent needs this one for its last step.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    calls, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the user's code prints must not mix with the replies.
    for line in calls:
        name, arguments = json.loads(line)
        try:
            reply = json.dumps([None, getattr(handler, name)(*arguments)], default=str)
        except Exception as error:  # The user's code may raise anything.
            text = str(error) if isinstance(error, SkyliftError) else f"{type(error).__name__}: {first_line(error)}"
            reply = json.dumps([text, None])
        print(reply, file=replies, flush=True)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
