"""The training loop, and what it sets up before the first step."""
