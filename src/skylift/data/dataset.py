"""Opening `--data` entries as datasets of samples, with counts of the rows that were read, truncated and skipped."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from skylift.config import DataConfig
from skylift.config.values import flag
from skylift.data import megatron, mindspeed_sets, preprocess, tally
from skylift.data.locate import Located, locate_all
from skylift.data.read_options import ReadOptions
from skylift.data.readers import READERS, file_format, plain
from skylift.data.readers.in_memory import InMemoryRows
from skylift.data.rows.columns import check_mapping
from skylift.data.store import Store
from skylift.data.views import PackedDocuments, RowDataset
from skylift.errors import SkyliftError
from skylift.files import checksum, fingerprint

# Counts that a manifest holds under a key of their own. Only older stores have the first and the last.
_WARNINGS = {
    "lost_reasoning": "the chat template leaves out the reasoning in {:,} rows: it is not trained.",
    "other_labels": "{:,} labels are not the token that stands there. They are not trained.",
    "blank_question": "{:,} rows answer a user turn that is empty. They are trained as they are.",
}


@dataclass(frozen=True)
class TokenizedData:
    """The samples of one store, or of one Megatron indexed dataset."""

    name: str
    manifest: dict[str, Any]  # the store's manifest, or the same keys for a Megatron dataset
    samples: PackedDocuments | RowDataset
    notes: tuple[str, ...] = ()  # warnings about the `--data` entry, which the cached manifest does not hold
    skips_rejected: bool = False  # the rows are pairs, and the method takes one answer

    @property
    def kind(self) -> str:
        return self.manifest["kind"]

    @property
    def lengths(self) -> np.ndarray:
        """[rows] the length of each row in tokens, before truncation."""
        return self.samples.lengths

    def summary(self) -> str:
        manifest, samples = self.manifest, self.samples
        counts = [f"{manifest['rows']:,} rows", f"{int(self.lengths.sum()):,} tokens"]
        if isinstance(samples, PackedDocuments):
            counts += [f"{len(samples):,} windows of {samples.settings.max_length:,}", "0 cut"]
        else:
            skipped = f" ({samples.num_unusable:,} of them skipped: no answer left)" if samples.num_unusable else ""
            counts += [f"{len(samples):,} samples", f"{samples.num_truncated:,} cut{skipped}"]
        counts += [f"{manifest['empty']:,} empty"]
        if isinstance(samples, RowDataset) and samples.num_labelled_no:
            counts += [f"{samples.num_labelled_no:,} labelled no and skipped"]
        counts += [f"{manifest['media']:,} distinct media"] if manifest.get("media") else []
        counts += [f"{manifest['duplicates']:,} duplicated"] if "duplicates" in manifest else []
        counts += [f"{manifest['bad']:,} bad and skipped"] if manifest.get("bad") else []
        return f"{self.name} ({manifest['schema']}): {', '.join(counts)}"

    def warnings(self) -> list[str]:
        notes = [text.format(self.manifest[key]) for key, text in _WARNINGS.items() if self.manifest.get(key)]
        for note, rows in self.manifest.get("notes", {}).items():
            notes.append(f"{tally.in_rows(rows)}, {note}")
        if self.skips_rejected:
            notes.append(f"{tally.in_rows(len(self.lengths))}, {tally.REJECTED_UNUSED}")
        if unused := self.manifest.get("unused"):
            notes.append(tally.unused_warning(unused))
        if isinstance(self.samples, RowDataset) and (share := self.samples.num_truncated / len(self.lengths)) > 0.1:
            fix = f"--max-length {int(self.lengths.max())} would keep them all."
            notes.append(f"{share:.0%} of the rows are cut, and lose their end-of-turn token. {fix}")
        skipped = [f"skipped {problem}" for problem in self.manifest.get("problems", ())]
        return skipped + [f"{self.name}: {note}" for note in (*self.notes, *notes)]


def open_entries(
    entries: Iterable[str | InMemoryRows], settings: ReadOptions, training: bool = True
) -> list[list[TokenizedData]]:
    """The parts of each entry. Only `training` data has its last window completed and its options checked."""
    check_mapping(settings.options.columns)
    entries = list(entries)
    located = list(zip(map(str, entries), locate_all(entries, settings.options, training), strict=True))
    sources = []
    for name, found in located:
        parts = [_from_store(str(x), _open_prepared(x, settings), settings, training) for x in found.stores]
        parts += [_from_megatron(prefix, settings, training) for prefix in found.megatron]
        for prefix in found.mindspeed:
            parts.append(_from_store(str(prefix), mindspeed_sets.cached(prefix, settings), settings, training))
        if source := found.rows or found.files:
            parts.append(_from_store(name, preprocess.cached(source, settings), settings, training))
        sources.append([replace(parts[0], notes=tuple(found.notes)), *parts[1:]])
    if training:
        manifests = [part.manifest for parts in sources for part in parts]
        _check_options_apply(settings.options, [found for _, found in located], manifests)
    return sources


def write_store(entries: tuple[str, ...], settings: ReadOptions, target: Path) -> TokenizedData:
    """Tokenise all of `entries` into one store."""
    check_mapping(settings.options.columns)
    if target.is_file() or any(target.glob("*")):
        raise SkyliftError(f"--output {target} already exists. Remove it, or choose another.")
    located = locate_all(entries, settings.options)
    for entry, found in zip(entries, located, strict=True):
        if found.is_prepared:
            raise SkyliftError(f"{entry} is already tokenised. Train on it as it is.")
    files = [file for found in located for file in found.files]
    store = preprocess.write_store(files, settings, target)
    try:
        _check_options_apply(settings.options, located, [store.manifest])
    except SkyliftError:
        shutil.rmtree(target)
        raise
    notes = tuple(note for found in located for note in found.notes)
    return replace(_from_store(", ".join(entries), store, settings, wrap=True), notes=notes)


def write_megatron(entries: tuple[str, ...], settings: ReadOptions, prefix: Path) -> TokenizedData:
    prefix = prefix.with_suffix("") if prefix.suffix in (".bin", ".idx") else prefix
    for path in megatron.paths(prefix):
        if path.exists():
            raise SkyliftError(f"{path} already exists. Remove it, or choose another --output.")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=prefix.parent, prefix=".skylift-") as scratch:
        part = write_store(entries, settings, Path(scratch, "store"))
        if isinstance(part.samples, PackedDocuments):
            megatron.write(prefix, part.samples.tokens, part.samples.ends, len(settings.tokenizer))
        else:
            mindspeed_sets.write(prefix, Store(Path(scratch, "store")))
    return part


def _check_options_apply(options: DataConfig, located: list[Located], manifests: list[dict[str, Any]]) -> None:
    files = [file for found in located for file in found.files]
    if options.documents != "file" and not any(READERS[file_format(file)] is plain.read for file in files):
        raise SkyliftError("--data.documents has no effect here: it applies to plain text files.")
    if options.cross_document_attention and all(each["kind"] != "documents" for each in manifests):
        raise SkyliftError("--data.cross-document-attention has no effect here: it applies to plain text.")
    if options.fix_sub_seq_length and all(each["kind"] != "documents" for each in manifests):
        raise SkyliftError("--data.fix-sub-seq-length has no effect here: it applies to plain text.")
    has_chats = any(each["kind"] not in ("documents", "captions") for each in manifests)
    for name in ("system", "last_turn_only", "max_rows"):
        if getattr(options, name) != getattr(DataConfig(), name):
            if any(found.is_prepared for found in located):
                raise SkyliftError(f"{flag(f'data.{name}')} has no effect on prepared data. Give it to `preprocess`.")
            if not (has_chats or name == "max_rows"):
                raise SkyliftError(f"{flag(f'data.{name}')} has no effect here: it applies to chats.")
    has_rows = any(found.rows for found in located)
    if has_rows and not files and options.encoding:
        raise SkyliftError("--data.encoding has no effect on rows in memory.")
    if not (files or has_rows) and (options.columns or options.encoding or options.on_error != "stop"):
        raise SkyliftError("--data.columns, --data.encoding and --data.on-error have no effect on prepared data.")
    if unseen := set.intersection(*(set(each.get("unseen_columns", ())) for each in manifests)):
        raise SkyliftError(f"--data.columns: no row has a column {min(unseen)!r}. Check its spelling.")


def _open_prepared(folder: Path, settings: ReadOptions) -> Store:
    store = Store(folder)
    store.verify(settings.options)
    ours = preprocess.tokenizer_fingerprints(settings.tokenizer)
    for name in ("vocabulary",) if store.manifest["kind"] == "documents" else ours:
        if store.manifest[name] != ours[name]:
            raise SkyliftError(
                f"{folder} was prepared with another {name} than this run has. "
                "Preprocess it again with the same --model and --data.chat-template."
            )
    if store.manifest.get("media") and store.manifest["processor"] != (
        settings.processor and settings.processor.fingerprint
    ):
        raise SkyliftError(f"{folder} was prepared with another processor. Give the same --model and --media options.")
    return store


def _from_store(name: str, store: Store, settings: ReadOptions, wrap: bool) -> TokenizedData:
    if store.manifest["kind"] == "documents":
        samples = PackedDocuments(name, store.tokens, store.sequence_ends, settings, range(len(store.tokens)), wrap)
        return TokenizedData(name, store.manifest, samples)
    if len(settings.tokenizer) > settings.vocabulary:  # otherwise there is no need to read every token
        settings.check_vocabulary(name, store.tokens, store.manifest.get("media_kinds", ()))
    skips_rejected = store.manifest["kind"] == "pairs" and settings.view == "supervised"
    return TokenizedData(name, store.manifest, RowDataset(store, settings), skips_rejected=skips_rejected)


def _from_megatron(prefix: Path, settings: ReadOptions, wrap: bool) -> TokenizedData:
    if prefix.name.endswith(("labels_document", "attention_mask_document")) and "_packed_" in prefix.name:
        raise SkyliftError(f"{prefix} is one column of a MindSpeed instruction set. Put its input_ids beside it.")
    tokens, ends = megatron.read(prefix)
    content = fingerprint([checksum(megatron.paths(prefix)[1]), tokens[:: max(1, len(tokens) // 1024)].tolist()])
    manifest = {"kind": "documents", "schema": "Megatron tokens", "rows": len(ends) - 1, "empty": 0}
    manifest["tokens_checksum"] = megatron.tokens_checksum(prefix, settings.options)
    samples = PackedDocuments(str(prefix), tokens, ends, settings, range(len(tokens)), wrap)
    return TokenizedData(str(prefix), manifest | {"content": content}, samples)
