"""The header of a table."""

from skylift.config import DataConfig
from skylift.data.columns import KNOWN, normalize_name


def wanted_columns(options: DataConfig) -> frozenset[str]:
    """The names that a schema may read: the standard ones, and those that --data.columns maps to them."""
    return frozenset(KNOWN) | set(map(normalize_name, options.columns.values()))
