"""Encoding one row at a time into a sample, with no store on disk. This is what `Trainer.encode` calls."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from skylift.console import warn
from skylift.data import tally
from skylift.data.encode import Encoded, Encoder
from skylift.data.read_options import ReadOptions
from skylift.data.readers.in_memory import as_row
from skylift.data.readers.row import Row
from skylift.data.rows import columns, shapes
from skylift.data.views import as_document, build_sample, measure_rows
from skylift.errors import SkyliftError
from skylift.types import Sample

_PROMPT_COLUMNS = {*shapes.QUESTIONS, *shapes.ADDITIONS, *shapes.SYSTEMS, *shapes.TOOLS, *columns.MEDIA}
_PROMPT_COLUMNS |= {"history", "chat_template_kwargs"}


class RowEncoder:
    """Gives the sample that a data file with the same row would give under `settings`."""

    def __init__(self, settings: ReadOptions) -> None:
        columns.check_mapping(settings.options.columns)
        self._settings, self._encoder = settings, Encoder.of(settings)
        self._stop_ids: set[int] = set()
        self._has_warned = False
        self._reported: set[str] = set()

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that ended an answer or a document so far. For prompts, those with which the template ends one."""
        has_turns = self._settings.view == "prompts" and self._settings.tokenizer.chat_template
        return sorted(self._stop_ids | (self._encoder.turn_ends if has_turns else set()))

    @cached_property
    def _prompt_encoder(self) -> Encoder:
        return Encoder.of(replace(self._settings, view="prompts"))

    def encode(self, row: Any, folder: Path | None = None) -> Sample:
        """A bare string is a text document or, in the prompts view, what the user asks.

        Relative paths start at `folder`, or else at the working directory.
        """
        if isinstance(row, str):
            row = {"prompt" if self._settings.view == "prompts" else "text": row}
        encoded = self._tokenize(as_row(row, "the row", folder or Path.cwd()))
        if encoded.problem:
            raise SkyliftError(f"cannot encode the row: {encoded.problem}")
        if not encoded.tokens:
            raise SkyliftError("the row has nothing to supervise: its answer or its text is empty. Leave it out.")
        kinds = {item.kind for items in encoded.media for item in items}
        self._settings.check_vocabulary("the row", np.concatenate(encoded.tokens), kinds)
        if encoded.kind == "documents":
            length, sample = (
                len(encoded.tokens[0]),
                Sample([as_document(encoded.tokens[0][: self._settings.max_length])]),
            )
            self._stop_ids.add(self._settings.tokenizer.eos_token_id)
        else:
            length = self._usable_length(encoded)
            encoded.extra = json.loads(json.dumps(encoded.extra, default=str))  # as it comes back from a store
            sample = build_sample(encoded, self._settings)
            self._stop_ids |= encoded.stop_ids
        if length > self._settings.max_length and not self._has_warned:
            self._has_warned = True
            warn(
                f"a row of {length:,} tokens is cut at max_length {self._settings.max_length:,}, and loses its end. "
                "Raise max_length to keep such rows whole. Further cuts are not reported."
            )
        self._report(encoded)
        return sample

    def _report(self, row: Encoded) -> None:
        """Rows come one at a time, so there is no count to give. Each warning is for the first row that earns it."""
        notes = {f"{name!r} is unused, and not shown to the model. {tally.unused_fix([name])}" for name in row.unused}
        if row.kind == "pairs" and self._settings.view == "supervised":
            notes.add(tally.REJECTED_UNUSED)
        for note in sorted((notes | row.notes) - self._reported)[: tally.MAX_NAMES - len(self._reported)]:
            self._reported.add(note)
            warn(f"in a row, {note} Further such rows are not reported.")

    def _tokenize(self, row: Row) -> Encoded:
        (encoded,) = self._encoder.encode([row])
        if encoded.tokens or self._settings.view == "prompts" or not isinstance(row.value, dict):
            return encoded
        if encoded.kind == "chats" or _PROMPT_COLUMNS.issuperset(map(columns.normalize_name, row.value)):
            (prompt,) = self._prompt_encoder.encode([row])
            if prompt.tokens and prompt.extra["truth"] is None:  # the row has no answer, rather than an empty one
                prompt.unused |= encoded.unused
                return prompt
        return encoded

    def _usable_length(self, row: Encoded) -> int:
        """The row's length before truncation. Fails where a dataset would count the row and skip it."""
        lengths, first_supervised = np.array([(len(mask), mask.argmax()) for mask in row.masks]).T
        (length,), (usable,) = measure_rows(row.kind, lengths, first_supervised, np.array([0]), self._settings)
        limit = self._settings.max_length
        if row.kind == "prompts" and (not usable or length > limit):
            raise SkyliftError(
                f"the prompt has {length:,} tokens, which leave no room in max_length {limit}. Raise it."
            )
        if not usable:
            raise SkyliftError(
                f"the row has {length:,} tokens, and no answer lies within max_length {limit}. Raise it."
            )
        if row.kind == "labelled" and self._settings.view == "supervised" and not row.extra["labels"][0]:
            raise SkyliftError("the row's answer is labelled no, so there is nothing to imitate. Leave it out.")
        return int(length)
