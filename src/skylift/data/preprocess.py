"""Tokenising files into a store, on all cores and in flat memory, and the cache of such stores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from skylift.config import DataConfig
from skylift.console import say
from skylift.data.encode import Encoded, Encoder
from skylift.data.readers import container, read_rows
from skylift.data.readers.in_memory import InMemoryRows
from skylift.data.readers.row import Row
from skylift.data.reading import ReadOptions
from skylift.data.store import DamagedStore, Store, StoreWriter
from skylift.data.tally import Tally
from skylift.errors import SkyliftError
from skylift.files import checksum, fingerprint, new_folder

RULES = 1  # raise this when the same rows come to give other tokens, so that cached stores are made again
_CHUNK_SIZE = 1 << 17  # characters in one task for a worker
_SERIAL_CHUNKS = 4  # less than this is done sooner than workers start

_worker_encoder: Encoder


def tokenizer_facts(tokenizer: Any) -> dict[str, str]:
    """What a store must have in common with the model that trains on it."""
    return {"vocabulary": fingerprint(tokenizer.get_vocab()), "template": fingerprint(tokenizer.chat_template)}


def cache_folder(options: DataConfig, name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(options.cache or os.environ.get("SKYLIFT_CACHE") or home / "skylift").expanduser()
    try:
        (cache / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SkyliftError(f"cannot make the cache {cache}: {error.strerror}. Set --data.cache.") from None
    return cache / name


def cached(source: list[Path] | InMemoryRows, reading: ReadOptions) -> Store:
    """The store for these files or rows, made now unless the cache has it."""
    if isinstance(source, InMemoryRows):
        contents, folders = [("rows", source.checksum())], [source.folder]
    else:
        contents, folders = [(container(x), checksum(x)) for x in source], [x.absolute().parent for x in source]
    tokenizer, options, processor = reading.tokenizer, reading.options, reading.processor
    key: dict[str, Any] = {
        "format": [1, RULES],
        "files": contents,
        "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template],
        "options": [options.columns, options.documents, options.encoding, options.on_error],
    }
    key |= {} if reading.prompt_tools is None else {"prompts with tools": reading.prompt_tools}
    if processor:
        key["media"] = [processor.fingerprint, processor.options.limit, processor.options.urls, folders]
    folder = cache_folder(options, "data") / fingerprint(key)
    if store := _current(folder):
        return store
    with FileLock(folder.with_suffix(".lock")):
        return _current(folder) or write_store(source, reading, folder)  # another process may have made it by now


def _current(folder: Path) -> Store | None:
    try:
        store = Store(folder)
    except DamagedStore:
        return None
    return None if store.files_have_changed() else store


def write_store(source: list[Path] | InMemoryRows, reading: ReadOptions, target: Path) -> Store:
    options, processor, tally = reading.options, reading.processor, Tally(reading.options)
    if isinstance(source, InMemoryRows):
        name, others, rows = str(source), 0, source.read()
    else:
        name, others = str(source[0]), len(source) - 1
        rows = chain.from_iterable(read_rows(file, options, reading.view == "prompts") for file in source)
    say(f"Tokenising {name}" + (f" and {others} more files" if others else ""))
    with new_folder(target) as folder, StoreWriter(folder) as writer:
        for row in _encoded(_chunks(tally.watch(rows)), Encoder.of(reading), options.workers):
            if tally.accept(row):
                writer.add(row)
        facts = tally.facts(name) | tokenizer_facts(reading.tokenizer)
        writer.finish(facts | ({"processor": processor.fingerprint} if processor else {}))
    return Store(target)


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
    if torch := sys.modules.get("torch"):  # whose threads do not survive a fork
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode_in_worker(chunk: list[Row]) -> list[Encoded]:
    return _worker_encoder.encode(chunk)
