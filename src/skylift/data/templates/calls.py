"""Fitting a chat's tool calls to a template that wants ids of its own kind, or writes only one call for each turn."""

import hashlib
from itertools import takewhile, zip_longest
from typing import Any

from skylift.data.rows.messages import Message

ID_LENGTH = 9  # Mistral's templates refuse any other


def _results(messages: list[Message], index: int) -> list[Message]:
    """The tool results that follow turn `index`."""
    following = (messages[x] for x in range(index + 1, len(messages)))
    return list(takewhile(lambda message: message["role"] == "tool", following))


def _in_order_of_results(calls: list[dict[str, Any]], results: list[Message]) -> list[dict[str, Any]]:
    places = {x["tool_call_id"]: place for place, x in enumerate(results) if "tool_call_id" in x}
    return sorted(calls, key=lambda call: places.get(call.get("id"), len(results)))


def results_are_in_order(messages: list[Message]) -> bool:
    turns = ((x["tool_calls"], _results(messages, index)) for index, x in enumerate(messages) if "tool_calls" in x)
    return all(_in_order_of_results(calls, results) == calls for calls, results in turns)


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls as a call, its result, the next call and so on. Each turn keeps its number, under "turn"."""
    messages = [message | {"turn": number} for number, message in enumerate(messages, 1)]
    split, index = [], 0
    while index < len(messages):
        message, results = messages[index], []
        if len(message.get("tool_calls", ())) > 1:
            results = _results(messages, index)
            calls = _in_order_of_results(message["tool_calls"], results)
            silent = {name: message[name] for name in ("role", "turn", "weight") if name in message} | {"content": ""}
            turns = [(silent if n else message) | {"tool_calls": [call]} for n, call in enumerate(calls)]
            split += [each for pair in zip_longest(turns, results) for each in pair if each]
        else:
            split.append(message)
        index += 1 + len(results)
    return split


def with_ids(messages: list[Message], fixed_length: bool) -> list[Message]:
    """Every call and result with an id. With `fixed_length`, an id of another length is replaced by a hash of it."""

    def fitted(id: str) -> str:
        return hashlib.sha256(id.encode()).hexdigest()[:ID_LENGTH] if fixed_length and len(id) != ID_LENGTH else id

    result, unanswered = [], list[str]()
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": f"c{index:04}{n:04}"} | call for n, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": [call | {"id": fitted(call["id"])} for call in calls]}
            unanswered = [call["id"] for call in calls]
        elif message["role"] == "tool" and (unanswered or "tool_call_id" in message):
            id = message.get("tool_call_id") or unanswered[0]
            message, unanswered = message | {"tool_call_id": fitted(id)}, unanswered[1:]
        result.append(message)
    return result
