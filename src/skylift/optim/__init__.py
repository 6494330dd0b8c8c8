"""The optimizers, the storage of their state, and the learning-rate schedules."""
