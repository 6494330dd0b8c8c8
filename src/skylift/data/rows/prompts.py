"""What comes before a row's answer: its chat or question, its system prompt and its media."""

from dataclasses import dataclass, field
from typing import Any

from skylift.data.rows import shapes
from skylift.data.rows.fields import Fields
from skylift.data.rows.messages import Message, as_turns, conversation, is_turns, take_text, turns_or_text
from skylift.data.rows.parts import is_parts, read_content
from skylift.data.rows.tool_calls import tool_list
from skylift.data.rows.values import as_list, as_structure, as_text, structure_or_text
from skylift.errors import RowError
from skylift.types import MEDIA_KINDS


@dataclass
class Prompt:
    schema: str = ""
    column: str = ""
    turns: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)  # only those that come inside `column`


def prompt_column(row: Fields) -> str:
    """The column that holds the row's chat or its question, or ""."""
    names = [name for name in (*shapes.CHATS, *shapes.QUESTIONS) if name in row]
    weak = [name for name in names if name in shapes.WEAK_PROMPTS and name not in row.mapped]
    names = [name for name in names if name not in weak]
    if not names and "text" not in row:
        names = [name for name in weak if name not in shapes.CHATS or _starts_with_a_turn(row.peek(name))]
    name = row.first(*names)
    if name not in row.mapped and row.filled(*shapes.ANSWERS, "chosen"):  # a CSV has "" in other schemas' columns
        name = row.filled(*names) or name
    if name == "input" and name in row.mapped:  # beside a question it is an addition, though the user has named it
        asking = [name for name in ("instruction", "prompt", "question") if isinstance(row.peek(name), str)]
        return row.filled(*asking) or row.first("instruction") or name
    return name


def _starts_with_a_turn(value: Any) -> bool:
    return isinstance(turns := structure_or_text(value), list) and is_turns(turns[:1])


def read_prompt(row: Fields, name: str) -> Prompt:
    """Take the turns that come before the row's separate answer, if it has one. `name` is its `prompt_column`."""
    if not name:
        return Prompt()
    if name in shapes.CHATS:
        return Prompt(shapes.CHATS[name], name, conversation(row, name, row.take(name)))
    request = as_structure(row.peek(name), name) if _may_hold_a_request(row, name) else None
    if isinstance(request, dict) and "messages" in request:
        row.take(name)
        inner = row.open(request, name)
        return Prompt("OpenAI", name, conversation(inner, "messages", inner.take("messages")), tool_list(inner))
    if name != "instruction" and isinstance(turns_or_text(row.peek(name), name), dict | list):
        turns = as_turns("user", row, name)
        if name == "prompt" and len(turns) > 1:  # TRL trains on the completion alone
            turns = [turn | {"weight": 0} for turn in turns]
    else:
        turns = [{"role": "user", "content": _question(row, name)}]
    return Prompt(shapes.QUESTIONS[name][0], name, _history(row) + turns)


def _may_hold_a_request(row: Fields, name: str) -> bool:
    """OpenAI's pairs hold the messages and the tools in `input`."""
    value = row.peek(name)
    is_pair = "preferred_output" in row and isinstance(structure_or_text(value), dict)
    return name == "input" and (is_pair or isinstance(value, dict))


def _question(row: Fields, name: str) -> str:
    """The text of the column `name`, joined with the columns that add to it."""
    texts = [take_text(row, name)]
    # A column that the user has named is the whole question. So is an RL prompt, whose other columns are for rewards.
    is_whole = name in row.mapped or (name == "prompt" and not row.first(*shapes.ANSWERS, "chosen", "completions"))
    for other in shapes.ADDITIONS:
        if other == name or other not in row:
            continue
        if other in row.mapped or (name, other) == ("instruction", "input"):
            texts.append(as_text(row.take(other), other))
        elif not is_whole and other in shapes.QUESTIONS[name][1] and isinstance(row.peek(other), str):
            text = as_text(row.take(other), other)
            texts += [] if any(text.strip() in earlier for earlier in texts) else [text]
    filled = [text for text in texts if text.strip()]
    return "\n".join(filled if filled or name == "instruction" else texts[:1])


def _history(row: Fields) -> list[Message]:
    turns = []
    for exchange in as_list(row.take("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RowError("an entry of 'history' is not a pair. Write each as [question, answer].")
        pair = row.open(dict(zip(("user", "assistant"), exchange, strict=True)), "history")
        turns += as_turns("user", pair, "user") + as_turns("assistant", pair, "assistant")
    return turns


def system_turns(row: Fields, turns: list[Message]) -> list[Message]:
    """The turn that the row's system column puts before `turns`, unless they have it already."""
    if not (name := row.filled(*shapes.SYSTEMS)):
        return []
    blocks = structure_or_text(row.peek(name))
    has_parts = is_parts(parts := blocks.get("parts") if isinstance(blocks, dict) else blocks) and bool(parts)
    has_own = bool(turns) and turns[0]["role"] == "system"
    if name != "system":  # another spelling is read only where that is beyond doubt, and otherwise stays unused
        if isinstance(text := row.peek(name), str) and turns and text.strip() in turns[0]["content"]:
            row.take(name)
            return []
        if has_own or not (has_parts or isinstance(text, str)):
            return []
    value = row.take(name)
    if not has_parts:
        turn = {"role": "system", "content": as_text(value, name)}
    elif isinstance(blocks, dict):
        inner = row.open(blocks, name)
        inner.take("role")  # Gemini ignores it too
        turn = read_content(inner, "parts", inner.take("parts")).turn("system")
    else:
        turn = read_content(row, name, blocks).turn("system")
    if has_own and turn["content"] != turns[0]["content"]:
        raise RowError("the row has a 'system' column and a different system turn. Keep one of them.")
    return [turn] if turn["content"].strip() and not has_own else []


def take_media(row: Fields) -> dict[str, list[Any]]:
    """`media_lists` of a row. Of two filled columns for one kind, the second stays unused."""
    lists: dict[str, list[Any]] = {}
    for kind in MEDIA_KINDS:
        for name in sorted((f"{kind}s", kind), key=lambda name: name not in row.mapped):
            if name in row and not lists.get(kind):
                lists |= media_lists({name: row.take(name)})
    return lists


def media_lists(row: dict[str, Any]) -> dict[str, list[Any]]:
    """For each kind of media that the row has a column for, the entries of that column."""
    lists: dict[str, list[Any]] = {}
    for kind in MEDIA_KINDS:
        for name in (f"{kind}s", kind):
            value = row.get(name)
            if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # in a table's cell
                value = as_structure(value, name)
            if isinstance(value, list) or (value and value == value):  # pandas writes an empty cell as NaN
                lists[kind] = lists.get(kind) or (value if isinstance(value, list) else [value])
    return lists
