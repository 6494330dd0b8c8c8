"""Rows in any trainer's shape, parsed into records of chat turns, with every unused field named."""
