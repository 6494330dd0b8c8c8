"""Preference pairs, in any of their shapes."""

import os

from skylift.data.rows import shapes
from skylift.data.rows.fields import Fields
from skylift.data.rows.messages import Message, as_turns, ranked
from skylift.data.rows.prompts import Prompt, prompt_column, read_prompt
from skylift.data.rows.record import Record
from skylift.data.rows.values import as_text, structure_or_text
from skylift.errors import RowError


def pair_columns(row: Fields) -> tuple[str, str] | None:
    """The columns of the chosen and the rejected answer, unless the user has named another as the answer."""
    present = [pair for pair in shapes.PAIRS if pair[0] in row and pair[1] in row]
    if mapped := [pair for pair in present if pair[0] in row.mapped or pair[1] in row.mapped]:
        return mapped[0]
    if row.first(*shapes.ANSWERS) in row.mapped:
        return None
    if filled := [pair for pair in present if row.filled(*pair)]:
        return filled[0]
    return present[0] if present and not row.filled(*shapes.ANSWERS, *shapes.CHATS) else None


def from_columns(row: Fields, chosen: str, rejected: str) -> Record:
    answers = [as_turns("assistant", row, chosen), as_turns("assistant", row, rejected)]
    column = prompt_column(row)
    if _are_whole_chats(answers):
        return _from_whole_chats(shapes.CHATS.get(column, ""), answers)
    prompt = read_prompt(row, column)
    if prompt.turns:
        if column in shapes.CHATS:
            drop_answer(row, prompt, answers[0])
        return pair(prompt, answers)
    texts = [as_text(row.peek(chosen), chosen), as_text(row.peek(rejected), rejected)]
    cut = os.path.commonprefix(texts).rfind(" ")  # noqa: RUF071
    if cut <= 0 or any(answer[0]["content"] != text for answer, text in zip(answers, texts, strict=True)):
        raise RowError("the pair has no prompt. Add a 'prompt' column, or map yours with --data.columns prompt=YOURS.")
    answers = [[{"role": "assistant", "content": text[cut:]}] for text in texts]
    return Record("TRL pairs", "pairs", [{"role": "user", "content": texts[0][:cut]}], answers, verbatim=True)


def from_chat(row: Fields, prompt: Prompt, turns: list[Message], imitates: bool) -> Record | None:
    """The pair in which the last of `turns` is chosen, if the row has a rejected answer to go with it."""
    if not turns or turns[-1]["role"] != "assistant":
        return None
    rejected = turns[-1].pop("rejected", None)
    if not (rejected or imitates) and (name := row.filled(*shapes.REJECTED_ALONE)):
        rejected = as_turns("assistant", row, name)
    if not rejected:
        return None
    if _are_whole_chats([turns, rejected]):
        return _from_whole_chats(prompt.schema, [turns, rejected])
    return pair(Prompt(prompt.schema, prompt.column, turns[:-1], prompt.tools), [turns[-1:], rejected])


def from_completions(row: Fields, prompt: Prompt) -> Record | None:
    """Gemini's shape: two `completions`, each with a score of 1 or 0."""
    items = structure_or_text(row.peek("completions"))
    if not (isinstance(items, list) and items and all(isinstance(item, dict) and "score" in item for item in items)):
        return None
    return pair(prompt, [as_turns("assistant", each, "completion") for each in ranked(row, "completions", "score")])


def pair(prompt: Prompt, answers: list[list[Message]]) -> Record:
    return Record(_schema(prompt.schema), "pairs", prompt.turns, answers, prompt.tools)


def drop_answer(row: Fields, prompt: Prompt, replacement: list[Message]) -> None:
    """Remove the answer that ends a chat, because another column has the answer."""
    while prompt.turns and prompt.turns[-1]["role"] == "assistant":
        if prompt.turns.pop() not in replacement:
            column = row.spelling(prompt.column)
            row.notes.add(f"the answer that ends {column!r} is unused, because another column has the answer.")


def _schema(name: str) -> str:
    return f"{name} pairs" if name in ("Alpaca", "ShareGPT", "OpenAI", "Gemini") else "TRL pairs"


def _are_whole_chats(answers: list[list[Message]]) -> bool:
    return all(answer and answer[0]["role"] != "assistant" for answer in answers)


def _from_whole_chats(schema: str, chats: list[list[Message]]) -> Record:
    shared = 0
    for chosen, rejected in zip(chats[0][:-1], chats[1][:-1], strict=False):
        if chosen | {"weight": 0} != rejected | {"weight": 0}:  # the prompt is not trained, whatever its flags say
            break
        shared += 1
    if any(chat[shared]["role"] != "assistant" for chat in chats):
        raise RowError("'chosen' and 'rejected' answer different prompts. Give them the same earlier turns.")
    return Record(_schema(schema), "pairs", chats[0][:shared], [chat[shared:] for chat in chats])
