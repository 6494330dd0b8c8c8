"""Which options differ from their defaults."""

from collections.abc import Iterable

from skylift.config import Config
from skylift.config.values import flag, flatten
from skylift.errors import SkyliftError

DEFAULTS = flatten(Config())


def group(name: str) -> list[str]:
    return [key for key in DEFAULTS if key.startswith(f"{name}.")]


def refuse_changed(config: Config, keys: Iterable[str], reason: str) -> None:
    """Fail if any of `keys` differs from its default."""
    values = flatten(config)
    for key in keys:
        if values[key] != DEFAULTS[key]:
            raise SkyliftError(f"{flag(key)} has no effect here: it {reason}.")
