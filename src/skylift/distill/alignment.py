"""Putting a student's answers into a teacher's tokens, and finding where both tokenizers cut the text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from skylift.data.encode import Encoder, context_key
from skylift.data.templates.template import Template, opening_tokens
from skylift.errors import RowError, SkyliftError
from skylift.types import Sequence


@dataclass(frozen=True)
class AlignedAnswer:
    teacher: Sequence  # the answer in the teacher's own chat template
    # [pieces + 1] the bounds of the pieces that both have, counted in each one's supervised tokens of this answer
    student_bounds: np.ndarray
    teacher_bounds: np.ndarray
    student_length: int

    def inputs(self, teacher_logprobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`starts_piece` and `teacher_logprobs` of `losses.aligned_distillation`, for the student's tokens."""
        starts, values = np.ones(self.student_length), np.full(self.student_length, np.nan)
        if len(bounds := self.student_bounds) > 1:
            starts[bounds[0] : bounds[-1]], starts[bounds[:-1]] = 0, 1
            values[bounds[:-1]] = np.diff(np.cumsum([0, *teacher_logprobs], dtype=np.float64)[self.teacher_bounds])
        return starts, values


class Aligner:
    def __init__(self, student: Any, teacher: Any, student_stops: list[int], teacher_limit: int | None) -> None:
        """The first two are tokenizers. `student_stops` end a turn or a document."""
        self._student, self._teacher, self._stops, self._limit = student, teacher, set(student_stops), teacher_limit
        self._template = Template(teacher) if teacher.chat_template else None
        ends = Encoder(teacher, {}).turn_ends if self._template else set()
        self._turn_end = teacher.eos_token_id if teacher.eos_token_id in ends or not ends else min(ends)

    def align(self, sequence: Sequence) -> list[AlignedAnswer]:
        if sequence.media:
            raise SkyliftError("a teacher with another tokenizer is for text, and the data has media.")
        return [self._answer(sequence, span) for span in sequence.answer_spans()]

    def _answer(self, sequence: Sequence, span: range) -> AlignedAnswer:
        tokens, chat = sequence.tokens.tolist(), (sequence.metadata or {}).get("chat")
        is_ended = tokens[span.stop - 1] in self._stops
        text, student_ends = self._decoded(
            tokens[max(0, span.start - 4) : span.start], tokens[span.start : span.stop - is_ended]
        )
        if chat:
            context, opening = self._chat_context(chat, sequence, span.start), []
        elif sequence.metadata is None:  # a document
            context = self._student.decode(tokens[: span.start], skip_special_tokens=True)
            opening = opening_tokens(self._teacher) or [self._teacher.eos_token_id] * (not context)
        else:
            raise SkyliftError("a teacher with another tokenizer needs the chats as text. Give the files, not a store.")
        encoding = self._teacher(context + text, add_special_tokens=False, return_offsets_mapping=True)
        ids = [*opening, *encoding.input_ids]
        ends = [-len(context)] * len(opening) + [end - len(context) for _, end in encoding.offset_mapping]
        if is_ended:  # Each one's own end token stands for one more character.
            ids.append(self._turn_end if chat else self._teacher.eos_token_id)
            ends.append(len(text) + 1)
            student_ends[len(text) + 1] = len(span)
        ids, first = ids[: self._limit], max(1, sum(end <= 0 for end in ends))
        # Where a character takes several tokens, they all end at the same place, and the last of them counts.
        teacher_ends = {end: count for count, end in enumerate(ends[first - 1 :]) if first + count <= len(ids)}
        pairs = [(count, teacher_ends[end]) for end, count in student_ends.items() if end in teacher_ends]
        own, theirs = np.array(pairs, np.int64).reshape(-1, 2).T
        return AlignedAnswer(Sequence(np.array(ids, np.int32), np.arange(len(ids)) >= first), own, theirs, len(span))

    def _decoded(self, before: list[int], tokens: list[int]) -> tuple[str, dict[int, int]]:
        """The text, and for each place in it at which a token ends, how many tokens come before that."""
        stream, backend = DecodeStream(skip_special_tokens=False), self._student.backend_tokenizer
        for token in before:  # by which the decoder knows to keep a leading space
            stream.step(backend, token)
        text, ends = "", {0: 0}
        for count, token in enumerate(tokens, 1):
            if piece := stream.step(backend, token):
                text += piece
                ends[len(text)] = count
        return text, ends

    def _chat_context(self, chat: dict[str, Any], sequence: Sequence, start: int) -> str:
        if not self._template:
            raise SkyliftError("the data has chats, and the teacher has no chat template. Use an instruct model.")
        count = chat["answers"].get(context_key(sequence.tokens[:start]))
        if count is None:
            raise SkyliftError(f"{sequence.place or 'a sample'}: its answer follows no turn of its chat.")
        try:
            return self._template.render(chat["messages"][:count], True, chat["tools"], chat["variables"])
        except RowError as error:
            raise SkyliftError(f"the teacher cannot read a chat: {error}") from None
