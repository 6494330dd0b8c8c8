"""A training or decoding step on an H100 that is not there. docs/dry-run.md explains the method and its limits."""

from dry_run import native  # noqa: F401 - it has to be loaded before torch
