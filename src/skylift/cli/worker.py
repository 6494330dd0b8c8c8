"""One of the processes that `--nproc` starts."""

import os
import sys

from skylift.distributed import launch
from skylift.errors import SkyliftError, describe_error


def main() -> None:
    function = launch.adopt()
    status = 0
    try:
        function()
    except (SkyliftError, OSError) as error:
        launch.report(error if isinstance(error, SkyliftError) else SkyliftError(describe_error(error)))
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a thread may still be waiting for a rank that is gone


if __name__ == "__main__":
    main()
