"""Forward, backward and the optimizer step."""
