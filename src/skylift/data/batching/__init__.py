"""Samples to batches: the prefix tree and packing to a token budget."""
