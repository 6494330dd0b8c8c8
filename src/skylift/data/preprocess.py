"""Tokenising files into a store, on all cores and in flat memory, and the cache of such stores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from skylift.config import DataConfig
from skylift.console import say
from skylift.data.columns import normal
from skylift.data.encode import Encoded, Encoder
from skylift.data.readers import container, read_rows
from skylift.data.readers.row import Row
from skylift.data.schemas import KIND_NAMES
from skylift.data.store import VERSION, DamagedStore, Store, StoreWriter
from skylift.errors import SkyliftError
from skylift.files import checksum, fingerprint, new_folder

RULES = 1  # raise this when the same rows come to give other tokens, so that cached stores are made again
_CHUNK_SIZE = 1 << 17  # characters in one task for a worker
_SERIAL_CHUNKS = 4  # less than this is done sooner than workers start
_PROBLEMS_KEPT = 5

_worker_encoder: Encoder


def tokenizer_facts(tokenizer: Any) -> dict[str, str]:
    """What a store must have in common with the model that trains on it."""
    return {"vocabulary": fingerprint(tokenizer.get_vocab()), "template": fingerprint(tokenizer.chat_template)}


def cached(files: list[Path], tokenizer: Any, options: DataConfig, tools: list[Any] | None = None) -> Store:
    """The store for these files, made now unless the cache has it."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(options.cache or os.environ.get("SKYLIFT_CACHE") or home / "skylift").expanduser()
    key = {
        "format": [VERSION, RULES],
        "files": [(container(file), checksum(file)) for file in files],
        "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template],
        "options": [options.columns, options.documents, options.encoding, options.on_error],
    }
    folder = cache / "data" / fingerprint(key if tools is None else key | {"prompts with tools": tools})
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SkyliftError(f"cannot make the cache {cache}: {error.strerror}. Set --data.cache.") from None
    with suppress(DamagedStore):
        return Store(folder)
    with FileLock(folder.with_suffix(".lock")):
        with suppress(DamagedStore):  # another process may have made it while we waited
            return Store(folder)
        return write_store(files, tokenizer, options, folder, tools)


def write_store(
    files: list[Path], tokenizer: Any, options: DataConfig, target: Path, tools: list[Any] | None = None
) -> Store:
    say(f"Tokenising {files[0]}" + (f" and {len(files) - 1} more files" if len(files) > 1 else ""))
    tally = _Tally(options)
    rows = tally.watch(chain.from_iterable(read_rows(file, options, tools is not None) for file in files))
    with new_folder(target) as folder, StoreWriter(folder) as writer:
        for row in _encoded(_chunks(rows), Encoder(tokenizer, options.columns, tools), options.workers):
            if tally.accept(row):
                writer.add(row)
        writer.finish(tally.facts(files[0]) | tokenizer_facts(tokenizer))
    return Store(target)


class _Tally:
    """Counts what became of each row, and stops at a bad one."""

    def __init__(self, options: DataConfig) -> None:
        self._options = options
        self._counts: Counter[str] = Counter()
        self._schemas: Counter[str] = Counter()
        self._kind = ""
        self._problems: list[str] = []
        self._stop_ids: set[int] = set()
        self._unseen = set(map(normal, options.columns.values()))
        self._reported = time.monotonic()

    def watch(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            if self._unseen and isinstance(row.value, dict):
                self._unseen.difference_update(map(normal, row.value))
            yield row

    def accept(self, row: Encoded) -> bool:
        self._counts["rows"] += not row.unfinished
        if time.monotonic() > self._reported + 30:
            self._reported = time.monotonic()
            say(f"  at {row.place}")
        if row.tokens:
            self._kind = self._kind or row.kind
            if row.kind != self._kind:
                row.problem = (
                    f"this row holds {KIND_NAMES[row.kind]}, and the rows before it hold {KIND_NAMES[self._kind]}. "
                    "Repair the row, or give each kind as a --data source of its own."
                )
        if row.problem:
            if self._options.on_error == "stop":
                raise SkyliftError(f"{row.place}: {row.problem} (--data.on-error skip goes on without such rows.)")
            self._counts["bad"] += 1
            self._problems += [f"{row.place}: {row.problem}"][: _PROBLEMS_KEPT - len(self._problems)]
            return False
        self._schemas[row.schema] += 1
        self._counts["empty"] += not row.tokens
        self._counts["lost_reasoning"] += row.lost_reasoning
        self._counts["blank_question"] += row.blank_question
        self._stop_ids |= row.stop_ids
        return bool(row.tokens)

    def facts(self, file: Path) -> dict[str, Any]:
        counts = self._counts
        if not self._kind:
            found = f"{counts['rows']} rows, {counts['empty']} empty, {counts['bad']} bad"
            raise SkyliftError(f"{file} has nothing to train on ({found}). {''.join(self._problems[:1])}".strip())
        return {
            "kind": self._kind,
            "schema": " and ".join(name for name, _ in self._schemas.most_common()),
            **{name: counts[name] for name in ("rows", "empty", "bad", "lost_reasoning", "blank_question")},
            "problems": self._problems,
            "stop_ids": sorted(self._stop_ids),
            "unseen_columns": sorted(self._unseen),
        }


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += row.size + 64
        if size >= _CHUNK_SIZE or row.problem:  # a refusal does not wait for more of the file
            yield chunk
            chunk, size = [], 0
    yield chunk


def _encoded(chunks: Iterator[list[Row]], encoder: Encoder, workers: int | None) -> Iterator[Encoded]:
    """Every row, in order."""
    for chunk in islice(chunks, _SERIAL_CHUNKS):
        yield from encoder.encode(chunk)
    # Workers are forked: a spawned one would import transformers again, and rerun a script that has no main guard.
    workers = (workers or len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1
    if workers == 1 or multiprocessing.current_process().daemon:
        yield from chain.from_iterable(map(encoder.encode, chunks))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder,))
    waiting: deque[Future[list[Encoded]]] = deque()
    try:
        for chunk in chunks:
            waiting.append(pool.submit(_encode_in_worker, chunk))
            while waiting and (len(waiting) > 3 * workers or (chunk[-1:] and chunk[-1].problem)):
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()
    except BrokenProcessPool:
        raise SkyliftError("a tokenising process died, probably for lack of memory. Lower --data.workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    gc.freeze()  # or each collection walks, and so copies, all that the parent had loaded
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode_in_worker(chunk: list[Row]) -> list[Encoded]:
    return _worker_encoder.encode(chunk)
