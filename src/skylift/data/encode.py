"""Rows to token ids and loss masks. This is the work that preprocessing spreads over all cores."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from skylift.data.media.data_uris import with_data_uris
from skylift.data.media.expand import Expander
from skylift.data.media.markers import as_parts
from skylift.data.media.processor import Processor
from skylift.data.read_options import ReadOptions
from skylift.data.readers.plain import cut_point
from skylift.data.readers.row import Passage, Row
from skylift.data.rows import columns, preformatted, shapes, transcripts
from skylift.data.rows.messages import without_media
from skylift.data.rows.record import Record
from skylift.data.rows.schemas import as_prompt, parse
from skylift.data.rows.values import as_text
from skylift.data.spans import Span, SpanTokenizer
from skylift.data.templates.chat import Chat, Rendering
from skylift.data.templates.template import Template, opening_tokens, verbatim_template
from skylift.errors import RowError, SkyliftError
from skylift.types import MediaItem, Sequence

# Some tokenizers treat the start of a text specially, so a passage from mid-document is tokenised after this word.
_DUMMY_WORD = "a"


@dataclass
class Encoded:
    """One tokenised row. If it has neither a `problem` nor `tokens`, it was empty."""

    place: str
    problem: str | None = None
    schema: str = ""
    kind: str = ""
    tokens: list[np.ndarray] = field(default_factory=list)  # [length] for each sequence
    masks: list[np.ndarray] = field(default_factory=list)  # likewise, but empty for documents
    media: list[list[MediaItem]] = field(default_factory=list)  # for each sequence, if the row has any
    extra: dict[str, Any] = field(default_factory=dict)  # becomes the sequences' metadata
    unfinished: bool = False  # the next row continues this document
    stop_ids: set[int] = field(default_factory=set)
    # Warnings about this row, as sentences that fit any row. Each is shown once, with the number of rows that have it.
    notes: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)  # the row's filled fields that do not reach the model
    doubtful_label: str = ""  # see `Record`
    depends_on_view: bool = False  # likewise

    @classmethod
    def of(cls, place: str, record: Record) -> "Encoded":
        """The row before it is tokenised."""
        encoded = cls(place, schema=record.schema, kind=record.kind, notes=record.notes, unused=record.unused)
        encoded.doubtful_label, encoded.depends_on_view = record.doubtful_label, record.depends_on_view
        return encoded


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        names: dict[str, str],
        tools: list[Any] | None = None,
        processor: Processor | None = None,
        imitates: bool = False,
        raw_rows: bool = False,
        system: str | None = None,
        last_turn_only: bool = False,
        keeps_chats: bool = False,
    ) -> None:
        """`names` is --data.columns. Unless `tools` is None, every row is read as a prompt to generate from."""
        self._tools, self._expander = tools, processor and Expander(processor)
        self._tokenizer, self._columns, self._imitates = tokenizer, names, imitates
        self._raw_rows, self._keeps_chats = raw_rows, keeps_chats
        self._system, self._last_turn_only = system, last_turn_only
        self._spans = SpanTokenizer(tokenizer)
        self._prefix_ids = opening_tokens(tokenizer)
        self._special_ids = set(tokenizer.get_added_vocab().values())
        sanitises = getattr(tokenizer, "sanitize_control_tokens", False)
        self._control_tokens = [x.content for x in tokenizer.added_tokens_decoder.values() if sanitises and x.special]
        self._word_length = len(self._spans.ids(_DUMMY_WORD))

    @classmethod
    def of(cls, settings: ReadOptions) -> "Encoder":
        return cls(
            settings.tokenizer,
            settings.options.columns,
            settings.prompt_tools,
            settings.processor,
            settings.imitates,
            settings.raw_rows,
            settings.options.system,
            settings.options.last_turn_only,
            settings.keeps_chats,
        )

    @cached_property
    def _template(self) -> Template:
        if not self._tokenizer.chat_template:
            raise SkyliftError(
                "the data has chats, but this model has no chat template. Supply one with --data.chat-template: "
                "a Jinja file, an instruct model's name, or `none` to join prompt and answer as they are."
            )
        return Template(self._tokenizer)

    @cached_property
    def _verbatim(self) -> Template:
        return Template(self._tokenizer, verbatim_template(self._tokenizer))

    def encode(self, rows: list[Row]) -> list[Encoded]:
        encoded = [self._encode_row(row) for row in rows]
        for result, row in zip(encoded, rows, strict=True):
            result.notes.update(row.notes)
        return encoded

    def _encode_row(self, row: Row) -> Encoded:
        if row.problem:
            return Encoded(row.place, row.problem)
        try:
            if self._raw_rows:
                return self._keep_row(row)
            if self._expander:
                row = transcripts.as_chat(row, self._columns, self._expander.processor.family, self._tools is not None)
            if isinstance(row.value, Passage):
                record = Record("plain text", "documents", passage=row.value)
            elif self._tools is not None:
                return self._encode_prompt(row)
            else:
                record = parse(row.value, self._columns, self._imitates)
            encoded = Encoded.of(row.place, record)
            if record.passage:
                self._encode_document(record.passage, encoded)
            else:
                self._encode_record(record, encoded, row.folder)
        except RowError as error:
            return Encoded(row.place, str(error))
        encoded.notes.update(row.notes)
        return encoded

    @cached_property
    def turn_ends(self) -> set[int]:
        """The tokens with which the template ends the assistant's turn."""
        encoded = Encoded("")
        self._encode_chat(parse({"prompt": "Hello", "completion": "Hello"}), encoded)
        return encoded.stop_ids

    def _keep_row(self, row: Row) -> Encoded:
        """The row becomes metadata. A few tokens from its hash stand for it wherever rows are told apart."""
        if not isinstance(row.value, dict):
            raise RowError("an agent or an environment takes rows with named fields. Use JSON lines or a table.")
        value = with_data_uris(row.value)
        digest = hashlib.sha256(json.dumps(value, default=str).encode()).digest()[:8]
        tokens = np.frombuffer(digest, np.uint8).astype(np.int32) % len(self._tokenizer)
        encoded = Encoded(row.place, schema="rows as they are", kind="prompts", extra={"row": value, "truth": None})
        encoded.tokens, encoded.masks = [tokens], [np.zeros(len(tokens), bool)]
        encoded.stop_ids = set(self.turn_ends) if self._tokenizer.chat_template else set()
        return encoded

    def _encode_prompt(self, row: Row) -> Encoded:
        fields = columns.renamed(row.value, self._columns)
        record = as_prompt(row.value, self._columns)
        record.tools = self._tools or record.tools
        encoded = Encoded.of(row.place, record)
        encoded.stop_ids = set(self.turn_ends)
        self._encode_record(record, encoded, row.folder)
        chats = {"messages", "conversations", record.column} & shapes.CHATS.keys()
        as_chat = any(isinstance(fields.get(name), list) for name in ("prompt", *chats))
        left_out = {"prompt", "completion"}
        if encoded.media:  # the store holds their bytes once, so they stay out of each row's metadata
            left_out |= {*chats, *columns.MEDIA}
            left_out |= {own for name, own in self._columns.items() if name in left_out}
        others = {name: value for name, value in {**fields, **row.value}.items() if name not in left_out}
        prompt = [x | {"media": [(kind, None) for kind, _ in x["media"]]} if "media" in x else x for x in record.prompt]
        encoded.extra |= {"prompt": prompt, "as_chat": as_chat, "columns": others}
        return encoded

    def _encode_record(self, record: Record, encoded: Encoded, folder: Path) -> None:
        if record.kind != "captions":
            self._apply_options(record, encoded)
        refs = [each for turn in chain(record.prompt, *record.answers) for each in turn.get("media", ())]
        if not refs:
            return self._encode_chat(record, encoded)
        if not self._expander:
            raise RowError(f"the row has {refs[0][0]}, and Skylift trains this model on text only. Use another.")
        media = self._expander.media(refs, folder)
        if record.kind == "captions":
            self._encode_caption(record.prompt[0], encoded, self._expander.processor)
        else:
            self._encode_chat(record, encoded)
        for index, pair in enumerate(zip(encoded.tokens, encoded.masks, strict=True)):
            encoded.tokens[index], encoded.masks[index], placed = self._expander.expanded(*pair, media)
            encoded.media.append(placed)
        if encoded.media and len(encoded.media[-1]) < len(media):
            raise RowError(
                f"the row's last {media[-1].kind} does not reach the model: no answer follows it, or the chat template "
                "drops it. Remove it, or supply another template with --data.chat-template."
            )

    def _apply_options(self, record: Record, encoded: Encoded) -> None:
        first = next(chain(record.prompt, *record.answers), None)
        if self._system is not None and first and first["role"] not in ("system", "developer"):
            if record.verbatim:
                encoded.notes.add("the text takes no chat template, so --data.system is not added to it.")
            else:
                record.prompt = [{"role": "system", "content": self._system}, *record.prompt]
        for answer in record.answers if self._last_turn_only else ():
            for index in [n for n, turn in enumerate(answer) if turn["role"] == "assistant"][:-1]:
                answer[index] = answer[index] | {"weight": 0}

    def _encode_caption(self, turn: dict[str, Any], encoded: Encoded, processor: Processor) -> None:
        """A document with media, which is never split. The tokens that frame a media item are not supervised."""
        parts, text, spans = as_parts(turn["content"], turn["media"]), "", []
        for part in [*parts, {"type": "text", "text": self._tokenizer.eos_token or ""}]:
            own = part["text"] if part["type"] == "text" else processor.placeholder_text(part["type"])
            spans += [(len(text), len(text + own))] if part.get("text") else []
            text += own
        opening = "".join(self._tokenizer.convert_ids_to_tokens(self._prefix_ids))
        opening = "" if text.startswith(opening) else opening
        spans = [(start + len(opening), end + len(opening)) for start, end in spans]
        self._add_sequence(opening + text, spans, encoded)
        encoded.stop_ids &= {self._tokenizer.eos_token_id}

    def _encode_document(self, passage: Passage, encoded: Encoded) -> None:
        text = passage.text
        if passage.first and passage.last and not text.strip():
            return
        if self._tokenizer.eos_token_id is None:
            raise SkyliftError("the tokenizer has no eos_token to end documents. Set one in tokenizer_config.json.")
        ids, start = list(self._prefix_ids) if passage.first else [], 0
        while start < len(text):
            end = cut_point(text, start)
            if (start or not passage.first) and not text[start].isalnum():
                ids += self._spans.ids(_DUMMY_WORD + text[start:end])[self._word_length :]
            else:
                ids += self._spans.ids(text[start:end])
            start = end
        if passage.first and ids[: 2 * len(self._prefix_ids)] == 2 * self._prefix_ids:
            del ids[: len(self._prefix_ids)]  # text that came out of a chat template has its begin-of-text token
        if passage.last and ids[-1:] != [self._tokenizer.eos_token_id]:
            ids.append(self._tokenizer.eos_token_id)
        encoded.tokens, encoded.unfinished = [np.array(ids, dtype=np.int32)], not passage.last

    def _encode_chat(self, record: Record, encoded: Encoded) -> None:
        template = self._verbatim if record.verbatim else self._template
        preformatted.unwrap_results(record, template)
        texts: list[Rendering] = []
        if record.kind == "prompts":
            texts = [Chat(template, record.prompt, record.tools, record.template_kwargs).prompt()]
            encoded.extra["truth"] = record.ground_truth
        chats = []
        for answer in record.answers:
            chat = Chat(template, record.prompt + answer, record.tools, record.template_kwargs)
            if not (own := chat.training_texts(len(record.prompt))):
                return
            if len(own) > 1 and record.kind != "chats":
                raise RowError("the answer has several turns, and the template rewrites the earlier ones. Keep one.")
            texts += own
            chats.append(chat)
        turns = record.prompt + next(iter(record.answers), [])
        if any(turn["role"] == "user" and not turn["content"].strip() for turn in turns):
            encoded.notes.add("a user turn is empty. The row is trained as it is.")
        self._refuse_control_tokens(record)
        if record.labels:
            encoded.extra["labels"] = record.labels
        if not template.ends_turns and record.kind not in ("chats", "prompts"):
            encoded.extra["closed"] = True  # we appended the last token, so a reward model scores the one before it
        encoded.notes |= preformatted.doubled_markers(turns, texts[0].text, self._tokenizer)
        for rendering in texts:
            preformatted.drop_doubled_bos(rendering, turns, self._tokenizer.bos_token)
            spans = _step_ends(rendering, record.steps) if record.steps else rendering.spans
            self._add_sequence(rendering.text, spans, encoded)
            encoded.notes |= rendering.notes
        if self._keeps_chats:
            _keep_chat(record, chats, encoded)
        if record.cut_off and turns[-1]["role"] == "assistant" and turns[-1].get("weight", 1):
            self._leave_unended(encoded)

    def _leave_unended(self, encoded: Encoded) -> None:
        """Do not teach the model to stop where the limit on new tokens stopped it."""
        encoded.notes.add("the answer was cut off when it was generated, so its end-of-turn token is not trained.")
        tokens, mask = encoded.tokens[-1], encoded.masks[-1]
        for index in np.flatnonzero(mask)[:0:-1]:
            if tokens[index] not in self._special_ids:
                break
            mask[index] = False

    def _refuse_control_tokens(self, record: Record) -> None:
        """At inference a sanitising tokenizer reads a quoted control token as plain text. Here it would get its id."""
        for turn in chain(record.prompt, *record.answers):
            for token in self._control_tokens:
                if token in turn["content"]:
                    raise RowError(f"a {turn['role']} turn quotes the control token {token}. Remove it.")

    def _add_sequence(self, text: str, spans: list[Span], encoded: Encoded) -> None:
        ids, token_spans, straddles = self._spans.locate(as_text(text, "text"), spans)
        if straddles and encoded.kind not in ("steps", "captions"):
            encoded.notes.add(
                "one token holds both the end of the generation prompt and the start of the answer, so the prompt ends "
                "in another token than at inference. Blank space before an answer, or an empty thought, does that."
            )
        mask = np.zeros(len(ids), dtype=bool)
        for start, end in token_spans:
            mask[max(start, 1) : end] = True
            if (last := int(ids[end - 1])) in self._special_ids:
                encoded.stop_ids.add(last)
        if encoded.kind == "steps" and mask.sum() != len(spans):
            raise RowError("two of the row's steps end in one token. Join them.")
        encoded.tokens.append(ids)
        encoded.masks.append(mask)


