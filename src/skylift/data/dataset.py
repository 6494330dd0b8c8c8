"""Opening `--data` entries as samples, with the counts that tell what became of their rows."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from skylift.config import DataConfig
from skylift.data import megatron, packed, preprocess
from skylift.data.columns import check_mapping
from skylift.data.locate import Located, locate
from skylift.data.readers import READERS, container, plain
from skylift.data.readers.in_memory import InMemoryRows
from skylift.data.reading import ReadOptions
from skylift.data.store import Store
from skylift.data.views import PackedDocuments, RowDataset
from skylift.errors import SkyliftError
from skylift.files import checksum, fingerprint


@dataclass(frozen=True)
class TokenizedData:
    """One store, or one Megatron set."""

    name: str
    facts: dict[str, Any]  # as in a store's manifest
    samples: PackedDocuments | RowDataset

    @property
    def kind(self) -> str:
        return self.facts["kind"]

    @property
    def lengths(self) -> np.ndarray:
        """Of each row, before any cut."""
        return self.samples.lengths

    def summary(self) -> str:
        facts, samples = self.facts, self.samples
        counts = [f"{facts['rows']:,} rows", f"{int(self.lengths.sum()):,} tokens"]
        if isinstance(samples, PackedDocuments):
            counts += [
                f"{len(samples):,} windows of {samples.reading.max_length:,}",
                "0 cut",
                f"{facts['empty']:,} empty",
            ]
        else:
            emptied = f" ({samples.num_unusable:,} of them skipped: no answer left)" if samples.num_unusable else ""
            counts += [
                f"{len(samples):,} samples",
                f"{samples.num_truncated:,} cut{emptied}",
                f"{facts['empty']:,} empty",
            ]
            counts += [f"{samples.num_labelled_no:,} labelled no and skipped"] if samples.num_labelled_no else []
        counts += [f"{facts['media']:,} distinct media"] if facts.get("media") else []
        counts += [f"{facts['duplicates']:,} duplicated"] if "duplicates" in facts else []
        counts += [f"{facts['bad']:,} bad and skipped"] if facts.get("bad") else []
        return f"{self.name} ({facts['schema']}): {', '.join(counts)}"

    def warnings(self) -> list[str]:
        notes = [f"skipped {problem}" for problem in self.facts.get("problems", ())]
        if lost := self.facts.get("lost_reasoning"):
            notes.append(
                f"{self.name}: the chat template leaves out the reasoning in {lost:,} rows: it is not trained."
            )
        if other := self.facts.get("other_labels"):
            notes.append(f"{self.name}: {other:,} labels are not the token that stands there. They are not trained.")
        if blank := self.facts.get("blank_question"):
            notes.append(f"{self.name}: {blank:,} rows answer a user turn that is empty. They are trained as they are.")
        if isinstance(self.samples, RowDataset) and self.samples.num_truncated > len(self.lengths) / 10:
            notes.append(
                f"{self.name}: {self.samples.num_truncated / len(self.lengths):.0%} of the rows are cut, and lose "
                f"their end-of-turn token. --max-length {int(self.lengths.max())} would keep them all."
            )
        return notes


def open_entries(
    entries: Iterable[str | InMemoryRows], reading: ReadOptions, training: bool = True
) -> list[list[TokenizedData]]:
    """The parts of each entry. Only `training` data has its last window completed and its options checked."""
    check_mapping(reading.options.columns)
    located = [(str(x), Located(rows=x) if isinstance(x, InMemoryRows) else locate(x)) for x in entries]
    sources = []
    for name, found in located:
        parts = [_from_store(str(folder), _prepared(folder, reading), reading, training) for folder in found.stores]
        parts += [_from_megatron(prefix, reading, training) for prefix in found.megatron]
        parts += [_from_store(str(x), packed.cached(x, reading), reading, training) for x in found.packed]
        if source := found.rows or found.files:
            parts.append(_from_store(name, preprocess.cached(source, reading), reading, training))
        sources.append(parts)
    if training:
        _check_effect(reading.options, [x for _, x in located], [part.facts for parts in sources for part in parts])
    return sources


def write_store(entries: tuple[str, ...], reading: ReadOptions, target: Path) -> TokenizedData:
    """Tokenise all of `entries` into one store."""
    check_mapping(reading.options.columns)
    if target.is_file() or any(target.glob("*")):
        raise SkyliftError(f"--output {target} already exists. Remove it, or choose another.")
    located = [locate(entry) for entry in entries]
    for entry, found in zip(entries, located, strict=True):
        if found.is_prepared:
            raise SkyliftError(f"{entry} is already tokenised. Train on it as it is.")
    files = [file for found in located for file in found.files]
    store = preprocess.write_store(files, reading, target)
    try:
        _check_effect(reading.options, located, [store.manifest])
    except SkyliftError:
        shutil.rmtree(target)
        raise
    return _from_store(", ".join(entries), store, reading, wrap=True)


def write_megatron(entries: tuple[str, ...], reading: ReadOptions, prefix: Path) -> TokenizedData:
    prefix = prefix.with_suffix("") if prefix.suffix in (".bin", ".idx") else prefix
    for path in megatron.paths(prefix):
        if path.exists():
            raise SkyliftError(f"{path} already exists. Remove it, or choose another --output.")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=prefix.parent, prefix=".skylift-") as scratch:
        part = write_store(entries, reading, Path(scratch, "store"))
        if isinstance(part.samples, PackedDocuments):
            megatron.write(prefix, part.samples.tokens, part.samples.ends, len(reading.tokenizer))
        else:
            packed.write(prefix, Store(Path(scratch, "store")))
    return part


def _check_effect(options: DataConfig, located: list[Located], facts: list[dict[str, Any]]) -> None:
    files = [file for found in located for file in found.files]
    if options.documents != "file" and not any(READERS[container(file)] is plain.read for file in files):
        raise SkyliftError("--data.documents has no effect here: it applies to plain text files.")
    if options.cross_document_attention and all(each["kind"] != "documents" for each in facts):
        raise SkyliftError("--data.cross-document-attention has no effect here: it applies to plain text.")
    has_rows = any(found.rows for found in located)
    if has_rows and not files and options.encoding:
        raise SkyliftError("--data.encoding has no effect on rows in memory.")
    if not (files or has_rows) and (options.columns or options.encoding or options.on_error != "stop"):
        raise SkyliftError("--data.columns, --data.encoding and --data.on-error have no effect on prepared data.")
    if unseen := set.intersection(*(set(each.get("unseen_columns", ())) for each in facts)):
        raise SkyliftError(f"--data.columns: no row has a column {min(unseen)!r}. Check its spelling.")


def _prepared(folder: Path, reading: ReadOptions) -> Store:
    store = Store(folder)
    ours = preprocess.tokenizer_facts(reading.tokenizer)
    for name in ("vocabulary",) if store.manifest["kind"] == "documents" else ours:
        if store.manifest[name] != ours[name]:
            raise SkyliftError(
                f"{folder} was prepared with another {name} than this run has. "
                "Preprocess it again with the same --model and --data.chat-template."
            )
    if store.manifest.get("media") and store.manifest["processor"] != (
        reading.processor and reading.processor.fingerprint
    ):
        raise SkyliftError(f"{folder} was prepared with another processor. Give the same --model and --media options.")
    return store


def _from_store(name: str, store: Store, reading: ReadOptions, wrap: bool) -> TokenizedData:
    if store.manifest["kind"] == "documents":
        samples = PackedDocuments(name, store.tokens, store.sequence_ends, reading, range(len(store.tokens)), wrap)
        return TokenizedData(name, store.manifest, samples)
    if len(reading.tokenizer) > reading.vocabulary:  # otherwise there is no need to read every token
        reading.check_vocabulary(name, store.tokens, store.manifest.get("media_kinds", ()))
    return TokenizedData(name, store.manifest, RowDataset(store, reading))


def _from_megatron(prefix: Path, reading: ReadOptions, wrap: bool) -> TokenizedData:
    if prefix.name.endswith(("labels_document", "attention_mask_document")) and "_packed_" in prefix.name:
        raise SkyliftError(f"{prefix} is one column of a MindSpeed instruction set. Put its input_ids beside it.")
    tokens, ends = megatron.read(prefix)
    content = fingerprint([checksum(megatron.paths(prefix)[1]), tokens[:: max(1, len(tokens) // 1024)].tolist()])
    facts = {"kind": "documents", "schema": "Megatron tokens", "rows": len(ends) - 1, "empty": 0, "content": content}
    return TokenizedData(
        str(prefix), facts, PackedDocuments(str(prefix), tokens, ends, reading, range(len(tokens)), wrap)
    )
