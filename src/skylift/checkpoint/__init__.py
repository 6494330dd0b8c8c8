"""The run folder: its identity, checkpoints and metrics."""
