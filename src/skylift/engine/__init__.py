"""What is behind the trainers: loading a model, running micro-batches forward and backward, and the update."""
