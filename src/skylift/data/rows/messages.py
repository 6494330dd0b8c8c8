"""Normalising a row's chat turns, in any of their shapes, to the messages that templates take."""

import re
from typing import Any

from skylift.data.rows import shapes
from skylift.data.rows.fields import Fields, snake_case
from skylift.data.rows.parts import Content, is_parts, read_content, read_result
from skylift.data.rows.tool_calls import calls_in, split_call_text
from skylift.data.rows.values import as_label, as_list, as_structure, as_text, as_word, structure_or_text
from skylift.errors import RowError

# role, content, and where they apply: tool_calls, reasoning_content, name, tool_call_id, media, weight (0: untrained)
Message = dict[str, Any]

_MAX_TURNS = 20_000
_JSON_TURNS = ('[{"role"', '[{"content"', '[{"from"', '{"from"', '{"role"')
_OBJECTS = re.compile(r"\s*(\[\s*)?\{")
_PRINTED_TURNS = re.compile(r"\[\{'(role|from|content)':")


def turns_or_text(value: Any, name: str) -> Any:
    """The turns that a table's cell spells, or else the value as it is. An answer may well be JSON of another kind."""
    if isinstance(value, str) and value.startswith(_JSON_TURNS):
        return as_structure(value, name)
    may_be_turns = isinstance(value, str) and _OBJECTS.match(value)
    return parsed if may_be_turns and is_turns(parsed := structure_or_text(value)) else value


def is_turns(value: Any) -> bool:
    return bool(value) and all(map(_is_turn, value if isinstance(value, list) else [value]))


def _is_turn(value: Any) -> bool:
    turn = {snake_case(name): item for name, item in value.items()} if isinstance(value, dict) else {}
    if turn.keys() == set(shapes.EXCHANGE):
        return True
    if any(isinstance(own, dict) and "additional_kwargs" in own for own in (turn, turn.get("data"))):  # LangChain's
        return True
    has_role = any(as_word(turn.get(name)) in shapes.ROLES for name in ("role", "from"))
    return has_role and bool(turn.keys() & {"content", "value", "parts", "tool_calls"})


def as_turns(role: str, row: Fields, name: str) -> list[Message]:
    """Take the column `name`, which holds either turns, or the text of one turn by `role`."""
    value = turns_or_text(row.take(name), name)
    if isinstance(value, dict | list):
        return conversation(row, name, [value] if isinstance(value, dict) else value)
    return [{"role": role, "content": take_text(row, name)}]


def take_text(row: Fields, name: str) -> str:
    text = as_text(row.take(name), name)
    if _PRINTED_TURNS.match(text):
        row.notes.add(
            f"{row.spelling(name)!r} starts like a list of turns, but is read as text. Check that it is whole."
        )
    return text


def conversation(row: Fields, name: str, value: Any) -> list[Message]:
    """The turns in `value`, from the column `name`. Of two candidates, the last turn holds one as "rejected"."""
    turns: list[Message] = []
    if len(items := as_list(value, name)) > _MAX_TURNS:
        raise RowError(f"{name!r} has {len(items):,} turns, past the limit of {_MAX_TURNS:,}. Split the chat.")
    for item in items:
        if not isinstance(item := structure_or_text(item), dict):
            raise RowError(f'a turn is {str(item)[:40]!r}. Make it an object: {{"role": ..., "content": ...}}.')
        _add_turn(row.open(item, name), turns)
    if any("rejected" in turn for turn in (turns[:-1] if name in shapes.CHATS else turns)):
        raise RowError("'candidates' are in the wrong turn. Only the last turn of 'messages' may have them.")
    return turns


def ranked(owner: Fields, name: str, label: str) -> list[Fields]:
    """The preferred and the other of two candidates, which Bedrock and Gemini list with a `label` each."""
    items = as_list(owner.take(name), name)
    candidates = [owner.open(item, name) for item in items if isinstance(item, dict)]
    labels = [as_label(candidate.take(label), label) for candidate in candidates]
    if len(items) != 2 or sorted(labels) != [0, 1]:
        raise RowError(f"{name!r} is not one preferred answer and one other. Give two, each with its {label!r}.")
    return candidates if labels[0] else candidates[::-1]


