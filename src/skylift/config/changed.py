"""Which options differ from their defaults."""

from collections.abc import Iterable

from skylift.config import Config
from skylift.config.values import flag, flatten
from skylift.console import warn
from skylift.errors import SkyliftError

DEFAULTS = flatten(Config())


def group(name: str) -> list[str]:
    return [key for key in DEFAULTS if key.startswith(f"{name}.")]


def _changed(config: Config, names: Iterable[str]) -> list[str]:
    """Those of these options, and of the options in these groups, that differ from their defaults."""
    values = flatten(config)
    return [key for name in names for key in group(name) or [name] if values[key] != DEFAULTS[key]]


def refuse_changed(config: Config, names: Iterable[str], reason: str) -> None:
    if keys := _changed(config, names):
        raise SkyliftError(f"{flag(keys[0])} has no effect here: it {reason}.")


def warn_changed(config: Config, names: Iterable[str], reason: str) -> None:
    if flags := list(map(flag, _changed(config, names))):
        subject = f"{flags[0]} has" if len(flags) == 1 else f"{', '.join(flags[:-1])} and {flags[-1]} have"
        warn(f"{subject} no effect here: {'it' if len(flags) == 1 else 'each'} {reason}.")
