"""Samples to micro-batches: sequence packing, prefix sharing, and the split of a step for gradient accumulation."""
