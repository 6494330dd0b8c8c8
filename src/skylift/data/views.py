"""Stored tokens as samples: documents are packed into windows, and other rows are truncated at --max-length."""

import copy
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from skylift.data.encode import Encoded
from skylift.data.order import permuted
from skylift.data.read_options import ReadOptions
from skylift.data.store import Store
from skylift.errors import SkyliftError
from skylift.types import Sample, Sequence


def as_document(tokens: np.ndarray) -> Sequence:
    """Every token is supervised but the first, which nothing predicts."""
    return Sequence(tokens, np.arange(len(tokens)) > 0)


@dataclass(frozen=True)
class PackedDocuments:
    """Sequence packing for pretraining: documents lie end to end, and each sample is a window of `max_length` tokens.

    A document that does not fit in one window goes on in the next.
    """

    name: str
    tokens: np.ndarray  # [tokens]
    ends: np.ndarray  # [documents + 1] cumulative lengths, from 0
    settings: ReadOptions
    span: range  # the part of `tokens` that is in use
    wrap: bool  # whether the last window is completed with tokens from the start of the span

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends)

    def __len__(self) -> int:
        return -(-len(self.span) // self.settings.max_length)

    def __getitem__(self, index: int) -> Sample:
        length, vocabulary = self.settings.max_length, self.settings.vocabulary
        documents = self._documents(self.span[index * length : (index + 1) * length])
        while self.wrap and (missing := length - sum(map(len, documents))):
            documents += self._documents(self.span[:missing])
        window = np.concatenate(documents)
        if window.max() >= vocabulary or window.min() < 0:
            raise SkyliftError(
                f"{self.name} has token ids outside the model's vocabulary of {vocabulary}. "
                "Prepare it with this model's tokenizer."
            )
        if size := self.settings.options.fix_sub_seq_length:
            documents = np.split(window, range(size, len(window), size))
        return Sample(map(as_document, [window] if self.settings.options.cross_document_attention else documents))

    def _documents(self, part: range) -> list[np.ndarray]:
        inside = self.ends[np.searchsorted(self.ends, part.start, "right") : np.searchsorted(self.ends, part.stop)]
        return [self.tokens[start:end] for start, end in pairwise([part.start, *inside, part.stop])]

    def split(self, count: int) -> tuple["PackedDocuments", "PackedDocuments"]:
        """Hold out the last `count` windows. Scattered ones would share documents with the training text."""
        cut = len(self.span) - count * self.settings.max_length
        cut = cut if cut > 0 else (len(self) - count) * self.settings.max_length
        return replace(self, span=self.span[:cut]), replace(self, span=self.span[cut:], wrap=False)


def measure_rows(
    kind: str, lengths: np.ndarray, first_supervised: np.ndarray, starts: np.ndarray, settings: ReadOptions
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the length of its longest sequence, and whether it is still usable after truncation.

    `lengths` and `first_supervised` are [sequences]. `starts` is [rows], the index of each row's first sequence.
    """
    usable = first_supervised < settings.max_length
    if kind == "pairs" and settings.view == "supervised":
        return lengths[starts], usable[starts]
    longest = np.maximum.reduceat(lengths, starts)
    if kind == "prompts" and settings.view == "prompts":  # a truncated prompt would ask something else
        return longest, longest < settings.max_length
    return longest, (np.logical_and if kind == "pairs" else np.logical_or).reduceat(usable, starts)


def build_sample(row: Encoded, settings: ReadOptions) -> Sample:
    """The sequences of a usable row that `settings.view` keeps, each truncated at `settings.max_length`."""
    scores_last_token = settings.view == "scored" and row.kind != "steps"
    sequences = []
    for index in range(1 if row.kind == "pairs" and settings.view == "supervised" else len(row.tokens)):
        tokens, mask, media = row.tokens[index], row.masks[index], row.media[index] if row.media else []
        if mask.argmax() >= settings.max_length:
            continue
        end = min(len(tokens) - (scores_last_token and "closed" in row.extra), settings.max_length)
        end = min([end, *(item.start for item in media if item.end > end)])  # a media item is never cut in two
        tokens, mask = tokens[:end], mask[:end]
        if scores_last_token:  # transformers' classifiers read the score at the last token that is not padding
            mask = np.arange(end) == np.flatnonzero(tokens != settings.pad_id).max(initial=0)
        labels = tuple(row.extra.get("labels", ())[: mask.sum()])
        kept = tuple(x for x in media if x.end <= end)
        sequences.append(Sequence(tokens, mask, labels, row.extra, kept, place=row.place))
    return Sample(sequences)


class RowDataset:
    """One sample for each stored chat, pair or prompt, but for those that truncation leaves nothing to supervise."""

    def __init__(self, store: Store, settings: ReadOptions) -> None:
        self._store, self._settings = store, settings
        kind, lengths = store.manifest["kind"], np.diff(store.sequence_ends)
        self.lengths, usable = measure_rows(kind, lengths, store.first_supervised, store.sample_ends[:-1], settings)
        self.num_truncated, self.num_unusable = int((self.lengths > settings.max_length).sum()), int((~usable).sum())
        self.num_labelled_no = 0
        if kind == "labelled" and settings.view == "supervised":
            wanted = np.fromiter((store.extra(index)["labels"][0] for index in range(len(store))), bool, len(store))
            self.num_labelled_no = int((usable & ~wanted).sum())
            usable &= wanted
        self._indices = np.flatnonzero(usable)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def first_media(self) -> np.ndarray | None:
        return None if self._store.first_media is None else self._store.first_media[self._indices]

    def extra(self, index: int) -> dict[str, object]:
        return self._store.extra(self._indices[index])

    def __getitem__(self, index: int) -> Sample:
        return build_sample(self._store.row(self._indices[index]), self._settings)

    def split(self, count: int) -> tuple["RowDataset", "RowDataset"]:
        """Hold out `count` scattered samples, the same ones whatever the run's seed."""
        held_out = np.zeros(len(self), dtype=bool)
        held_out[[permuted(index, len(self), "validation") for index in range(count)]] = True
        training, validation = copy.copy(self), copy.copy(self)
        training._indices, validation._indices = self._indices[~held_out], self._indices[held_out]
        return training, validation
