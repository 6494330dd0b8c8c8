"""The training loop, and what it sets up before the first step."""

from pathlib import Path

from skylift.config import Config
from skylift.errors import SkyliftError, first_line


def start(config: Config) -> Path:
    """Train in this process."""
    try:
        import torch  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:  # torch_npu loads with it, and needs CANN's libraries
        raise SkyliftError(f"torch cannot be imported: {first_line(error)} `skylift doctor` can tell why.") from None
    from skylift.training.loop import run

    return run(config)
