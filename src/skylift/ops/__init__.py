"""Attention, the head and experts: a plain reference, and a fast form per device."""
