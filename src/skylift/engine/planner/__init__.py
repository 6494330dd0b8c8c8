"""Estimates of memory and time for every layout of a model, from its config alone."""
