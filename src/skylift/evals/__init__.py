"""Evaluation on benchmarks: reading their files, building their prompts, and grading the model's answers."""
