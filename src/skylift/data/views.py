"""Stored tokens as the samples of one method at one --max-length."""

import copy
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from skylift.data.order import permuted
from skylift.data.store import Store
from skylift.errors import SkyliftError
from skylift.types import Sample, Sequence, View


@dataclass(frozen=True)
class Windows:
    """Documents end to end, cut every `length` tokens. A document that does not fit goes on in the next window."""

    name: str
    tokens: np.ndarray
    ends: np.ndarray  # running totals of the documents' lengths, from 0
    length: int
    joined: bool  # whether the documents of a window attend to each other
    vocabulary: int
    span: range  # the tokens in use
    filled: bool  # whether the last window is filled up from the start of the span

    def __len__(self) -> int:
        return -(-len(self.span) // self.length)

    def __getitem__(self, index: int) -> Sample:
        part = self.span[index * self.length : (index + 1) * self.length]
        pieces = self._pieces(part)
        while self.filled and (missing := self.length - sum(map(len, pieces))):
            pieces += self._pieces(self.span[:missing])
        window = np.concatenate(pieces)
        if window.max() >= self.vocabulary or window.min() < 0:
            raise SkyliftError(
                f"{self.name} has token ids outside the model's vocabulary of {self.vocabulary}. "
                "Prepare it with this model's tokenizer."
            )
        return Sample(Sequence(piece, np.arange(len(piece)) > 0) for piece in ([window] if self.joined else pieces))

    def _pieces(self, part: range) -> list[np.ndarray]:
        inside = self.ends[np.searchsorted(self.ends, part.start, "right") : np.searchsorted(self.ends, part.stop)]
        return [self.tokens[start:end] for start, end in pairwise([part.start, *inside, part.stop])]

    def split(self, count: int) -> tuple["Windows", "Windows"]:
        """Hold out the last `count` windows' worth: scattered ones would share documents with the training text."""
        cut = len(self.span) - count * self.length
        cut = cut if cut > 0 else (len(self) - count) * self.length
        return replace(self, span=self.span[:cut]), replace(self, span=self.span[cut:], filled=False)


class Answers:
    """A store of chats. What is cut at `length` and left with nothing to supervise is not among the samples."""

    def __init__(self, store: Store, view: View, length: int, pad_id: int | None) -> None:
        self._store, self._view, self._length, self._pad_id = store, view, length, pad_id
        self._kind = store.facts["kind"]
        starts = store.sample_ends[:-1]
        lengths, usable = np.diff(store.sequence_ends), store.first_marked < length
        if self._kind == "pairs" and view == "supervised":
            self.lengths, usable = lengths[starts], usable[starts]
        else:
            self.lengths = np.maximum.reduceat(lengths, starts)
            usable = (np.logical_and if self._kind == "pairs" else np.logical_or).reduceat(usable, starts)
        if self._kind == "prompts" and view == "prompts":  # a prompt that is cut would ask something else
            usable = self.lengths < length
        self.cut, self.emptied, self.labelled_no = int((self.lengths > length).sum()), int((~usable).sum()), 0
        if self._kind == "labelled" and view == "supervised":
            wanted = np.fromiter((store.extra(index)["labels"][0] for index in range(len(store))), bool, len(store))
            self.labelled_no = int((usable & ~wanted).sum())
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
        store, sample = self._store, self._indices[index]
        extra = store.extra(sample)
        listed = extra.pop("media", None)
        members = range(store.sample_ends[sample], store.sample_ends[sample + 1])
        sequences = []
        for member in members[:1] if self._kind == "pairs" and self._view == "supervised" else members:
            if store.first_marked[member] >= self._length:
                continue
            start, end = store.sequence_ends[member : member + 2]
            scored_whole = self._view == "scored" and self._kind != "steps"
            end = min(end - (scored_whole and "closed" in extra), start + self._length)
            entries = listed[member - members.start] if listed else ()
            media = [store.medium(entry, store.tokens[start:]) for entry in entries]
            end = min([end, *(start + x.start for x in media if start + x.end > end)])  # never through a medium
            tokens, mask = store.tokens[start:end], store.mask[start:end]
            if scored_whole:  # where transformers' classifiers read the score: at the last token that is not padding
                mask = np.arange(len(tokens)) == np.flatnonzero(tokens != self._pad_id).max(initial=0)
            labels, kept = tuple(extra.get("labels", ())[: mask.sum()]), tuple(x for x in media if x.end <= len(tokens))
            sequences.append(Sequence(tokens, mask, labels, extra, kept))
        return Sample(sequences)

    def split(self, count: int) -> tuple["Answers", "Answers"]:
        """Hold out `count` scattered samples, the same ones whatever the run's seed."""
        held = np.zeros(len(self), dtype=bool)
        held[[permuted(index, len(self), "validation") for index in range(count)]] = True
        parts = copy.copy(self), copy.copy(self)
        parts[0]._indices, parts[1]._indices = self._indices[~held], self._indices[held]
        return parts