def _add_turn(outer: Fields, turns: list[Message]) -> None:
    turn = outer if outer.filled("role", "from") else outer.inside(*shapes.TURN_ENVELOPES)
    spelled = turn.take(*shapes.ROLE_FIELDS)
    if turn is not outer:
        envelope_type = outer.take("type")
        spelled = spelled or envelope_type
    if not spelled and all(name in turn for name in shapes.EXCHANGE):
        for speaker, name in zip(("user", "assistant"), shapes.EXCHANGE, strict=True):
            turns.append({"role": speaker, "content": as_text(turn.take(name), name)})
        return
    role = shapes.ROLES.get(as_word(spelled)) if spelled or "parts" not in turn else "user"  # Gemini's default
    if role is None:
        raise RowError(f"a turn has the role {spelled!r}. Use system, user, assistant or tool.")
    if role == "assistant" and turn.filled("candidates") and not turn.filled(*shapes.CONTENT_FIELDS):
        chosen, rejected = (_messages(each, role) for each in ranked(turn, "candidates", "preference_label"))
        turns += [*chosen[:-1], chosen[-1] | {"rejected": rejected}]
        return
    messages = _messages(turn, role)
    if role == "tool_call" and turns and _can_join(turns[-1], messages[0]):
        # ms-swift gives each call a turn, though the model writes its text and all its calls in one.
        turns[-1].setdefault("tool_calls", []).extend(messages[0]["tool_calls"])
    else:
        turns += messages


def _can_join(before: Message, call: Message) -> bool:
    is_bare = not call["content"] and call.keys() - {"weight"} == {"role", "content", "tool_calls"}
    return is_bare and before["role"] == "assistant" and before.get("weight", 1) == call.get("weight", 1)


def _messages(turn: Fields, role: str) -> list[Message]:
    """The turn, after any results of tools that it holds as parts."""
    content = _content(turn, role)
    role = "assistant" if role in shapes.CALL_ROLES else role
    if not content.reasoning:
        content.reasoning = as_text(turn.take(*shapes.REASONING_FIELDS), "reasoning_content")
    if content.results and content.turn(role) == {"role": role, "content": ""}:
        return content.results
    links = {"name": turn.take("name"), "tool_call_id": turn.take("tool_call_id")}
    message = content.turn(role) | {name: as_text(link, name) for name, link in links.items() if link}
    return [*content.results, message | _weight(turn, role)]


def _content(turn: Fields, role: str) -> Content:
    calls = calls_in(turn, "tool_calls", as_list(turn.take("tool_calls"), "tool_calls"))
    if not calls and (name := turn.filled("function_call", "tool_call")):
        calls = calls_in(turn, name, turn.take(name))
    name = turn.filled(*shapes.CONTENT_FIELDS) or turn.first(*shapes.CONTENT_FIELDS)
    if not calls and not name and set(turn.names()) - set(shapes.ROLE_FIELDS):
        raise RowError(f"a {role} turn has {', '.join(turn.names())}, but no text. Put its text under 'content'.")
    value = turn.take(name)
    if role in shapes.CALL_ROLES:
        reasoning, text, written = split_call_text(value)
        own = [call for each in written for call in calls_in(turn, name, as_structure(each, role))]
        content = Content(as_text(text, name), reasoning, calls=own)
    elif role == "tool":
        content = read_result(turn, name, value, name == "parts" or _is_typed_result(value))
    else:
        content = read_content(turn, name, value)
    # LangChain keeps a provider's parts, and lists the same calls again beside them.
    content.calls += [call for call in calls if call not in content.calls]
    return content


def _is_typed_result(value: Any) -> bool:
    """Whether a tool turn's content is a list of parts. Data that a tool returns may have a field `type` too."""
    if not (isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value)):
        return False
    return "text" in value[0] or (is_parts(value) and value[0]["type"] in ("text", "tool_result"))


def _weight(turn: Fields, role: str) -> Message:
    """A flag that is neither on nor off stays unused, and so does one that asks to train another role."""
    weights = []
    for name in turn.names():
        if name not in shapes.LOSS_FLAGS or not turn.filled(name):
            continue
        value = shapes.PLAIN_LABELS.get(as_word(turn.peek(name)))
        if value is None and name == "weight":
            raise RowError(f"a turn has the weight {turn.peek(name)!r}. Use 1 to train on it, or 0 not to.")
        if value == shapes.LOSS_FLAGS[name] or (value is not None and role == "assistant"):
            turn.take(name)
            weights.append(float(value != shapes.LOSS_FLAGS[name]))
    return {"weight": min(weights)} if weights and role == "assistant" else {}


def without_media(turns: list[Message]) -> list[Message]:
    """The turns as text alone, with a marker such as <image> where each media item was."""
    return [{key: value for key, value in turn.items() if key != "media"} for turn in turns]
