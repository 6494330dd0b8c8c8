"""Opening `--data` entries as samples, with the counts that tell what became of their rows."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from skylift.config import DataConfig
from skylift.data import megatron, packed, preprocess
from skylift.data.columns import check_mapping
from skylift.data.locate import locate
from skylift.data.readers import READERS, container, plain
from skylift.data.reading import ReadOptions
from skylift.data.store import Store
from skylift.data.views import Answers, Windows
from skylift.errors import SkyliftError
from skylift.files import checksum, fingerprint


@dataclass(frozen=True)
class TokenizedData:
    """One store, or one Megatron set."""

    name: str
    facts: dict[str, Any]  # as in a store's manifest
    samples: Windows | Answers

    @property
    def kind(self) -> str:
        return self.facts["kind"]

    @property
    def lengths(self) -> np.ndarray:
        """Of each row, before any cut."""
        return np.diff(self.samples.ends) if isinstance(self.samples, Windows) else self.samples.lengths

    def summary(self) -> str:
        facts, samples = self.facts, self.samples
        counts = [f"{facts['rows']:,} rows", f"{int(self.lengths.sum()):,} tokens"]
        if isinstance(samples, Windows):
            counts += [f"{len(samples):,} windows of {samples.length:,}", "0 cut", f"{facts['empty']:,} empty"]
        else:
            emptied = f" ({samples.emptied:,} of them skipped: no answer left)" if samples.emptied else ""
            counts += [f"{len(samples):,} samples", f"{samples.cut:,} cut{emptied}", f"{facts['empty']:,} empty"]
            counts += [f"{samples.labelled_no:,} labelled no and skipped"] if samples.labelled_no else []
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
        if isinstance(self.samples, Answers) and self.samples.cut > len(self.lengths) / 10:
            notes.append(
                f"{self.name}: {self.samples.cut / len(self.lengths):.0%} of the rows are cut, and lose their "
                f"end-of-turn token. --max-length {int(self.lengths.max())} would keep them all."
            )
        return notes


def open_entries(entries: tuple[str, ...], reading: ReadOptions, training: bool = True) -> list[list[TokenizedData]]:
    """The parts of each entry. Only `training` data has its last window filled, and its options checked for effect."""
    options = reading.options
    check_mapping(options.columns)
    located = [locate(entry) for entry in entries]
    sources = []
    for entry, found in zip(entries, located, strict=True):
        parts = [_from_store(str(folder), _prepared(folder, reading), reading, training) for folder in found.stores]
        parts += [_from_megatron(prefix, reading, training) for prefix in found.megatron]
        parts += [_from_store(str(x), packed.cached(x, reading), reading, training) for x in found.packed]
        if found.files:
            parts.append(_from_store(entry, preprocess.cached(found.files, reading), reading, training))
        sources.append(parts)
    if training:
        _check_effect(
            options, [file for found in located for file in found.files], [p.facts for ps in sources for p in ps]
        )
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
        _check_effect(reading.options, files, [store.facts])
    except SkyliftError:
        shutil.rmtree(target)
        raise
    return _from_store(", ".join(entries), store, reading, filled=True)


def write_megatron(entries: tuple[str, ...], reading: ReadOptions, prefix: Path) -> TokenizedData:
    prefix = prefix.with_suffix("") if prefix.suffix in (".bin", ".idx") else prefix
    for path in megatron.paths(prefix):
        if path.exists():
            raise SkyliftError(f"{path} already exists. Remove it, or choose another --output.")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=prefix.parent, prefix=".skylift-") as scratch:
        part = write_store(entries, reading, Path(scratch, "store"))
        if isinstance(part.samples, Windows):
            megatron.write(prefix, part.samples.tokens, part.samples.ends, len(reading.tokenizer))
        else:
            packed.write(prefix, Store(Path(scratch, "store")))
    return part


def _check_effect(options: DataConfig, files: list[Path], facts: list[dict[str, Any]]) -> None:
    if options.documents != "file" and not any(READERS[container(file)] is plain.read for file in files):
        raise SkyliftError("--data.documents has no effect here: it applies to plain text files.")
    if options.cross_document_attention and all(each["kind"] != "documents" for each in facts):
        raise SkyliftError("--data.cross-document-attention has no effect here: it applies to plain text.")
    if not files and (options.columns or options.encoding or options.on_error != "stop"):
        raise SkyliftError("--data.columns, --data.encoding and --data.on-error have no effect on prepared data.")
    if unseen := set.intersection(*(set(each.get("unseen_columns", ())) for each in facts)):
        raise SkyliftError(f"--data.columns: no row has a column {min(unseen)!r}. Check its spelling.")


def _prepared(folder: Path, reading: ReadOptions) -> Store:
    store = Store(folder)
    ours = preprocess.tokenizer_facts(reading.tokenizer)
    for name in ("vocabulary",) if store.facts["kind"] == "documents" else ours:
        if store.facts[name] != ours[name]:
            raise SkyliftError(
                f"{folder} was prepared with another {name} than this run has. "
                "Preprocess it again with the same --model and --data.chat-template."
            )
    if store.facts.get("media") and store.facts["processor"] != (reading.processor and reading.processor.fingerprint):
        raise SkyliftError(f"{folder} was prepared with another processor. Give the same --model and --media options.")
    return store


def _windows(name: str, tokens: np.ndarray, ends: np.ndarray, reading: ReadOptions, filled: bool) -> Windows:
    joined = reading.options.cross_document_attention
    return Windows(name, tokens, ends, reading.max_length, joined, reading.vocabulary, range(len(tokens)), filled)


def _from_store(name: str, store: Store, reading: ReadOptions, filled: bool) -> TokenizedData:
    if store.facts["kind"] == "documents":
        return TokenizedData(name, store.facts, _windows(name, store.tokens, store.sequence_ends, reading, filled))
    beyond: Any = (
        store.tokens[store.tokens >= reading.vocabulary] if len(reading.tokenizer) > reading.vocabulary else []
    )
    if store.facts.get("media") and reading.processor:  # a placeholder needs no embedding
        beyond = np.setdiff1d(beyond, list(map(reading.processor.placeholder, store.facts["media_kinds"])))
    if len(beyond):
        raise SkyliftError(
            f"{name} uses tokens beyond the {reading.vocabulary} that the model has embeddings for. "
            "Use the model's own tokenizer, or resize its embeddings first."
        )
    return TokenizedData(name, store.facts, Answers(store, reading.view, reading.max_length, reading.pad_id))


def _from_megatron(prefix: Path, reading: ReadOptions, filled: bool) -> TokenizedData:
    if prefix.name.endswith(("labels_document", "attention_mask_document")) and "_packed_" in prefix.name:
        raise SkyliftError(f"{prefix} is one column of a MindSpeed instruction set. Put its input_ids beside it.")
    tokens, ends = megatron.read(prefix)
    content = fingerprint([checksum(megatron.paths(prefix)[1]), tokens[:: max(1, len(tokens) // 1024)].tolist()])
    facts = {"kind": "documents", "schema": "Megatron tokens", "rows": len(ends) - 1, "empty": 0, "content": content}
    return TokenizedData(str(prefix), facts, _windows(str(prefix), tokens, ends, reading, filled))
