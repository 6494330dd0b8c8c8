"""The format versions of a run's logs. They stand apart so that reading the logs imports no torch."""

USAGE_VERSION = 1  # of usage.jsonl
MODULES_VERSION = 1  # of the files in modules/