def context_key(tokens: np.ndarray) -> str:
    return hashlib.blake2b(tokens.astype("<i4").tobytes(), digest_size=8).hexdigest()


def _keep_chat(record: Record, chats: list[Chat], encoded: Encoded) -> None:
    """Store the messages and, by the `context_key` of the tokens before each answer, how many of them precede it."""
    if chats:
        messages, counts = chats[0].messages, chats[0].trained_turns(len(record.prompt))
        sequences = map(Sequence, encoded.tokens, encoded.masks)
        contexts = [x.tokens[: span.start] for x in sequences for span in x.answer_spans()]
    else:
        messages, counts, contexts = record.prompt, [len(record.prompt)], encoded.tokens
    encoded.extra["chat"] = {
        "messages": without_media(messages),
        "tools": record.tools,
        "variables": record.template_kwargs,
        "answers": dict(zip(map(context_key, contexts), counts, strict=False)),  # of a pair, only the chosen one's
    }


def _step_ends(rendering: Rendering, steps: list[str]) -> list[Span]:
    spans, at = [], rendering.spans[0][0]
    for step in map(str.strip, steps):
        if (found := rendering.text.find(step, at)) < 0:
            raise RowError("the chat template changes the text of a step. Supply another with --data.chat-template.")
        at = found + len(step)
        spans.append((at - 1, at))
    return spans
