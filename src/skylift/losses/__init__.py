"""Losses: functions of per-token outputs that know nothing of the layout."""
