"""The entry point of each process that `--nproc` starts."""

import ctypes
import os
import pickle
import signal
import sys
from pathlib import Path

from skylift.console import collect_garbage_rarely, quiet_libraries
from skylift.distributed import launch
from skylift.errors import SkyliftError, describe_error

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":  # the elastic agent's workers would outlive a launcher that is killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[launch.PARENT]):
        sys.exit(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # ranks must not compete for the terminal's input
    collect_garbage_rarely()
    quiet_libraries()
    status = 0
    try:
        pickle.loads(Path(os.environ[launch.FOLDER], launch.FUNCTION).read_bytes())()
    except (SkyliftError, OSError) as error:
        launch.report(error if isinstance(error, SkyliftError) else SkyliftError(describe_error(error)))
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a thread may still be waiting for a rank that is gone
