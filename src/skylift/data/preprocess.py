"""Tokenising files into a store, on all cores and in constant memory, and the cache of such stores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from skylift.config import DataConfig
from skylift.console import say, warn
from skylift.data.cache import cache_folder
from skylift.data.encode import Encoded, Encoder
from skylift.data.origin import ROWS, Origin
from skylift.data.read_options import ReadOptions
from skylift.data.readers import file_format, read_rows
from skylift.data.readers.in_memory import InMemoryRows
from skylift.data.readers.row import Passage, Row
from skylift.data.row_counter import RowCounter
from skylift.data.store import DamagedStore, Store, StoreWriter
from skylift.errors import SkyliftError
from skylift.files import checksum, fingerprint, new_folder

CACHE_VERSION = 2  # raise this when a change gives the same rows other tokens, so that cached stores are made again
_CHUNK_SIZE = 1 << 17  # characters in one task for a worker
_SERIAL_CHUNKS = 4  # fewer chunks than this are done before workers would have started

_worker_encoder: Encoder


def tokenizer_fingerprints(tokenizer: Any) -> dict[str, str]:
    """Hashes of what a store must have in common with the model that trains on it."""
    return {"vocabulary": fingerprint(tokenizer.get_vocab()), "template": fingerprint(tokenizer.chat_template)}


def cached(source: list[Path] | InMemoryRows, settings: ReadOptions) -> Store:
    """The store for these files or rows, made now unless the cache has it."""
    if isinstance(source, InMemoryRows):
        contents, folders = [("rows", source.checksum())], [source.folder]
    else:
        contents, folders = [(file_format(x), checksum(x)) for x in source], [x.absolute().parent for x in source]
    tokenizer, options, processor = settings.tokenizer, settings.options, settings.processor
    key: dict[str, Any] = {
        "format": [1, CACHE_VERSION],
        "files": contents,
        "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template],
        "options": [options.columns, options.documents, options.encoding, options.on_error],
    }
    key |= {} if settings.prompt_tools is None else {"prompts with tools": settings.prompt_tools}
    if options.system is not None or options.last_turn_only or options.max_rows:
        key["options"] += [options.system, options.last_turn_only, options.max_rows]
    key |= {"keeps chats": True} if settings.keeps_chats else {}
    key |= {"raw rows": True} if settings.raw_rows else {}
    if processor:
        key["media"] = [processor.fingerprint, processor.options.limit, processor.options.urls, folders]
    store = cached_store(options, key, lambda folder: write_store(source, settings, folder))
    if store.manifest.get("imitates", settings.imitates) != settings.imitates:  # Most rows are the same to all methods.
        own_key = key | {"imitates": settings.imitates}
        store = cached_store(options, own_key, lambda folder: write_store(source, settings, folder))
    paths = [ROWS] if isinstance(source, InMemoryRows) else [str(file.absolute()) for file in source]
    store.manifest["origin"] = Origin(
        CACHE_VERSION,
        {path: content[-1] for path, content in zip(paths, contents, strict=True)},
        fingerprint([key["tokenizer"], key["options"]]),
        store.manifest.get("media_content"),
        store.media_files,
        store.folder.with_name(_first_release_key(key, options)),
    )
    return store


def _first_release_key(key: dict[str, Any], options: DataConfig) -> str:
    """The name that the first release gave the same store in the cache. It must not follow changes to the key."""
    then = {name: key[name] for name in ("files", "tokenizer", "prompts with tools", "media") if name in key}
    reading = [options.columns, options.documents, options.encoding, options.on_error]
    return fingerprint(then | {"format": [1, 1], "options": reading})


def cached_store(options: DataConfig, key: Any, write: Callable[[Path], Store]) -> Store:
    """The store that the cache has under `key`. If it has none, one process writes it while the others wait."""
    folder = cache_folder(options, "data") / fingerprint(key)
    with suppress(OSError, SkyliftError):  # Another process may be replacing it.
        if store := _open_if_current(folder, options):
            return store
    with FileLock(folder.with_suffix(".lock")):
        try:
            if store := _open_if_current(folder, options):
                return store
        except SkyliftError as error:  # The key has the format's version, so even a later one is damage here.
            reason = error.reason if isinstance(error, DamagedStore) else "its version is wrong"
            warn(f"the cached store {folder} is damaged ({reason}), and is made again.")
        return write(folder)


def _open_if_current(folder: Path, options: DataConfig) -> Store | None:
    if not folder.exists():
        return None
    store = Store(folder)
    store.verify(options)
    return None if store.files_have_changed() else store


def write_store(source: list[Path] | InMemoryRows, settings: ReadOptions, target: Path) -> Store:
    options, processor, counter = settings.options, settings.processor, RowCounter(settings.options)
    if isinstance(source, InMemoryRows):
        name, others, rows = str(source), 0, source.read()
    else:
        name, others = str(source[0]), len(source) - 1
        rows = chain.from_iterable(read_rows(file, options, settings.view == "prompts") for file in source)
    rows = _first_rows(rows, options.max_rows) if options.max_rows else rows
    say(f"Tokenising {name}" + (f" and {others} more files" if others else ""))
    with new_folder(target) as folder, StoreWriter(folder) as writer:
        for row in _encode_all(_chunks(counter.watch(rows)), Encoder.of(settings), options.workers):
            if counter.accept(row):
                writer.add(row)
        manifest = counter.summary(name) | tokenizer_fingerprints(settings.tokenizer)
        manifest |= {"imitates": settings.imitates} if counter.depends_on_view else {}
        writer.finish(manifest | ({"processor": processor.fingerprint} if processor else {}))
    return Store(target)


def _first_rows(rows: Iterator[Row], count: int) -> Iterator[Row]:
    """A long document comes in several passages, which count as one row."""
    for row in rows:
        yield row
        count -= not isinstance(row.value, Passage) or row.value.last
        if not count:
            return


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += row.size + 64
        if size >= _CHUNK_SIZE or row.problem:  # a bad row is reported before more of the file is read
            yield chunk
            chunk, size = [], 0
    yield chunk


def _encode_all(chunks: Iterator[list[Row]], encoder: Encoder, workers: int | None) -> Iterator[Encoded]:
    """Encode every row, and yield them in their order."""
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
    gc.freeze()  # otherwise each collection touches, and so copies, every object of the parent's
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # its thread pool does not survive a fork
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode_in_worker(chunk: list[Row]) -> list[Encoded]:
    return _worker_encoder.encode(chunk)
