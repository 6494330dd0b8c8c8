"""Attention, the LM head, experts and other ops. Each has a plain torch reference and fast kernels for some devices."""
