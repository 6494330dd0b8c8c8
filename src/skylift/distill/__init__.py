"""A teacher for distillation: a model on the same ranks, a cache of its top-k, or a server."""
