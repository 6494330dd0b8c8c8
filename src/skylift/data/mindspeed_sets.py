"""MindSpeed's instruction and pairwise sets: an indexed dataset for each column, named PREFIX_packed_COLUMN_document.

A row's labels are its tokens, unshifted, with -100 where they are not supervised. The attention mask of a row that
--neat-pack made numbers its chats from 1, and is 0 on padding.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from skylift.data import megatron, preprocess
from skylift.data.encode import Encoded
from skylift.data.entry_names import is_mindspeed_set
from skylift.data.read_options import ReadOptions
from skylift.data.rows.schemas import KIND_NAMES
from skylift.data.store import Store, StoreWriter
from skylift.errors import SkyliftError
from skylift.files import checksum, new_folder

_CACHE_VERSION = 1  # raise this when the same set comes to give other samples
_IGNORED = -100
_COLUMNS = {
    "chats": ("input_ids", "labels", "attention_mask"),
    "pairs": ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels"),
}
_SCHEMAS = {"chats": "MindSpeed instructions", "pairs": "MindSpeed pairs"}
_FOR_RL = "It may hold prompts for RL: use the file that it was made from."


def _column(prefix: Path, name: str) -> Path:
    return Path(f"{prefix}_packed_{name}_document")


def cached(prefix: Path, settings: ReadOptions) -> Store:
    """The set as a store, made now unless the cache has it."""
    kind = "pairs" if any(x.exists() for x in megatron.paths(_column(prefix, _COLUMNS["pairs"][0]))) else "chats"
    if kind == "chats" and not any(x.exists() for x in megatron.paths(_column(prefix, "labels"))):
        raise SkyliftError(f"{_column(prefix, 'labels')}.idx does not exist. {_FOR_RL}")
    prefixes = [_column(prefix, name) for name in _COLUMNS[kind]]
    columns = [megatron.read(column, by_sequence=True) for column in prefixes]
    for index, (column, (_, ends)) in enumerate(zip(prefixes, columns, strict=True)):
        first = index - index % 2 if kind == "pairs" else 0
        if len(ends) != len(columns[0][1]) or not np.array_equal(ends, columns[first][1]):
            advice = _FOR_RL if kind == "chats" and len(ends) == len(columns[0][1]) else "Prepare the set again."
            raise SkyliftError(f"the rows of {column}.idx do not match those of the set's other columns. {advice}")
    special = {number for number, token in settings.tokenizer.added_tokens_decoder.items() if token.special}
    sums = [checksum(path) for column in prefixes for path in megatron.paths(column)]
    key = ["packed", _CACHE_VERSION, sums, sorted(special), settings.vocabulary]
    write = partial(_write_store, prefix, kind, columns, special, settings.vocabulary)
    return preprocess.cached_store(settings.options, key, write)


def _write_store(
    prefix: Path, kind: str, columns: list[tuple[np.ndarray, np.ndarray]], special: set[int], limit: int, target: Path
) -> Store:
    counts: Counter[str] = Counter(rows=len(columns[0][1]) - 1)
    stop_ids: set[int] = set()
    with new_folder(target) as folder, StoreWriter(folder) as writer:
        for number in range(counts["rows"]):
            cells = [values[ends[number] : ends[number + 1]] for values, ends in columns]
            row = Encoded("")
            for tokens, labels in _unpack_chats(*cells) if kind == "chats" else (cells[:2], cells[2:]):
                wanted = (labels != _IGNORED) & (np.arange(len(tokens)) > 0)
                mask = wanted & (labels == tokens)
                counts["other_labels"] += int((wanted & ~mask).sum())
                if not mask.any():
                    continue
                end = np.flatnonzero(mask)[-1] + 1 if kind == "chats" else len(mask)  # what follows is padding
                if tokens[:end].max() >= limit or tokens[:end].min() < 0:
                    raise SkyliftError(
                        f"{prefix}, row {number + 1}: it has token ids outside the model's vocabulary of {limit}. "
                        "Prepare it with this model's tokenizer."
                    )
                stop_ids |= special.intersection(tokens[mask][-3:].tolist())
                row.tokens.append(tokens[:end])
                row.masks.append(mask[:end])
            if len(row.tokens) >= (2 if kind == "pairs" else 1):
                writer.add(row)
            else:
                counts["empty"] += 1
        if counts["empty"] == counts["rows"]:
            raise SkyliftError(f"{prefix} has nothing to train on: none of its {counts['rows']} rows has labels.")
        writer.finish({"kind": kind, "schema": _SCHEMAS[kind], "empty": 0, **counts, "stop_ids": sorted(stop_ids)})
    return Store(target)


def _unpack_chats(tokens: np.ndarray, labels: np.ndarray, numbers: np.ndarray) -> list[list[np.ndarray]]:
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(tokens)]
    return [[tokens[start:end], labels[start:end]] for start, end in pairwise(edges)]


def write(prefix: Path, store: Store) -> None:
    """A store of chats or pairs as the set that MindSpeed's --data-path PREFIX opens. Each sequence is a row."""
    kind = store.manifest["kind"]
    if kind not in _COLUMNS or store.manifest.get("media"):
        held = "media" if store.manifest.get("media") else KIND_NAMES[kind]
        raise SkyliftError(f"Megatron's format has no place for {held}. Leave out --format megatron.")
    files = [file for name in _COLUMNS[kind] for file in megatron.paths(_column(prefix, name))]
    if is_mindspeed_set(prefix) or any(map(Path.exists, files)):
        raise SkyliftError(f"{prefix}_packed_* already exists. Remove it, or choose another --output.")
    every = np.stack([store.sequence_ends[:-1], store.sequence_ends[1:]], axis=1)

    def rows(name: str, spans: np.ndarray) -> Iterator[np.ndarray]:
        for start, end in spans:
            tokens = store.tokens[start:end]
            if name.endswith("labels"):
                yield np.where(store.mask[start:end], tokens, _IGNORED)
            else:
                yield tokens if name.endswith("input_ids") else np.ones_like(tokens)

    for name in _COLUMNS[kind]:
        spans = every[name.startswith("rejected") :: 2] if kind == "pairs" else every
        ends = np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])
        megatron.write_blocks(_column(prefix, name), rows(name, spans), ends, megatron.INT32)
