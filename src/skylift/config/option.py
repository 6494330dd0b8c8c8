"""How an option is declared."""

from dataclasses import field
from typing import Any


def option(default: Any, help: str, *, free: bool = False, **bounds: float) -> Any:
    """Declare an option. A `free` one leaves the maths alone, so a run may resume with another value of it.

    Bounds are `least` and `most` (inclusive), `above` and `below` (exclusive).
    """
    metadata = {"help": help, "free": free, "bounds": bounds}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)
