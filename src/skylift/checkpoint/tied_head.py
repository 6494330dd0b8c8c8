"""Checkpoints of runs that merged an adapter into a tied embedding and, unlike today's, left the head tied to it."""

from collections.abc import Collection

from skylift.console import warn


def stored_key(key: str, keys: Collection[str]) -> str:
    """The entry of a checkpoint with `keys` that holds `key`. For a head that it lacks, that is the embedding."""
    if key in keys or not key.endswith("model/lm_head.weight"):
        return key
    prefix, endings = key.removesuffix("lm_head.weight"), (".embed_tokens.weight", ".wte.weight")
    embedding = min((x for x in keys if x.startswith(prefix) and x.endswith(endings)), default=None)
    if embedding:
        warn(
            "this run trained its head tied to the embedding, which is wrong once an adapter is merged into that. "
            "The head goes on as a copy of it. For the adapter's true merge, start again in a new --output."
        )
    return embedding or key
